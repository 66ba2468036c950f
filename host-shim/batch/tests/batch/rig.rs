//! A service with a scripted proxy behind it, and a client of its API.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use axum::body::{Body, to_bytes};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use warmpath_batch::store::{Collection, Directory, Store};
use warmpath_batch::{ClientAddress, Host, Progress, SendError, Service, TenantError};
use warmpath_core::{CLIENT_ADDRESS, Headers, Time};
use xxhash_rust::xxh3::xxh3_128;

use crate::store::{Fault, FaultyStore};

pub const ENDPOINT: &str = "/v1/completions";
pub const CLIENT: &str = "192.0.2.7:4000";
pub const DAY: Duration = Duration::from_secs(24 * 3600);
pub const FORM_END: &str = "\r\n--edge--\r\n";

pub type Sent = Result<Response<Bytes>, SendError>;
/// From a prompt and the number of its earlier attempts: the reply, or `None` for one that never comes.
type Script = Box<dyn Fn(&str, usize) -> Option<Sent> + Send>;

pub struct FakeProxy {
    started: Instant,
    pub skipped: Mutex<Duration>,
    pub secret: Mutex<u8>,
    script: Mutex<Script>,
    /// The prompt and the headers of each attempt.
    pub received: Mutex<Vec<(String, HeaderMap)>>,
    pub problem: Mutex<Option<String>>,
}

impl FakeProxy {
    pub fn script(&self, script: impl Fn(&str, usize) -> Option<Sent> + Send + 'static) {
        *self.script.lock().unwrap() = Box::new(script);
    }

    pub fn prompts(&self) -> Vec<String> {
        Vec::from_iter(self.received.lock().unwrap().iter().map(|it| it.0.clone()))
    }
}

pub fn reply(status: u16, headers: &[(&str, &str)], body: &str) -> Option<Sent> {
    let head = Response::builder().status(status);
    let head = headers
        .iter()
        .fold(head, |head, (name, value)| head.header(*name, *value));
    Some(Ok(head.body(body.to_owned().into()).unwrap()))
}

/// A completion that repeats its prompt, over several lines.
pub fn echo(prompt: &str) -> Option<Sent> {
    let usage = json!({"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}});
    reply(
        200,
        &[],
        &format!("{:#}\n", json!({"text": prompt, "usage": usage})),
    )
}

#[async_trait]
impl Host for FakeProxy {
    fn now(&self) -> Time {
        Time::after_origin(20_000 * DAY + self.started.elapsed() + *self.skipped.lock().unwrap())
    }

    fn replicas(&self) -> usize {
        4
    }

    fn tenant(&self, headers: Headers<'_>) -> Result<BTreeMap<String, String>, TenantError> {
        let address = headers(CLIENT_ADDRESS).map(|it| String::from_utf8(it).unwrap());
        Ok(BTreeMap::from_iter(
            address.map(|it| (CLIENT_ADDRESS.into(), it)),
        ))
    }

    fn set_progress(&self, _: &str, _: Option<Progress>) {}

    async fn send(&self, request: Request<Bytes>, _: usize) -> Sent {
        if request.uri() == "/v1/models" {
            let is_revoked = request.headers()["authorization"] == "Bearer revoked";
            return reply(if is_revoked { 401 } else { 200 }, &[], "").unwrap();
        }
        assert_eq!(request.uri(), ENDPOINT);
        let body: Value = serde_json::from_slice(request.body()).unwrap();
        let prompt = body["prompt"].as_str().unwrap();
        let answer = {
            let mut received = self.received.lock().unwrap();
            let attempts = received.iter().filter(|it| it.0 == prompt).count();
            received.push((prompt.into(), request.headers().clone()));
            self.script.lock().unwrap()(prompt, attempts)
        };
        sleep(Duration::from_millis(300)).await;
        match answer {
            Some(answer) => answer,
            None => std::future::pending().await,
        }
    }

    fn keyed_hash(&self, input: &[u8]) -> [u8; 16] {
        xxh3_128(&[&[*self.secret.lock().unwrap()], input].concat()).to_be_bytes()
    }

    fn encrypt(&self, _: &str, bytes: Vec<u8>) -> Vec<u8> {
        bytes.iter().map(|byte| !byte).collect()
    }

    fn decrypt(&self, name: &str, bytes: Vec<u8>) -> Option<Vec<u8>> {
        Some(self.encrypt(name, bytes))
    }

    fn set_problem(&self, problem: Option<String>) {
        *self.problem.lock().unwrap() = problem;
    }
}

pub struct Site {
    pub proxy: Arc<FakeProxy>,
    pub store: Arc<FaultyStore>,
    pub service: Service,
    pub directory: TempDir,
    concurrency: usize,
    tasks: JoinSet<Infallible>,
}

impl Site {
    pub fn start() -> Self {
        Self::with(4, u64::MAX)
    }

    pub fn with(concurrency: usize, max_bytes: u64) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let store = Arc::new(FaultyStore {
            directory: Directory::open(&directory.path().join("store"), max_bytes).unwrap(),
            fault: Fault::None.into(),
        });
        let proxy = Arc::new(FakeProxy {
            started: Instant::now(),
            skipped: Mutex::default(),
            secret: Mutex::default(),
            script: Mutex::new(Box::new(|prompt, _| echo(prompt))),
            received: Mutex::default(),
            problem: Mutex::default(),
        });
        let service = Service::new(store.clone(), proxy.clone(), Some(concurrency));
        let tasks = JoinSet::from_iter([service.run_jobs()]);
        Self {
            proxy,
            store,
            service,
            directory,
            concurrency,
            tasks,
        }
    }

    /// Keeps only what is in the store.
    pub async fn restart(&mut self) {
        self.tasks.shutdown().await;
        // Time moves on only once the writes that were under way have ended.
        sleep(Duration::from_secs(1)).await;
        self.store.set(Fault::None);
        self.service = Service::new(
            self.store.clone(),
            self.proxy.clone(),
            Some(self.concurrency),
        );
        self.tasks.spawn(self.service.run_jobs());
    }

    pub fn client(&self, key: &str) -> Client {
        let (routes, key) = (self.service.routes(), key.into());
        Client { routes, key }
    }

    pub async fn stored(&self, collection: Collection) -> usize {
        self.store.list(collection, "").await.unwrap().len()
    }
}

pub struct Client {
    routes: Router,
    key: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Bytes,
}

impl Reply {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Returns the error's message.
    #[track_caller]
    pub fn refused(self, status: u16, code: &str) -> String {
        let error = &serde_json::from_slice::<Value>(&self.body).unwrap()["error"];
        assert_eq!(
            (self.status, &error["code"]),
            (status, &json!(code)),
            "{self:?}"
        );
        error["message"].as_str().unwrap().into()
    }
}

impl Client {
    pub async fn call(&self, method: &str, path: &str, body: impl Into<Body>) -> Reply {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("authorization", format!("Bearer {}", self.key))
            .header("content-type", "multipart/form-data; boundary=edge")
            .extension(ClientAddress(CLIENT.into()));
        let request = request.body(body.into()).unwrap();
        let response = self.routes.clone().oneshot(request).await.unwrap();
        // Ids hold the time, which must therefore move.
        sleep(Duration::from_millis(1)).await;
        Reply {
            status: response.status().as_u16(),
            body: to_bytes(response.into_body(), usize::MAX).await.unwrap(),
        }
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.call("GET", path, ()).await
    }

    pub async fn upload_with(&self, fields: &[(&str, &str)], content: &[u8]) -> Reply {
        let form = [form_start(fields).as_bytes(), content, FORM_END.as_bytes()].concat();
        self.call("POST", "/v1/files", form).await
    }

    pub async fn upload(&self, content: impl AsRef<[u8]>) -> String {
        let file = self
            .upload_with(&[("purpose", "batch")], content.as_ref())
            .await;
        id(&file.ok())
    }

    /// Asks for a batch, with `changes` made to a valid body.
    pub async fn create_with(&self, file: &str, changes: Value) -> Reply {
        let mut body =
            json!({"input_file_id": file, "endpoint": ENDPOINT, "completion_window": "24h"});
        body.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        self.call("POST", "/v1/batches", body.to_string()).await
    }

    /// Returns the batch's id.
    pub async fn submit(&self, content: impl AsRef<[u8]>) -> String {
        let file = self.upload(content).await;
        id(&self.create_with(&file, json!({})).await.ok())
    }

    pub async fn batch(&self, id: &str) -> Value {
        self.get(&format!("/v1/batches/{id}")).await.ok()
    }

    pub async fn cancel(&self, id: &str) -> Reply {
        self.call("POST", &format!("/v1/batches/{id}/cancel"), ())
            .await
    }

    pub async fn ended(&self, id: &str) -> Value {
        let open = ["validating", "in_progress", "cancelling"];
        until(async || !open.contains(&self.batch(id).await["status"].as_str().unwrap())).await;
        self.batch(id).await
    }

    /// The lines of a batch's `output` or `error` file, in the order of their `custom_id`.
    pub async fn results(&self, batch: &Value, kind: &str) -> Vec<Value> {
        let Some(file) = batch[format!("{kind}_file_id")].as_str() else {
            return Vec::new();
        };
        let content = self.get(&format!("/v1/files/{file}/content")).await.body;
        let lines = str::from_utf8(&content).unwrap().lines();
        let mut results: Vec<Value> = lines.map(|it| serde_json::from_str(it).unwrap()).collect();
        results.sort_by_key(|result| result["custom_id"].to_string());
        results
    }
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < Duration::from_secs(600), "it never held");
        sleep(Duration::from_millis(500)).await;
    }
}

/// A form, up to its file's first byte.
pub fn form_start(fields: &[(&str, &str)]) -> String {
    let head = "--edge\r\ncontent-disposition: form-data; name=";
    let fields = fields
        .iter()
        .map(|(name, value)| format!("{head}\"{name}\"\r\n\r\n{value}\r\n"));
    String::from_iter(fields) + head + "\"file\"; filename=\"in.jsonl\"\r\n\r\n"
}

pub fn id(object: &Value) -> String {
    object["id"].as_str().unwrap().into()
}

pub fn line(custom_id: &str, prompt: &str) -> String {
    let body = json!({"model": "m", "prompt": prompt});
    format!(
        "{}\n",
        json!({"custom_id": custom_id, "method": "POST", "url": ENDPOINT, "body": body})
    )
}

/// A file whose lines each have one of `names` as their id and their prompt.
pub fn lines(names: &[impl AsRef<str>]) -> String {
    names
        .iter()
        .map(|name| line(name.as_ref(), name.as_ref()))
        .collect()
}

pub fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{index:05}")).collect()
}

/// One string of each of `objects`, by a JSON pointer.
pub fn column<'a>(objects: &'a [Value], pointer: &str) -> Vec<&'a str> {
    let cell = |object: &'a Value| object.pointer(pointer).and_then(Value::as_str);
    objects
        .iter()
        .map(|it| cell(it).unwrap_or_default())
        .collect()
}
