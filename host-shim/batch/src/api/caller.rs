//! Who a request comes from. An API key owns what it has made, and only the engines know if it is valid.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode, Uri};
use warmpath_core::CLIENT_ADDRESS;

use super::error::{Error, Result};
use crate::catalog::Catalog;
use crate::delivery::headers_of;
use crate::records::{Name, Sender};

/// The headers in which engines look for a key. The first that a request has names the owner.
const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "api-key"];
const KEY_CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// The request extension that holds the client's `ip:port`, for its quotas and its fair share.
#[derive(Clone)]
pub struct ClientAddress(pub String);

pub struct Caller {
    pub catalog: Arc<Catalog>,
    /// A keyed hash of the API key.
    pub owner: String,
    headers: HeaderMap,
    address: Option<ClientAddress>,
}

impl FromRequestParts<Arc<Catalog>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, catalog: &Arc<Catalog>) -> Result<Self> {
        catalog.check_format().await?;
        let header = KEY_HEADERS.iter().find_map(|name| parts.headers.get(*name));
        let value = header.map_or(&[][..], |value| value.as_bytes());
        let key = match value.split_at_checked("bearer ".len()) {
            Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key,
            _ => value,
        };
        let owner = catalog.host.keyed_hash(&[b"owner ", key].concat());
        Ok(Self {
            catalog: catalog.clone(),
            owner: format!("{:032x}", u128::from_be_bytes(owner)),
            headers: parts.headers.clone(),
            address: parts.extensions.get().cloned(),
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
        let host = &self.catalog.host;
        let header = |name: &str| match name {
            CLIENT_ADDRESS => Some(self.address.clone()?.0.into_bytes()),
            name => Some(self.headers.get(name)?.as_bytes().to_vec()),
        };
        let pair = |name: &str| Some((name.into(), String::from_utf8(header(name)?).ok()?));
        let unchecked =
            || Error::unavailable("The API key cannot be checked, as no replica answers.");
        let sender = Sender {
            headers: KEY_HEADERS.into_iter().filter_map(pair).collect(),
            tenant: host.tenant(&header).ok_or_else(unchecked)?,
        };
        let mut request = Request::new(Bytes::new());
        *request.uri_mut() = Uri::from_static("/v1/models");
        *request.headers_mut() = headers_of(&sender);
        let sent = tokio::time::timeout(KEY_CHECK_TIMEOUT, host.send(request, 0)).await;
        let status = sent.ok().and_then(|reply| reply.ok()).map(|it| it.status());
        match status.map(|status| status.as_u16()) {
            // A server that lists no models has nothing against the key either.
            Some(200..300 | 404 | 405 | 501) => Ok(sender),
            Some(401 | 403) => {
                let message = "The engines reject this API key.";
                Err(Error::new(
                    StatusCode::UNAUTHORIZED,
                    "invalid_api_key",
                    message,
                ))
            }
            _ => Err(unchecked()),
        }
    }
}
