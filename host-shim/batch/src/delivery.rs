//! Sends one request through the proxy, again and again until it has an answer that stands.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use warmpath_core::Time;
use warmpath_core::model::BatchMark;

use crate::catalog::Catalog;
use crate::host::{Host, SendError, mark_key};
use crate::records::Sender;

pub const MAX_REPLY_BYTES: usize = 32 << 20;
/// The pauses between the attempts of a request that fails. There are few attempts, since the
/// request itself may be what crashes the engines.
const PAUSES_AFTER_FAILURE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// These describe one connection, so a sender cannot set them.
const CONNECTION_HEADERS: [&str; 6] = [
    "accept-encoding",
    "connection",
    "content-length",
    "host",
    "transfer-encoding",
    "upgrade",
];

/// The last reply, or a sentence that says why there is none.
pub type Outcome = Result<Response<Bytes>, String>;

/// The sender's own headers, without any that HTTP does not allow.
pub fn headers_of(sender: &Sender) -> HeaderMap {
    let headers = sender.headers.iter().filter_map(|(name, value)| {
        let name = HeaderName::try_from(name).ok()?;
        let value = HeaderValue::try_from(value).ok()?;
        (!CONNECTION_HEADERS.contains(&name.as_str())).then_some((name, value))
    });
    headers.collect()
}

/// The headers of batch work that is due at `deadline`, in Unix seconds.
pub fn marked_headers(host: &dyn Host, sender: Sender, deadline: u64) -> HeaderMap {
    let mut headers = headers_of(&sender);
    let mark = BatchMark {
        deadline: Time::after_origin(Duration::from_secs(deadline)),
        tenant: sender.tenant,
    };
    let mark = HeaderValue::try_from(mark.sign(&mark_key(host)));
    headers.insert(BatchMark::HEADER, mark.expect("a mark is plain ASCII"));
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers
}

/// Never gives up on a request that is only refused, so the caller must keep the deadline.
pub async fn deliver(catalog: &Catalog, path: &Uri, headers: &HeaderMap, body: Bytes) -> Outcome {
    let mut pauses = PAUSES_AFTER_FAILURE.into_iter();
    loop {
        let mut request = Request::new(body.clone());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = path.clone();
        *request.headers_mut() = headers.clone();
        let sent = catalog.host.send(request, MAX_REPLY_BYTES).await;
        let pause = match &sent {
            Ok(reply) if header(reply, "x-should-retry") == Some("false") => None,
            Ok(reply) if is_refusal(reply) => Some(retry_after(reply)),
            Ok(reply) if !is_failure(reply.status()) => None,
            Ok(_) | Err(SendError::Broken) => pauses.next(),
            Err(error @ SendError::Unreachable(_)) => {
                catalog.report(error);
                Some(MIN_PAUSE)
            }
        };
        match (pause, sent) {
            (Some(pause), _) => tokio::time::sleep(pause).await,
            (None, Ok(reply)) if reply.body().len() > MAX_REPLY_BYTES => {
                return Err(format!("The reply is over {} MiB.", MAX_REPLY_BYTES >> 20));
            }
            (None, sent) => return sent.map_err(|error| format!("There is no reply: {error}.")),
        }
    }
}

/// Whether the request was turned away or evicted. A 503 with no `Retry-After` is a broken replica.
fn is_refusal(reply: &Response<Bytes>) -> bool {
    match reply.status().as_u16() {
        429 => true,
        503 | 529 => reply.headers().contains_key(RETRY_AFTER),
        _ => false,
    }
}

fn is_failure(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT
}

fn retry_after(reply: &Response<Bytes>) -> Duration {
    let seconds = header(reply, RETRY_AFTER.as_str()).and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(0)).clamp(MIN_PAUSE, MAX_PAUSE)
}

pub fn header<'a>(reply: &'a Response<Bytes>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}
