//! An HTTP client of the proxy, and the requests that it sends.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::SocketAddr;

use bytes::Bytes;
use http::{HeaderMap, Method};
use reqwest::{Body, ClientBuilder, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use warmpath_core::model::KeyHash;

use super::{DEADLINE, eventually, in_time};

pub const CHAT: &str = "/v1/chat/completions";

/// Opens a connection for each request, so that requests spread over Envoy's workers.
#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    http: reqwest::Client,
}

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        let http = Self::builder().build().unwrap();
        Self { address, http }
    }

    pub fn http2(&self) -> Self {
        Self {
            address: self.address,
            http: Self::builder().http2_prior_knowledge().build().unwrap(),
        }
    }

    pub fn builder() -> ClientBuilder {
        reqwest::Client::builder()
            .no_proxy()
            .tls_built_in_root_certs(false)
            .pool_max_idle_per_host(0)
            .read_timeout(DEADLINE)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://{}{path}", self.address);
        self.http.request(method, url)
    }

    /// A POST whose body is labelled as JSON, whatever it holds.
    pub fn labelled_json(&self, path: &str, body: impl Into<Body>) -> RequestBuilder {
        self.request(Method::POST, path)
            .header("content-type", "application/json")
            .body(body)
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::to(self.labelled_json(path, body.to_string())).await
    }

    /// Sends a chat that must succeed, and returns the simulated replica that answered.
    pub async fn ask(&self, prompt: &str) -> usize {
        self.post(CHAT, &chat(prompt)).await.replica()
    }

    /// Waits until twenty requests in a row go to exactly these simulated replicas.
    pub async fn reaches(&self, replicas: &[usize]) {
        eventually(&format!("requests on {replicas:?}"), async || {
            let mut seen = BTreeSet::new();
            for _ in 0..20 {
                seen.insert(self.ask("hello").await);
            }
            seen.iter().eq(replicas)
        })
        .await;
    }

    /// Keeps eight streams going while `events` runs. Returns how many ended whole, and how many did not.
    pub async fn under_load(&self, events: impl Future<Output = ()>) -> (usize, usize) {
        let is_over = Cell::new(false);
        let keep_asking = async |user: usize| {
            let mut whole = Vec::new();
            while !is_over.get() {
                let mut body = endless_chat(&text(1000 * whole.len() + user, 50));
                body["max_tokens"] = 300.into();
                let reply = async {
                    self.labelled_json(CHAT, body.to_string())
                        .send()
                        .await?
                        .text()
                        .await
                };
                whole.push(reply.await.is_ok_and(|text| text.contains("[DONE]")));
            }
            whole
        };
        let events = async {
            events.await;
            is_over.set(true);
        };
        let (ends, ()) = tokio::join!(futures::future::join_all((0..8).map(&keep_asking)), events);
        let count = |is_whole| {
            ends.iter()
                .flatten()
                .filter(|end| **end == is_whole)
                .count()
        };
        (count(true), count(false))
    }

    /// Sends a chat in the background, and yields its reply from the headers on.
    pub fn begin(&self, body: &Value) -> JoinHandle<Response> {
        let sent = self.labelled_json(CHAT, body.to_string()).send();
        tokio::spawn(async { sent.await.unwrap() })
    }

    /// Starts a stream that runs until it is dropped, and waits for its first token.
    pub async fn hold(&self, prompt: &str) -> Response {
        let mut stream = self.begin(&endless_chat(prompt)).await.unwrap();
        assert_eq!(stream.status(), 200);
        stream.chunk().await.unwrap().unwrap();
        stream
    }
}

/// A whole reply.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        Self::read(in_time("a reply", request.send()).await.unwrap()).await
    }

    pub async fn read(response: Response) -> Self {
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.bytes().await.unwrap(),
        }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        let content_type = self.headers.get("content-type");
        assert!(
            content_type.is_some_and(|kind| kind == "application/json"),
            "{self:?}"
        );
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let value = self.headers.get(name);
        value
            .unwrap_or_else(|| panic!("no {name} in {self:?}"))
            .to_str()
            .unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The simulated replica that answered, with success.
    #[track_caller]
    pub fn replica(&self) -> usize {
        assert_eq!(self.status, 200, "{self:?}");
        served_by(&self.headers)
    }

    #[track_caller]
    pub fn assert_openai_error(&self, status: u16, code: &str) {
        assert_eq!(self.status, status, "{self:?}");
        let error = &self.json()["error"];
        assert_eq!(error["code"], code, "{self:?}");
        assert!(error["message"].is_string() && error["type"].is_string());
    }

    #[track_caller]
    pub fn assert_anthropic_error(&self, status: u16, kind: &str) {
        assert_eq!(self.status, status, "{self:?}");
        let body = self.json();
        assert_eq!(body["type"], "error", "{self:?}");
        assert_eq!(body["error"]["type"], kind, "{self:?}");
        assert!(body["error"]["message"].is_string());
    }
}

/// The index in its fleet of the simulated replica that signed a reply.
pub fn served_by(headers: &HeaderMap) -> usize {
    let name = headers["x-simulated-replica"].to_str().unwrap();
    name.rsplit('-').next().unwrap().parse().unwrap()
}

/// The entry in `tenants` of a tenant that has this `key`, and these other `settings`.
pub fn tenant(key: &str, mut settings: Value) -> Value {
    settings["keys"] = json!([KeyHash::of(key.as_bytes()).to_string()]);
    settings
}

pub fn chat(prompt: &str) -> Value {
    json!({"model": "sim", "messages": [{"role": "user", "content": prompt}], "max_tokens": 2})
}

pub fn endless_chat(prompt: &str) -> Value {
    let mut body = chat(prompt);
    body["stream"] = true.into();
    body["max_tokens"] = 30_000.into();
    body
}

/// Text of six bytes a token, which shares no prefix with another seed's.
pub fn text(seed: usize, tokens: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let byte = |at| if at % 6 == 0 { ' ' } else { random.lowercase() };
    (0..6 * tokens).map(byte).collect()
}
