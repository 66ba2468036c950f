//! What an exchange can use while it handles an event: its own stream, and what all exchanges share.

use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashMap;

use super::host::{Call, Headers, Host, Property, Side, StreamId};
use super::pacer::Pacer;
use super::release::Release;
use super::shim::ShimLink;
use crate::admission::keys::KeyChecker;
use crate::config::Config;
use crate::inspect::Inspector;
use crate::lifecycle::{InFlight, Router};
use crate::model::{RequestId, Time};

/// The range of a whole body. Envoy takes lengths as 32-bit integers.
pub const WHOLE_BODY: Range<usize> = 0..i32::MAX as usize;

pub struct Context {
    /// The stream on which the exchange that is handling the event sends its request.
    pub stream: StreamId,
    /// The stream of its client. It differs from `stream` while the reply is relayed.
    pub client: StreamId,
    /// The router's id of its request. It differs from `stream` once Envoy has restarted the stream.
    pub id: RequestId,
    pub host: Rc<dyn Host>,
    pub config: Config,
    pub router: Router,
    pub inspector: Inspector,
    pub pacer: Pacer,
    pub key_checker: KeyChecker,
    pub shim: ShimLink,
    /// proxy-wasm drops a call's reply if the stream that made the call has ended. So calls wait here
    /// for an event that belongs to no stream.
    pub unsent_calls: Vec<(CallKind, Call)>,
    /// The clients whose exchanges have something to do in that event.
    pub to_wake: Vec<StreamId>,
    /// For each cluster whose last stream could not be relayed, the time of the next try.
    pub relay_from: HashMap<String, Time>,
    /// Whether the event was only a token of a reply that is under way.
    pub was_token: bool,
    /// Signs the attempt header.
    pub signing_key: [u8; 16],
    /// The `ip:port` of the listener on which Envoy's retries come back to the filter.
    pub reentry_address: String,
    /// The time of the last tick. It saves a read of the clock where precision does not matter.
    pub ticked_at: Time,
}

/// Why the worker makes a call.
pub enum CallKind {
    /// The probe with this index in a request's key check.
    KeyProbe(RequestId, usize),
    Prefill(RequestId),
    AbortPrefill,
    /// The call with this number of a client's relay.
    Relay(StreamId, u32),
    /// vLLM's prefill, and the call that frees its blocks, which may be needed after the request has ended.
    RemotePrefill(RequestId, Box<Release>),
    Release(Box<Release>),
}

impl Context {
    pub fn request(&self) -> Message<'_> {
        Message(&*self.host, self.stream, Side::Request)
    }

    pub fn reply(&self) -> Message<'_> {
        Message(&*self.host, self.stream, Side::Reply)
    }

    pub fn client(&self, side: Side) -> Message<'_> {
        Message(&*self.host, self.client, side)
    }

    /// Has the exchange visited in the next event that belongs to no stream.
    pub fn wake_later(&mut self) {
        self.to_wake.push(self.client);
    }

    /// Empty if the stream does not have the property.
    pub fn property(&self, property: Property) -> String {
        let value = self.host.property(self.stream, property);
        String::from_utf8(value.unwrap_or_default()).unwrap_or_default()
    }

    /// Whether Envoy sent the request to the re-entry listener, whose filter then chose the replica.
    pub fn went_to_reentry(&self) -> bool {
        self.property(Property::UpstreamAddress) == self.reentry_address
    }

    /// Uses the router's record of the request. Returns the default if the router has none.
    pub fn in_flight<T: Default>(&mut self, visit: impl FnOnce(&mut InFlight) -> T) -> T {
        let request = self.router.in_flight(self.id);
        request.map_or_else(T::default, |mut request| visit(&mut request))
    }
}

/// The request or the reply of one stream.
#[derive(Clone, Copy)]
pub struct Message<'a>(&'a dyn Host, StreamId, Side);

impl Message<'_> {
    pub fn headers(self) -> Headers {
        self.0.headers(self.1, self.2)
    }

    pub fn set_header(self, name: &str, value: &str) {
        self.0.set_header(self.1, self.2, name, Some(value));
    }

    pub fn remove_header(self, name: &str) {
        self.0.set_header(self.1, self.2, name, None);
    }

    pub fn body(self, range: Range<usize>) -> Vec<u8> {
        match range.is_empty() {
            true => Vec::new(),
            false => self.0.body(self.1, self.2, range),
        }
    }

    pub fn splice_body(self, range: Range<usize>, bytes: &[u8]) {
        self.0.splice_body(self.1, self.2, range, bytes);
    }

    pub fn resume(self) {
        self.0.resume(self.1, self.2);
    }

    /// Replaces a body that is buffered whole.
    pub fn set_body(self, body: &[u8]) {
        self.splice_body(WHOLE_BODY, body);
        if self.headers().get("content-length").is_some() {
            self.set_header("content-length", &body.len().to_string());
        }
    }
}
