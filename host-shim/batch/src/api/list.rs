//! One page of a caller's files or batches.

use axum::Json;
use axum::extract::Query;
use http::Uri;
use serde::{Deserialize, Serialize};

use super::caller::Caller;
use super::error::{Error, Result};
use crate::records::Record;

#[derive(Deserialize)]
pub struct ListQuery {
    after: Option<String>,
    limit: Option<usize>,
    #[serde(default)]
    order: Order,
    pub purpose: Option<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Asc,
    #[default]
    Desc,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
pub struct Page<R> {
    data: Vec<R>,
    first_id: Option<String>,
    last_id: Option<String>,
    has_more: bool,
}

/// How many objects a page has.
pub struct PageSize {
    pub default: usize,
    pub max: usize,
}

impl ListQuery {
    pub fn parse(uri: &Uri) -> Result<Self> {
        let query = Query::try_from_uri(uri).map_err(|error| Error::malformed(error.body_text()));
        Ok(query?.0)
    }

    pub async fn page<R: Record>(
        &self,
        caller: &Caller,
        size: PageSize,
        is_listed: impl Fn(&R) -> bool,
    ) -> Result<Json<Page<R>>> {
        let limit = self.limit.unwrap_or(size.default);
        if !(1..=size.max).contains(&limit) {
            return Err(Error::invalid(
                "limit",
                &format!("must be from 1 to {}", size.max),
            ));
        }
        let catalog = &caller.catalog;
        let mut names = catalog.names(R::COLLECTION, Some(&caller.owner)).await?;
        // Ids sort by age, so `after` may name an object that has been deleted.
        match (&self.order, self.after.as_deref()) {
            (_, None) => {}
            (Order::Asc, Some(after)) => names.retain(|name| name.id() > after),
            (Order::Desc, Some(after)) => names.retain(|name| name.id() < after),
        }
        if self.order == Order::Desc {
            names.reverse();
        }
        let mut page = Page {
            data: Vec::new(),
            first_id: None,
            last_id: None,
            has_more: false,
        };
        for name in names {
            let Some(record) = catalog.get::<R>(&name).await?.filter(&is_listed) else {
                continue;
            };
            page.has_more = page.data.len() == limit;
            if page.has_more {
                break;
            }
            page.data.push(record);
            page.first_id.get_or_insert_with(|| name.id().into());
            page.last_id = Some(name.id().into());
        }
        Ok(Json(page))
    }
}
