//! Replicas that a test plays itself. They answer the shim's polls, and hand it all else.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use reqwest::RequestBuilder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{POLL, Reply, in_time};

const POLLED: [&str; 7] = [
    "/metrics",
    "/v1/models",
    "/kv_event_sources",
    "/server_info",
    "/v1/loads",
    "/ready",
    "/version",
];

/// Replicas of the model `sim`, without metrics, whose requests arrive in one queue.
pub struct Mocks {
    pub addresses: Vec<SocketAddr>,
    listeners: Vec<JoinHandle<()>>,
    calls: mpsc::UnboundedReceiver<Call>,
    shared: Arc<Shared>,
}

struct Shared {
    calls: mpsc::UnboundedSender<Call>,
    /// Which replica was polled, and with which headers.
    polls: Mutex<Vec<(usize, HeaderMap)>>,
    lists_models: bool,
    /// What else the shim may read, by replica and path.
    pages: Mutex<HashMap<(usize, String), String>>,
    /// The replica that hangs up on the shim.
    deaf: Mutex<Option<usize>>,
}

/// A request that reached a replica. Dropping it closes the connection without an answer.
pub struct Call {
    pub replica: usize,
    pub server_name: Option<String>,
    pub request: http::Request<Incoming>,
    answer: oneshot::Sender<Response>,
}

/// The open body of a reply. Dropping it ends the reply.
pub struct Stream(mpsc::UnboundedSender<io::Result<Bytes>>);

impl Mocks {
    pub fn start(replicas: usize) -> Self {
        let mut mocks = Self::none(true);
        (0..replicas).for_each(|_| mocks.add(None));
        mocks
    }

    /// One replica that has no `/v1/models` either.
    pub fn unlisted() -> Self {
        let mut mocks = Self::none(false);
        mocks.add(None);
        mocks
    }

    pub fn add(&mut self, tls: Option<TlsAcceptor>) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        self.addresses.push(listener.local_addr().unwrap());
        let accept = accept(listener, tls, self.listeners.len(), self.shared.clone());
        self.listeners.push(tokio::spawn(accept));
    }

    pub fn urls(&self) -> Vec<String> {
        let url = |address| format!("http://{address}");
        self.addresses.iter().map(url).collect()
    }

    /// Stops listening. The shim's connection stays open, so only a request can find that out.
    pub async fn refuse_connections(&mut self, replica: usize) {
        self.listeners[replica].abort();
        let _ = (&mut self.listeners[replica]).await;
    }

    /// Answers the shim's polls of `path` with `page`. Its probes hang until they have one.
    pub fn show(&self, replica: usize, path: &str, page: impl ToString) {
        self.shared
            .pages
            .lock()
            .unwrap()
            .insert((replica, path.into()), page.to_string());
    }

    pub fn drop_polls_of(&self, replica: Option<usize>) {
        *self.shared.deaf.lock().unwrap() = replica;
    }

    pub fn polls(&self, replica: usize) -> Vec<HeaderMap> {
        let polls = self.shared.polls.lock().unwrap();
        let its_own = polls.iter().filter(|(polled, _)| *polled == replica);
        its_own.map(|(_, headers)| headers.clone()).collect()
    }

    pub async fn next(&mut self) -> Call {
        let call = in_time("a request at a replica", self.calls.recv());
        call.await.unwrap()
    }

    /// Sends `request` through the proxy to a replica that answers 200, and returns what arrived.
    pub async fn relay(&mut self, request: RequestBuilder) -> (usize, http::Request<Bytes>) {
        let mut reply = tokio::spawn(Reply::to(request));
        let mut call = tokio::select! {
            call = self.next() => call,
            reply = &mut reply => panic!("it reached no replica: {reply:?}"),
        };
        let mut arrived = http::Request::new(call.body().await);
        *arrived.uri_mut() = call.request.uri().clone();
        *arrived.headers_mut() = call.request.headers().clone();
        let replica = call.replica;
        call.answer("relayed");
        let reply = reply.await.unwrap();
        assert_eq!((reply.status, &*reply.text()), (200, "relayed"));
        (replica, arrived)
    }

    #[track_caller]
    pub fn assert_no_call(&self) {
        assert!(self.calls.is_empty(), "a request reached a replica");
    }

    fn none(lists_models: bool) -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        Self {
            addresses: Vec::new(),
            listeners: Vec::new(),
            calls,
            shared: Arc::new(Shared {
                calls: sender,
                polls: Mutex::default(),
                deaf: Mutex::default(),
                pages: Mutex::default(),
                lists_models,
            }),
        }
    }
}

impl Call {
    pub async fn body(&mut self) -> Bytes {
        let body = in_time("the request's body", self.request.body_mut().collect());
        body.await.unwrap().to_bytes()
    }

    pub async fn json(&mut self) -> serde_json::Value {
        serde_json::from_slice(&self.body().await).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        Some(self.request.headers().get(name)?.to_str().unwrap())
    }

    /// Until the proxy hangs up on it.
    pub async fn abandoned(mut self) {
        self.body().await;
        in_time("the proxy to hang up", self.answer.closed()).await;
    }

    pub fn answer(self, response: impl IntoResponse) {
        let _ = self.answer.send(response.into_response());
    }

    /// Sends the headers of an event stream.
    pub fn stream(self) -> Stream {
        let (chunks, body) = mpsc::unbounded_channel();
        let body = Body::from_stream(UnboundedReceiverStream::new(body));
        self.answer(([("content-type", "text/event-stream")], body));
        Stream(chunks)
    }
}

impl Stream {
    pub fn send(&self, chunk: &'static str) {
        self.0.send(Ok(chunk.into())).unwrap();
    }

    /// Closes the connection in the middle of the reply.
    pub fn cut(self) {
        self.0.send(Err(io::Error::other("cut"))).unwrap();
    }
}

async fn accept(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    index: usize,
    shared: Arc<Shared>,
) {
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (tls, shared) = (tls.clone(), shared.clone());
        tokio::spawn(async move {
            let Some(tls) = tls else {
                return serve(stream, index, None, &shared).await;
            };
            if let Ok(stream) = tls.accept(stream).await {
                let server_name = stream.get_ref().1.server_name().map(String::from);
                serve(stream, index, server_name, &shared).await;
            }
        });
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    replica: usize,
    server_name: Option<String>,
    shared: &Shared,
) {
    let service = hyper::service::service_fn(async |request: http::Request<Incoming>| {
        // Envoy adds this header to all that it forwards.
        let is_poll = POLLED.contains(&request.uri().path());
        if is_poll && !request.headers().contains_key("x-forwarded-proto") {
            return shared.answer_poll(replica, &request).ok_or("hung up");
        }
        let agent = request.headers().get("user-agent");
        if agent.is_some_and(|agent| agent == "warmpath-probe") {
            return Ok(shared.answer_probe(replica, request.uri().path()).await);
        }
        let (answer, answered) = oneshot::channel();
        let _ = shared.calls.send(Call {
            replica,
            server_name: server_name.clone(),
            request,
            answer,
        });
        answered.await.or(Err("hung up"))
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.max_headers(2000);
    let connection = http.serve_connection(TokioIo::new(stream), service);
    let _ = connection.with_upgrades().await;
}

impl Shared {
    async fn answer_probe(&self, replica: usize, path: &str) -> Response {
        loop {
            if let Some(page) = self.pages.lock().unwrap().get(&(replica, path.into())) {
                return page.clone().into_response();
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn answer_poll(&self, replica: usize, request: &http::Request<Incoming>) -> Option<Response> {
        let poll = (replica, request.headers().clone());
        self.polls.lock().unwrap().push(poll);
        let answer = match request.uri().path() {
            "/v1/models" if self.lists_models => r#"{"data": [{"id": "sim"}]}"#.into_response(),
            path => self
                .pages
                .lock()
                .unwrap()
                .get(&(replica, path.into()))
                .cloned()
                .ok_or(StatusCode::NOT_FOUND)
                .into_response(),
        };
        (*self.deaf.lock().unwrap() != Some(replica)).then_some(answer)
    }
}
