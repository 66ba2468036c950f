//! Who a request comes from. A tenant owns what its keys have made. Without tenants, each API key
//! owns what it has made, and only the engines know if it is valid.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode, Uri};
use warmpath_core::CLIENT_ADDRESS;
use warmpath_core::model::{KEY_HEADERS, TENANT_NAME, api_key_in};

use super::error::{Error, Result};
use crate::catalog::Catalog;
use crate::delivery::headers_of;
use crate::host::TenantError;
use crate::records::{Name, Sender};

const KEY_CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// The request extension that holds the client's `ip:port`, for its quotas and its fair share.
#[derive(Clone)]
pub struct ClientAddress(pub String);

pub struct Caller {
    pub catalog: Arc<Catalog>,
    /// A keyed hash of the tenant's name, or else of the API key.
    pub owner: String,
    headers: HeaderMap,
    tenant: BTreeMap<String, String>,
}

impl FromRequestParts<Arc<Catalog>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, catalog: &Arc<Catalog>) -> Result<Self> {
        catalog.check_format().await?;
        let address = parts.extensions.get::<ClientAddress>();
        let header = |name: &str| match name {
            CLIENT_ADDRESS => Some(address?.0.clone().into_bytes()),
            name => Some(parts.headers.get(name)?.as_bytes().to_vec()),
        };
        let tenant = catalog.host.tenant(&header).map_err(|error| match error {
            TenantError::Unknown => invalid_key("The API key is missing or wrong."),
            TenantError::NotConfigured => Error::unavailable("The proxy is still starting."),
        })?;
        let key = KEY_HEADERS.into_iter().find_map(header).unwrap_or_default();
        let owner = match tenant.get(TENANT_NAME) {
            Some(name) => [b"tenant ", name.as_bytes()].concat(),
            None => [b"owner ", api_key_in(&key)].concat(),
        };
        Ok(Self {
            catalog: catalog.clone(),
            owner: format!(
                "{:032x}",
                u128::from_be_bytes(catalog.host.keyed_hash(&owner))
            ),
            headers: parts.headers.clone(),
            tenant,
        })
    }
}

impl Caller {
    /// The name of the caller's own `kind` of object with this id.
    pub fn name(&self, kind: &str, id: &str) -> Result<Name> {
        Name::parse(&self.owner, id).ok_or_else(|| Error::not_found(kind))
    }

    pub fn new_name(&self, id_prefix: &str) -> Name {
        Name::generate(&self.owner, id_prefix, self.catalog.host.now())
    }

    /// Asks the engines about the key, so that only their users can fill the store.
    pub async fn authenticate(&self) -> Result<Sender> {
        let (host, tenant) = (&self.catalog.host, self.tenant.clone());
        // The job's mark names its tenant, so its lines need no key, and outlive the key's rotation.
        if tenant.contains_key(TENANT_NAME) {
            let headers = BTreeMap::new();
            return Ok(Sender { headers, tenant });
        }
        let pair = |name: &str| Some((name.into(), self.headers.get(name)?.to_str().ok()?.into()));
        let headers = KEY_HEADERS.into_iter().filter_map(pair).collect();
        let sender = Sender { headers, tenant };
        let mut request = Request::new(Bytes::new());
        *request.uri_mut() = Uri::from_static("/v1/models");
        *request.headers_mut() = headers_of(&sender);
        let sent = tokio::time::timeout(KEY_CHECK_TIMEOUT, host.send(request, 0)).await;
        let status = sent.ok().and_then(|reply| reply.ok()).map(|it| it.status());
        match status.map(|status| status.as_u16()) {
            // A server that lists no models has nothing against the key either.
            Some(200..300 | 404 | 405 | 501) => Ok(sender),
            Some(401 | 403) => Err(invalid_key("The engines reject this API key.")),
            _ => Err(Error::unavailable(
                "The API key cannot be checked, as no replica answers.",
            )),
        }
    }
}

fn invalid_key(message: &str) -> Error {
    Error::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
}
