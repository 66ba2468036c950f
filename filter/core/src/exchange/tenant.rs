//! Finds a request's tenant, holds it to its models, and swaps its key for the engines' own.

use std::sync::Arc;

use super::context::Context;
use super::draft::Draft;
use crate::inspect::route::Kind;
use crate::model::{Api, Attempt, BatchMark, KEY_HEADERS, Refusal, TENANT_NAME, Tenant};
use crate::placement::hints::MULTIPLEX_HEADERS;

/// `None` if the document has no tenants, or anyone may make the request.
pub fn identify(
    cx: &Context,
    draft: &Draft,
    attempt: Option<&Attempt>,
) -> Result<Option<Arc<Tenant>>, Refusal> {
    let Some(tenants) = &cx.config.tenants else {
        return Ok(None);
    };
    // A job outlives the key that made it, and a retry has the engines' key.
    let of_job = || {
        let mark = draft.headers.get(BatchMark::HEADER)?;
        let mut mark = cx.router.batch_mark(mark, cx.host.now())?;
        mark.tenant.remove(TENANT_NAME)
    };
    let signed = attempt.and_then(|attempt| attempt.tenant.clone());
    let tenant = match signed.or_else(of_job) {
        Some(name) => tenants.named(&name).ok_or(Refusal::InvalidKey),
        None => tenants.identify(&|name| draft.headers.copy(name)),
    };
    match tenant {
        Err(refusal) if draft.route.kind != Kind::Status => Err(refusal),
        tenant => Ok(tenant.ok().cloned()),
    }
}

/// `asked` is the name in the client's request, which may be an alias.
pub fn check_model(draft: &Draft, asked: Option<&str>) -> Result<(), Refusal> {
    let Draft { request, route, .. } = draft;
    let Some(tenant) = request.restricted_tenant() else {
        return Ok(());
    };
    let has_header = |name: &&str| draft.headers.get(name).is_some();
    let runs_model = !route.is_query() && (route.kind != Kind::Opened || route.api != Api::Other);
    match asked {
        _ if draft.failed_attempt.is_some() => Ok(()),
        // A tenant must not learn which other models exist.
        Some(model) if !tenant.may_use(model) => Err(Refusal::UnknownModel(model.into())),
        _ if request.names_adapter || MULTIPLEX_HEADERS.iter().any(has_header) => {
            Err(Refusal::ModelRequired)
        }
        None if runs_model => Err(Refusal::ModelRequired),
        _ => Ok(()),
    }
}

/// No engine sees a tenant's key.
pub fn remove_keys(cx: &Context, draft: &Draft) {
    let is_sent = |name: &&str| cx.config.tenants.is_some() && draft.headers.get(name).is_some();
    for name in KEY_HEADERS.into_iter().filter(is_sent) {
        cx.request().remove_header(name);
    }
}

/// Gives a tenant's request the key that its replica takes, or none if the replica needs none.
pub fn authorize(cx: &mut Context) {
    if cx.config.tenants.is_some() {
        match cx.in_flight(|request| request.engine_authorization()) {
            Some(value) => cx.request().set_header("authorization", &value),
            None => cx.request().remove_header("authorization"),
        }
    }
}
