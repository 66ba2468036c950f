//! The prefill legs of SGLang's requests, which the filter sends itself.
//!
//! A call's answer goes to the context that made it. So all are made from the root, which outlives
//! a client that leaves.

use std::time::Duration;

use hashbrown::HashMap;
use proxy_wasm::hostcalls;
use proxy_wasm::types::MapType;
use warmpath_core::{Attempt, RequestId};

use crate::host;
use crate::worker::{DESTINATION_HEADER, RANK_HEADER};

/// Longer than any engine waits for its other stage.
const PREFILL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);
/// The headers that describe the decode leg's connection, body or destination. All others are copied.
const NOT_COPIED: [&str; 16] = [
    ":authority",
    ":method",
    ":scheme",
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "expect",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
    Attempt::HEADER,
    DESTINATION_HEADER,
    RANK_HEADER,
];

#[derive(Default)]
pub struct Legs {
    /// For the replies that have yet to begin.
    pub decode_urls: HashMap<RequestId, String>,
    open: HashMap<RequestId, Leg>,
    /// Each with the request whose prefill it is, unless it is an abort.
    unsent: Vec<(Option<RequestId>, Call)>,
    by_token: HashMap<u32, RequestId>,
}

struct Leg {
    /// `None` once it has been sent, or if the engine cannot be told which request is meant.
    abort: Option<Call>,
    /// Whether the client's reply still rests on it.
    is_needed: bool,
}

#[derive(Clone)]
struct Call {
    cluster: String,
    headers: Vec<(String, String)>,
    body: Vec<u8>,
}

impl Legs {
    /// Prepares the current request's leg. `headers` lead to the engine.
    pub fn open(
        &mut self,
        id: RequestId,
        headers: Vec<(&str, String)>,
        body: Vec<u8>,
        engine_id: Option<String>,
    ) {
        let all = hostcalls::get_map_bytes(MapType::HttpRequestHeaders).unwrap_or_default();
        let copied = all
            .into_iter()
            // Envoy obeys its own headers in a filter's call.
            .filter(|(name, _)| !NOT_COPIED.contains(&&**name) && !name.starts_with("x-envoy-"))
            .filter_map(|(name, value)| Some((name, String::from_utf8(value).ok()?)));
        let fixed = [
            (":method", "POST".into()),
            ("content-type", "application/json".into()),
        ];
        let own = fixed.into_iter().chain(headers);
        let headers = own
            .map(|(name, value)| (name.to_owned(), value))
            .chain(copied);
        let mut call = Call {
            cluster: host::cluster_name(),
            headers: headers.collect(),
            body: Vec::new(),
        };
        let abort = engine_id.map(|engine_id| {
            let mut abort = call.clone();
            abort.headers.retain(|(name, _)| name != ":path");
            abort
                .headers
                .insert(0, (":path".into(), "/abort_request".into()));
            abort.body = serde_json::json!({"rid": engine_id}).to_string().into();
            abort
        });
        call.body = body;
        self.open.insert(
            id,
            Leg {
                abort,
                is_needed: true,
            },
        );
        self.unsent.push((Some(id), call));
    }

    /// The decode leg is over. Its prefill runs on, unless it `aborts`.
    pub fn disown(&mut self, id: RequestId, aborts: bool) {
        self.decode_urls.remove(&id);
        if let Some(leg) = self.open.get_mut(&id) {
            leg.is_needed = false;
            self.unsent
                .extend(leg.abort.take_if(|_| aborts).map(|abort| (None, abort)));
        }
    }

    /// Whether the request's prefill is still under way.
    pub fn is_open(&self, id: RequestId) -> bool {
        !self.open.is_empty() && self.open.contains_key(&id)
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Makes the calls, from the root context, and returns the requests whose legs Envoy refuses.
    pub fn send(&mut self) -> Vec<RequestId> {
        let mut refused = Vec::new();
        for (
            id,
            Call {
                cluster,
                headers,
                body,
            },
        ) in self.unsent.drain(..)
        {
            let headers = headers.iter().map(|(name, value)| (&**name, &**value));
            let timeout = id.map_or(ABORT_TIMEOUT, |_| PREFILL_TIMEOUT);
            match hostcalls::dispatch_http_call(
                &cluster,
                headers.collect(),
                Some(&body),
                Vec::new(),
                timeout,
            ) {
                Ok(token) => self.by_token.extend(id.map(|id| (token, id))),
                Err(_) => refused.extend(id),
            }
        }
        refused
    }

    /// The request whose prefill a call was.
    pub fn answered(&mut self, token: u32) -> Option<RequestId> {
        self.by_token.remove(&token)
    }

    /// Tells whether the client's reply rested on it.
    pub fn close(&mut self, id: RequestId) -> bool {
        self.open.remove(&id).is_some_and(|leg| leg.is_needed)
    }
}
