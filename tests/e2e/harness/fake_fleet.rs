//! Several fake engines whose requests the test answers one by one.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use reqwest::RequestBuilder;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

use super::{Call, FakeEngine, Pending, in_time};

/// Engines of the model `sim`, whose requests arrive in one queue. Index it for one engine.
pub struct FakeFleet {
    engines: Vec<FakeEngine>,
    sender: mpsc::UnboundedSender<Call>,
    calls: mpsc::UnboundedReceiver<Call>,
}

/// Both ends of a request that an engine has yet to answer.
pub struct Running {
    pub call: Call,
    pub client: Pending,
}

impl FakeFleet {
    pub fn start(replicas: usize) -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let mut fleet = Self {
            engines: Vec::new(),
            sender,
            calls,
        };
        (0..replicas).for_each(|_| fleet.add(None));
        fleet
    }

    pub fn add(&mut self, tls: Option<TlsAcceptor>) {
        let (engine, replica) = (FakeEngine::start(tls), self.engines.len());
        let sender = self.sender.clone();
        engine.on_request(move |mut call| {
            call.replica = replica;
            let _ = sender.send(call);
        });
        self.engines.push(engine);
    }

    pub fn urls(&self) -> Vec<String> {
        self.engines.iter().map(FakeEngine::url).collect()
    }

    /// Completes `settings` to a configuration in which each engine runs one request at a time.
    pub fn one_at_a_time(&self, mut settings: Value) -> Value {
        settings["replicas"] = self.urls().into();
        settings["max_ongoing_requests"] = 1.into();
        settings
    }

    /// Waits for the next request to reach any engine.
    pub async fn next_call(&mut self) -> Call {
        let call = in_time("a request at a replica", self.calls.recv());
        call.await.unwrap()
    }

    #[track_caller]
    pub fn assert_no_call(&self) {
        assert!(self.calls.is_empty(), "a request reached a replica");
    }

    /// Sends a request that must be the next to reach an engine, and leaves it unanswered.
    pub async fn run(&mut self, request: RequestBuilder) -> Running {
        let mut running = self.send(request).await;
        running.call.body().await;
        running
    }

    /// Sends a request and answers it with 200. Returns the engine's index and what it received.
    pub async fn relay(&mut self, request: RequestBuilder) -> (usize, http::Request<Bytes>) {
        let Running { mut call, client } = self.send(request).await;
        let mut arrived = http::Request::new(call.body().await);
        *arrived.uri_mut() = call.request.uri().clone();
        *arrived.headers_mut() = call.request.headers().clone();
        let replica = call.replica;
        call.answer("relayed");
        let reply = client.reply().await;
        assert_eq!((reply.status, &*reply.text()), (200, "relayed"));
        (replica, arrived)
    }

    /// Answers each of `requests` as it reaches an engine. Returns their names in that order.
    pub async fn answer_all(&mut self, requests: Vec<Pending>) -> Vec<String> {
        let mut names = Vec::new();
        for _ in &requests {
            let mut call = self.next_call().await;
            call.body().await;
            names.push(call.name());
            call.answer("done");
        }
        for request in requests {
            let reply = request.reply().await;
            assert_eq!(reply.status, 200, "{reply:?}");
        }
        names
    }

    async fn send(&mut self, request: RequestBuilder) -> Running {
        let mut client = Pending::send(request);
        let call = tokio::select! {
            call = self.next_call() => call,
            reply = &mut client.0 => panic!("the request reached no replica: {reply:?}"),
        };
        Running { call, client }
    }
}

impl Deref for FakeFleet {
    type Target = [FakeEngine];

    fn deref(&self) -> &Self::Target {
        &self.engines
    }
}

impl DerefMut for FakeFleet {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.engines
    }
}

impl Running {
    pub async fn finish(self) {
        self.call.answer("done");
        assert_eq!(self.client.reply().await.status, 200);
    }
}
