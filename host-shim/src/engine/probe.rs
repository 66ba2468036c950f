//! Tests whether an engine still works, with the smallest request that it takes.

use std::net::SocketAddr;
use std::time::Duration;

use http::Method;
use http::header::USER_AGENT;
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::time::sleep;
use warmpath_control::engine::{ProbeOutcome as Outcome, ProbeTarget as Target};
use warmpath_core::model::messages::Engine;

use super::client::{Access, Client, Reply};

/// A probe may wait in the engine's queue, so each probe gets twice as long as the one before.
const FIRST_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_TIMEOUT: Duration = Duration::from_secs(80);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);

/// How one replica is tested.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub access: Access,
    pub address: SocketAddr,
    pub engine: Engine,
    pub target: Target,
    /// The data-parallel rank, numbered as in requests.
    pub rank: Option<u32>,
}

impl Probe {
    /// Reports the outcome of one probe after another.
    pub async fn run(&self, report: impl Fn(Outcome)) {
        let mut timeout = FIRST_TIMEOUT;
        loop {
            let outcome = match Client::new(&self.access, self.address) {
                Ok(client) => self.once(&client, timeout).await,
                Err(error) => Outcome::Refused(format!("{error:#}")),
            };
            let pause = match outcome {
                Outcome::Refused(_) => PAUSE_AFTER_REFUSAL,
                _ => PAUSE_AFTER_FAILURE,
            };
            report(outcome);
            timeout = LAST_TIMEOUT.min(2 * timeout);
            sleep(pause).await;
        }
    }

    async fn once(&self, client: &Client, timeout: Duration) -> Outcome {
        let mut refusal = None;
        for request in self.requests(client).await {
            let request = request.header(USER_AGENT, "warmpath-probe");
            match Reply::to(request.timeout(timeout)).await {
                Reply::Body(text) if !is_error(&text) => return Outcome::Worked,
                reply @ Reply::Status(_) if reply.is_permanent() => {
                    refusal.get_or_insert_with(|| reply.cause());
                }
                _ => return Outcome::Failed,
            }
        }
        Outcome::Refused(refusal.unwrap_or("it has no model that a probe could ask".into()))
    }

    /// The requests to try, in order. The next is tried only if the engine rejects this one.
    async fn requests(&self, client: &Client) -> Vec<RequestBuilder> {
        let target = match self.engine {
            Engine::Ollama => loaded_in_ollama(client).await,
            _ => self.target.clone(),
        };
        let mut requests = Vec::new();
        if let Target::Model(model) = target {
            let hello = json!([{"role": "user", "content": "Hi"}]);
            let chat = json!({"messages": hello, "max_tokens": 1});
            let bodies = [
                ("/v1/completions", json!({"prompt": "Hi", "max_tokens": 1})),
                ("/v1/chat/completions", chat),
                ("/v1/embeddings", json!({"input": "Hi"})),
            ];
            for (path, mut body) in bodies {
                if let Some(model) = &model {
                    body["model"] = model.as_str().into();
                }
                let mut request = client.request(Method::POST, path).json(&body);
                if let Some(rank) = self.rank {
                    request = request.header("x-data-parallel-rank", rank);
                }
                requests.push(request);
            }
        }
        if self.engine == Engine::Sglang {
            // This route needs no key and works on a prefill or decode replica. It comes last
            // because it takes a second and cannot name a rank.
            requests.push(client.request(Method::GET, "/health_generate"));
        }
        requests
    }
}

/// A model that Ollama has loaded. Probing another would load it, and might evict one in use.
async fn loaded_in_ollama(client: &Client) -> Target {
    let reply = client.get("/api/ps").await;
    let loaded: Value = serde_json::from_str(reply.body().unwrap_or_default()).unwrap_or_default();
    match loaded["models"][0]["name"].as_str() {
        Some(name) => Target::Model(Some(name.into())),
        None => Target::Nothing,
    }
}

/// Whether the body of a reply with status 200 reports an error.
fn is_error(text: &str) -> bool {
    let answer: Value = serde_json::from_str(text).unwrap_or_default();
    let finish = answer["choices"][0]["finish_reason"].as_str();
    !answer["error"].is_null()
        || answer["object"] == "error"
        || matches!(finish, Some("abort" | "error"))
}
