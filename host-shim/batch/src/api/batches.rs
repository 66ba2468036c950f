//! Creates, lists and cancels batches.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::Path;
use http::{StatusCode, Uri};
use serde::Deserialize;

use super::caller::Caller;
use super::error::{Error, Result};
use super::files::{self, ExpiresAfter};
use super::list::{ListQuery, Page, PageSize};
use crate::records::{Batch, COMPLETION_WINDOW, File, Job, Status};
use crate::store::{self, Collection};

const ENDPOINTS: [&str; 8] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/images/generations",
    "/v1/messages",
    "/v1/rerank",
    "/v1/score",
];
const PAGE_SIZE: PageSize = PageSize {
    default: 20,
    max: 100,
};
const MAX_BODY_BYTES: usize = 128 << 10;
/// The most batches of one key that have yet to end.
const MAX_JOBS_PER_OWNER: usize = 1000;

#[derive(Deserialize)]
struct NewBatch {
    input_file_id: String,
    endpoint: String,
    completion_window: String,
    metadata: Option<BTreeMap<String, String>>,
    output_expires_after: Option<ExpiresAfter>,
}

impl NewBatch {
    /// Reads JSON whatever the content type says, since `curl -d` labels JSON as a form.
    async fn read(body: Body) -> Result<Self> {
        let too_long =
            |_| Error::malformed(format!("The body is over {} KiB.", MAX_BODY_BYTES >> 10));
        let body = to_bytes(body, MAX_BODY_BYTES).await.map_err(too_long)?;
        let asked: Self = serde_json::from_slice(&body)
            .map_err(|error| Error::malformed(format!("The body is malformed: {error}.")))?;
        if !ENDPOINTS.contains(&&*asked.endpoint) {
            let rule = format!("must be one of {}", ENDPOINTS.join(", "));
            return Err(Error::invalid("endpoint", &rule));
        }
        if asked.completion_window != COMPLETION_WINDOW.0 {
            return Err(Error::invalid("completion_window", "must be `24h`"));
        }
        let fits = |(key, value): (&String, &String)| {
            key.chars().count() <= 64 && value.chars().count() <= 512
        };
        let is_valid = |pairs: &BTreeMap<_, _>| pairs.len() <= 16 && pairs.iter().all(fits);
        if !asked.metadata.as_ref().is_none_or(is_valid) {
            let rule =
                "may have 16 pairs, with keys of up to 64 characters and values of up to 512";
            return Err(Error::invalid("metadata", rule));
        }
        Ok(asked)
    }
}

pub async fn create(caller: Caller, body: Body) -> Result<Json<Batch>> {
    let (asked, catalog) = (NewBatch::read(body).await?, &caller.catalog);
    let output_lifetime =
        ExpiresAfter::lifetime(asked.output_expires_after, "output_expires_after")?;
    let sender = caller.authenticate().await?;
    let (_, input) = files::find(&caller, &asked.input_file_id).await?;
    if input.purpose != "batch" {
        return Err(Error::invalid(
            "input_file_id",
            "must name a file whose purpose is `batch`",
        ));
    }
    let unfinished = catalog.names(Collection::Jobs, Some(&caller.owner)).await?;
    if unfinished.len() >= MAX_JOBS_PER_OWNER {
        let message =
            format!("This API key has {MAX_JOBS_PER_OWNER} batches that have yet to end.");
        return Err(Error::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too_many_batches",
            message,
        ));
    }
    if catalog.store.room().await? == 0 {
        return Err(store::Error::Full.into());
    }

    let (name, now) = (caller.new_name(Batch::ID_PREFIX), catalog.now());
    let job = Job {
        input_file_id: input.id.clone(),
        input_bytes: input.bytes,
        output_file_id: caller.new_name(File::ID_PREFIX).id().into(),
        error_file_id: caller.new_name(File::ID_PREFIX).id().into(),
        output_lifetime,
        sender: sender.encrypt(&*catalog.host, &name),
    };
    let batch = Batch {
        id: name.id().into(),
        endpoint: asked.endpoint,
        input_file_id: input.id,
        completion_window: asked.completion_window,
        created_at: now,
        expires_at: now + COMPLETION_WINDOW.1,
        metadata: asked.metadata,
        ..Batch::default()
    };
    // In this order, no crash can leave a batch that nothing runs.
    catalog.insert(&name, &job).await?;
    catalog.insert(&name, &batch).await?;
    catalog.new_job.notify_one();
    Ok(Json(batch))
}

pub async fn list(caller: Caller, uri: Uri) -> Result<Json<Page<Batch>>> {
    let query = ListQuery::parse(&uri)?;
    query.page(&caller, PAGE_SIZE, |_| true).await
}

pub async fn retrieve(caller: Caller, Path(id): Path<String>) -> Result<Json<Batch>> {
    let batch = caller.catalog.get(&caller.name("batch", &id)?).await?;
    batch.map(Json).ok_or_else(|| Error::not_found("batch"))
}

pub async fn cancel(caller: Caller, Path(id): Path<String>) -> Result<Json<Batch>> {
    let (name, catalog) = (caller.name("batch", &id)?, &caller.catalog);
    let cancel = |batch: &mut Batch| {
        let (before, now) = (batch.status, catalog.now());
        if before != Status::Cancelling {
            batch.enter(Status::Cancelling, now);
        }
        // No line has run, and the job may be far from its turn.
        if before == Status::Validating {
            batch.enter(Status::Cancelled, now);
        }
    };
    let batch = catalog.update(&name, cancel).await?;
    let batch = batch.ok_or_else(|| Error::not_found("batch"))?;
    match batch.status {
        Status::Cancelling => {}
        Status::Cancelled => catalog.remove_job(&name).await?,
        _ => {
            let message = "The batch has already ended.";
            return Err(Error::new(StatusCode::CONFLICT, "batch_ended", message));
        }
    }
    Ok(Json(batch))
}
