//! The stories of single requests. They tell what was cached, and so are for the operator alone.

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use serde::Deserialize;
use warmpath_control::requests::List;
use warmpath_control::story::Story;

use super::api::{Error, Result, Shim};
use crate::shim::shared::now;

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// Finds the requests with this id, in whichever list they are.
    id: Option<String>,
    #[serde(default)]
    list: List,
    /// A part of an id, or of the name of a model, tenant, pool, replica or refusal.
    #[serde(default)]
    search: String,
    limit: Option<usize>,
}

pub async fn list(
    State(shared): Shim,
    selection: std::result::Result<Query<Selection>, QueryRejection>,
) -> Result<Json<Vec<Story>>> {
    let Query(selection) = selection.map_err(|error| Error::invalid(error.body_text()))?;
    let limit = selection.limit.unwrap_or(DEFAULT_LIMIT);
    if limit > MAX_LIMIT {
        return Err(Error::invalid("`limit` must be at most 1000."));
    }
    let records = match &selection.id {
        Some(id) => shared.lock().requests.find(id.trim(), limit),
        None => (shared.lock().requests).list(selection.list, selection.search.trim(), limit),
    };
    let stories = records.iter().map(|record| Story::new(record, now()));
    Ok(Json(stories.collect()))
}
