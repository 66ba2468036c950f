//! What the exchange needs from the proxy that it runs in.

use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use crate::model::Time;
use crate::shared::store::Store;

/// The most bytes of a [call](Host::call)'s reply that the host has to pass to the worker.
pub const MAX_CALL_REPLY_BYTES: usize = 16 << 20;

/// The hosts that Envoy tries, in order and separated by commas.
pub const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";
pub(super) const REQUEST_ID_HEADER: &str = "x-request-id";
pub(super) const RANK_HEADER: &str = "x-data-parallel-rank";
pub(super) const DECODE_URL_HEADER: &str = "x-sgl-decode-url";
/// At 0, Envoy's router sends a request only once.
pub(super) const MAX_RETRIES_HEADER: &str = "x-envoy-max-retries";
pub(super) const EVENT_STREAM: &str = "text/event-stream";

/// The host's id of one HTTP stream. It is never reused.
pub type StreamId = u64;

/// One of a stream's two messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// From the client to the replica.
    Request,
    /// From the replica to the client.
    Reply,
}

/// What happens to a stream. `length` is that of the host's buffer with the new chunk in it.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say all")]
pub enum Event {
    RequestHeaders { has_body: bool },
    RequestBody { length: usize, is_last: bool },
    RequestTrailers,
    ReplyHeaders { has_body: bool },
    ReplyBody { length: usize, is_last: bool },
    End,
}

/// What the host does with a message after an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    /// Pass on all that has arrived of the message. The worker has no access to that afterwards.
    #[default]
    Continue,
    /// Buffer the message. The next body event shows the whole buffer, and not only the new chunk.
    Pause,
}

/// How much of a reply the host shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Visibility {
    /// Each chunk as it comes.
    #[default]
    Chunks,
    /// The body only once it is complete, so its time says nothing of the first token.
    Whole,
    /// Nothing. The stream's end comes while the replica may still be working.
    Hidden,
}

/// A fact about a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    /// The client's `ip:port`.
    ClientAddress,
    /// The client's protocol, such as `HTTP/1.0`.
    Protocol,
    /// The name of the route that the request matched.
    RouteName,
    /// The name of that route's cluster.
    ClusterName,
    /// The endpoints to which an earlier filter has limited the request.
    Subset,
    /// The `ip:port` to which the request was sent.
    UpstreamAddress,
    /// Who made or ended the reply, as Envoy's `response.code_details` says it.
    ReplyDetails,
    /// What [`Host::keep_body`] has stored.
    KeptBody,
}

/// An HTTP request that the worker makes itself.
#[derive(Clone, Debug)]
pub struct Call {
    /// The cluster to send it to.
    pub cluster: String,
    /// Its headers, pseudo-headers included.
    pub headers: Vec<(String, String)>,
    /// Its body, which may be empty.
    pub body: Vec<u8>,
    /// How long the host waits for the reply. Zero sets no limit.
    pub timeout: Duration,
}

impl Call {
    /// A call with a request's `headers`, except those that are dropped or are among its `own`.
    pub(super) fn copy(
        cluster: &str,
        headers: &Headers,
        dropped: &[&str],
        own: &[(&str, &str)],
    ) -> Self {
        let is_own = |name: &str| own.iter().any(|(own, _)| *own == name);
        let copied = (headers.iter())
            // Envoy would obey its own headers in a filter's call.
            .filter(|(name, _)| {
                !dropped.contains(name) && !is_own(name) && !name.starts_with("x-envoy-")
            })
            .filter_map(|(name, value)| Some((name, str::from_utf8(value).ok()?)));
        let headers = own.iter().copied().chain(copied);
        Self {
            cluster: cluster.into(),
            headers: Vec::from_iter(headers.map(|(name, value)| (name.into(), value.into()))),
            body: Vec::new(),
            timeout: Duration::ZERO,
        }
    }

    pub(super) fn with_path(mut self, path: &str) -> Self {
        for (_, own) in self.headers.iter_mut().filter(|(name, _)| name == ":path") {
            *own = path.into();
        }
        self
    }
}

/// The services of a proxy. It must report the [end](Event::End) of every stream, whatever the cause.
///
/// No method may call back into the worker. A resumption, a reset or a local reply takes effect after
/// the current event. An event may act on any open stream, not only on its own.
pub trait Host: 'static {
    /// The wall clock. It may stand still during an event.
    fn now(&self) -> Time;
    /// Bytes that no client can predict.
    fn random(&self) -> [u8; 16];

    /// Copies the headers of a message that has not continued yet.
    fn headers(&self, stream: StreamId, side: Side) -> Headers;
    /// Replaces a header, or removes it if `value` is `None`.
    fn set_header(&self, stream: StreamId, side: Side, name: &str, value: Option<&str>);
    /// Replaces all headers.
    fn set_headers(&self, stream: StreamId, side: Side, headers: &[(&str, &[u8])]);
    /// Copies a part of the buffered body. The range may reach past its end.
    fn body(&self, stream: StreamId, side: Side, range: Range<usize>) -> Vec<u8>;
    /// Replaces a part of the buffered body. There must be a buffer.
    fn splice_body(&self, stream: StreamId, side: Side, range: Range<usize>, bytes: &[u8]);
    /// Lets a paused message continue. A reply whose last chunk was paused keeps its buffer, which may
    /// be filled and resumed again.
    fn resume(&self, stream: StreamId, side: Side);
    /// Answers the client in place of a replica.
    fn send_local_reply(&self, stream: StreamId, status: u16, headers: &[(&str, &str)], body: &str);
    /// Breaks the stream off, so that the client sees an error.
    fn reset(&self, stream: StreamId);
    /// Reads a property, if the stream has it.
    fn property(&self, stream: StreamId, property: Property) -> Option<Vec<u8>>;
    /// How much of the stream's reply the worker will see.
    fn reply_visibility(&self, _: StreamId) -> Visibility {
        Visibility::Chunks
    }
    /// Stores a value that the access log can print.
    fn set_log_field(&self, stream: StreamId, key: &str, value: &str);
    /// Stores a request's body outside the worker's memory, until its stream ends.
    fn keep_body(&self, stream: StreamId, body: &[u8]);
    /// Has the request's route matched again when the request continues.
    fn clear_route_cache(&self, stream: StreamId);

    /// Starts a call and returns its token, or `None` if the host refuses it. The worker makes calls
    /// only when its queue is ready, so that they belong to no stream and can outlive their requests.
    fn call(&self, call: &Call) -> Option<u32>;

    /// The key-value store that all workers share.
    fn shared_data(&self) -> impl Store + 'static
    where
        Self: Sized;
    /// Creates a queue that this worker reads and any worker can write, and returns its id.
    fn open_queue(&self, name: &str) -> u32;
    /// Adds a message to a queue, whose worker then gets a queue-ready event.
    fn enqueue(&self, queue: u32, message: &[u8]);
    /// Takes the oldest message of a queue.
    fn dequeue(&self, queue: u32) -> Option<Vec<u8>>;

    /// Opens the gRPC stream to the shim, and returns its id.
    fn open_link(&self, cluster: &str) -> Option<u32>;
    /// Sends a message to the shim. Returns false if the link has closed.
    fn send_on_link(&self, link: u32, message: &[u8]) -> bool;
    /// Cancels the link.
    fn close_link(&self, link: u32);
}

/// A copy of all of a message's headers, in one buffer. Names are in lower case.
#[derive(Debug, Default)]
pub struct Headers {
    bytes: Vec<u8>,
    spans: Vec<(Range<usize>, Range<usize>)>,
}

impl Headers {
    /// `spans` says where each name and value is in `bytes`.
    pub fn new(bytes: Vec<u8>, spans: Vec<(Range<usize>, Range<usize>)>) -> Self {
        Self { bytes, spans }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.spans.iter().filter_map(|(name, value)| {
            let name = str::from_utf8(self.bytes.get(name.clone())?).ok()?;
            Some((name, self.bytes.get(value.clone())?))
        })
    }

    pub(super) fn get(&self, wanted: &str) -> Option<&[u8]> {
        let mut spans = self.spans.iter();
        let (_, value) =
            spans.find(|(name, _)| self.bytes.get(name.clone()) == Some(wanted.as_bytes()))?;
        self.bytes.get(value.clone())
    }

    pub(super) fn copy(&self, name: &str) -> Option<Vec<u8>> {
        self.get(name).map(Into::into)
    }

    /// Empty if the header is absent or is not UTF-8.
    pub(super) fn text(&self, name: &str) -> &str {
        str::from_utf8(self.get(name).unwrap_or_default()).unwrap_or_default()
    }

    /// Zero if the header is absent or is not a number.
    pub(super) fn number<T: FromStr + Default>(&self, name: &str) -> T {
        self.text(name).parse().unwrap_or_default()
    }

    /// Whether these are the headers of a successful stream of server-sent events, as plain text.
    pub(super) fn is_event_stream(&self) -> bool {
        self.text(":status") == "200"
            && self.text("content-type").starts_with(EVENT_STREAM)
            && !self.is_compressed()
    }

    pub(super) fn is_compressed(&self) -> bool {
        self.get("content-encoding")
            .is_some_and(|name| name != b"identity")
    }
}

impl<'a, V: AsRef<[u8]>> FromIterator<(&'a str, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (&'a str, V)>>(pairs: I) -> Self {
        let mut bytes = Vec::new();
        let mut push = |text: &[u8]| {
            bytes.extend(text);
            bytes.len() - text.len()..bytes.len()
        };
        let spans = pairs
            .into_iter()
            .map(|(name, value)| (push(name.as_bytes()), push(value.as_ref())));
        let spans = spans.collect();
        Self { bytes, spans }
    }
}
