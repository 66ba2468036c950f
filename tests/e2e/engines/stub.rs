//! An engine whose pages a test writes. It answers requests by itself, and notes every call.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, Uri};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::harness::{ANY_PORT, CHAT, Reply, Up, chat, eventually, eventually_always};

const ANSWERED_BY: &str = "x-stub";

pub struct Stub {
    address: SocketAddr,
    script: watch::Sender<Script>,
    calls: Arc<Mutex<Vec<Seen>>>,
    _server: JoinSet<()>,
}

#[derive(Default)]
struct Script {
    pages: HashMap<String, (StatusCode, String)>,
    health: Health,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Health {
    #[default]
    Working,
    /// It shows its pages, and generates nothing.
    Hung,
    /// It accepts connections and answers nothing, like a process that is stopped.
    Stopped,
    /// It serves clients, and answers the shim nothing.
    DeafToShim,
}

#[derive(Clone)]
pub struct Seen {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Seen {
    /// Envoy adds this header to all that it forwards.
    fn is_from_client(&self) -> bool {
        self.headers.contains_key("x-forwarded-proto")
    }
}

impl Stub {
    /// `owner` is how an engine names itself in `/v1/models`.
    pub async fn start(owner: &str, models: &[&str]) -> Self {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        let address = listener.local_addr().unwrap();
        let (script, followed) = watch::channel(Script::default());
        let calls = Arc::<Mutex<Vec<Seen>>>::default();
        let noted = calls.clone();
        let handler = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
            let seen = Seen {
                path: uri.path().into(),
                headers,
                body: serde_json::from_slice(&body).unwrap_or_default(),
            };
            noted.lock().unwrap().push(seen.clone());
            answer(address, followed.clone(), method, seen)
        };
        let router = axum::Router::new().fallback(handler);
        let server = async { axum::serve(listener, router).await.unwrap() };
        let stub = Self {
            address,
            script,
            calls,
            _server: JoinSet::from_iter([server]),
        };
        stub.list(owner, models);
        stub
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// `adapter@base` is an adapter.
    pub fn list(&self, owner: &str, models: &[&str]) {
        let card = |name: &&str| match name.split_once('@') {
            Some((id, parent)) => json!({"id": id, "owned_by": owner, "parent": parent}),
            None => json!({"id": name, "owned_by": owner}),
        };
        let cards = Vec::from_iter(models.iter().map(card));
        self.show("/v1/models", json!({"data": cards}));
    }

    pub fn show(&self, path: &str, page: impl ToString) {
        self.set(path, 200, page.to_string());
    }

    pub fn fail(&self, path: &str, status: u16) {
        self.set(path, status, String::new());
    }

    pub fn set_health(&self, health: Health) {
        self.script.send_modify(|script| script.health = health);
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.seen(Seen::is_from_client)
    }

    /// The shim's own calls of `path`.
    pub fn calls_of(&self, path: &str) -> Vec<Seen> {
        self.seen(|seen| !seen.is_from_client() && seen.path == path)
    }

    /// Until the shim has called `path` so many more times.
    pub async fn is_asked(&self, path: &str, times: usize) {
        let enough = self.calls_of(path).len() + times;
        eventually(path, async || self.calls_of(path).len() >= enough).await;
    }

    fn set(&self, path: &str, status: u16, page: String) {
        let page = (StatusCode::from_u16(status).unwrap(), page);
        self.script
            .send_modify(|script| drop(script.pages.insert(path.into(), page)));
    }

    fn seen(&self, is_wanted: impl Fn(&Seen) -> bool) -> Vec<Seen> {
        let calls = self.calls.lock().unwrap();
        calls
            .iter()
            .filter(|seen| is_wanted(seen))
            .cloned()
            .collect()
    }
}

async fn answer(
    address: SocketAddr,
    mut script: watch::Receiver<Script>,
    method: Method,
    seen: Seen,
) -> Response {
    // A page that is set for a generating route is for the shim alone.
    let is_clients_work = method == Method::POST && seen.is_from_client();
    let page = |script: &Script| {
        script
            .pages
            .get(&seen.path)
            .filter(|_| !is_clients_work)
            .cloned()
    };
    let may_answer = |script: &Script| match script.health {
        Health::Working => true,
        Health::Hung => method == Method::GET || page(script).is_some(),
        Health::Stopped => false,
        Health::DeafToShim => seen.is_from_client(),
    };
    let page = script
        .wait_for(may_answer)
        .await
        .ok()
        .and_then(|script| page(&script));
    match page {
        Some((status, page)) => {
            (status, [("content-type", "application/json")], page).into_response()
        }
        None if method == Method::GET => StatusCode::NOT_FOUND.into_response(),
        None => {
            let body = json!({"choices": [{"text": "Hello", "finish_reason": "length"}]});
            let name = [(ANSWERED_BY, format!("http://{address}"))];
            (name, axum::Json(body)).into_response()
        }
    }
}

pub fn chat_with(model: &str) -> Value {
    let mut body = chat("hello");
    body["model"] = model.into();
    body
}

/// The URL of the stub that answered.
pub fn answerer(reply: &Reply) -> Option<String> {
    Some(reply.headers.get(ANSWERED_BY)?.to_str().unwrap().into())
}

/// Until requests for `model` reach exactly these stubs, in a pool that takes them in turn.
pub async fn reaches(up: &Up, model: &str, stubs: &[&Stub]) {
    let expected = BTreeSet::from_iter(stubs.iter().map(|stub| Some(stub.url())));
    eventually(&format!("{model} on {expected:?}"), async || {
        let mut seen = BTreeSet::new();
        for _ in 0..12 {
            seen.insert(answerer(&up.client.post(CHAT, &chat_with(model)).await));
        }
        seen == expected
    })
    .await;
}

pub async fn is_not_found(up: &Up, model: &str) {
    eventually_always(&format!("a 404 for {model}"), async || {
        let request = up.client.labelled_json(CHAT, chat_with(model).to_string());
        Reply::to(request.header("x-warmpath-no-queue", "1"))
            .await
            .status
            == 404
    })
    .await;
}

/// A proxy that takes `stubs` in turn, with any other `settings`.
pub async fn in_front_of(stubs: &[&Stub], mut settings: Value) -> Up {
    settings["replicas"] = stubs.iter().map(|stub| stub.url()).collect();
    settings["policy"] = "round-robin".into();
    Up::start(settings).await
}
