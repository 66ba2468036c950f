//! Lists, reads and deletes files.

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use futures::stream;
use http::Uri;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use serde::Deserialize;
use serde_json::{Value, json};

use super::caller::Caller;
use super::error::{Error, Result};
use super::list::{ListQuery, Page, PageSize};
use crate::lines::CHUNK_BYTES;
use crate::records::{File, Name, RETENTION_SECONDS};
use crate::store;

const PAGE_SIZE: PageSize = PageSize {
    default: 10_000,
    max: 10_000,
};
const MIN_LIFETIME_SECONDS: u64 = 3600;

/// How long a client wants a file to be kept.
#[derive(Default, Deserialize)]
pub struct ExpiresAfter {
    pub anchor: String,
    pub seconds: u64,
}

impl ExpiresAfter {
    /// The lifetime in seconds that the parameter `param` asks for.
    pub fn lifetime(asked: Option<Self>, param: &'static str) -> Result<u64> {
        let range = MIN_LIFETIME_SECONDS..=RETENTION_SECONDS;
        match asked {
            None => Ok(RETENTION_SECONDS),
            Some(it) if it.anchor == "created_at" && range.contains(&it.seconds) => Ok(it.seconds),
            Some(_) => {
                let (min, max) = range.into_inner();
                let rule =
                    format!("must have the anchor `created_at`, and from {min} to {max} seconds");
                Err(Error::invalid(param, &rule))
            }
        }
    }
}

pub async fn find(caller: &Caller, id: &str) -> Result<(Name, File)> {
    let name = caller.name("file", id)?;
    let file = caller.catalog.file(&name).await?;
    Ok((name, file.ok_or_else(|| Error::not_found("file"))?))
}

pub async fn list(caller: Caller, uri: Uri) -> Result<Json<Page<File>>> {
    let (query, now) = (ListQuery::parse(&uri)?, caller.catalog.now());
    let is_listed = |file: &File| {
        now < file.expires_at && query.purpose.as_ref().is_none_or(|it| *it == file.purpose)
    };
    query.page(&caller, PAGE_SIZE, is_listed).await
}

pub async fn retrieve(caller: Caller, Path(id): Path<String>) -> Result<Json<File>> {
    Ok(Json(find(&caller, &id).await?.1))
}

pub async fn delete(caller: Caller, Path(id): Path<String>) -> Result<Json<Value>> {
    let (name, _) = find(&caller, &id).await?;
    caller.catalog.remove_file(&name).await?;
    Ok(Json(json!({"id": id, "object": "file", "deleted": true})))
}

pub async fn content(caller: Caller, Path(id): Path<String>) -> Result<Response> {
    let (name, File { bytes, .. }) = find(&caller, &id).await?;
    let chunks = stream::try_unfold(0, move |offset: u64| {
        let (store, name) = (caller.catalog.store.clone(), name.clone());
        async move {
            let length = (bytes - offset).min(CHUNK_BYTES as u64);
            if length == 0 {
                return Ok(None);
            }
            let chunk = store.read(name.as_str(), offset, length as usize).await?;
            // An error breaks the connection, so that no part of a file passes for the whole.
            match chunk.len() as u64 == length {
                true => Ok(Some((chunk, offset + length))),
                false => Err(store::Error::Invalid("a file has lost its end".into())),
            }
        }
    });
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (CONTENT_LENGTH, bytes.to_string()),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}
