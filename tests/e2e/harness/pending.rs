//! Named requests, so that a test can queue them and see the order in which they start.

use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{Admin, CHAT, Call, Client, Reply, chat, eventually_always, in_time};

const NAME: &str = "x-test-name";

/// A request under way. Dropping it hangs up.
pub struct Pending(pub(super) JoinHandle<Reply>);

impl Pending {
    pub fn send(request: RequestBuilder) -> Self {
        Self(tokio::spawn(Reply::to(request)))
    }

    pub async fn reply(mut self) -> Reply {
        in_time("a reply", &mut self.0).await.unwrap()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Client {
    /// A short chat, whose name the engine can read with [`Call::name`].
    pub fn named(&self, name: &str) -> RequestBuilder {
        self.named_with(name, &chat(name))
    }

    /// A named completion if `body` has a `prompt`, or else a named chat.
    pub fn named_with(&self, name: &str, body: &Value) -> RequestBuilder {
        let is_chat = body["prompt"].is_null();
        let path = if is_chat { CHAT } else { "/v1/completions" };
        self.labelled_json(path, body.to_string())
            .header(NAME, name)
    }
}

impl Admin {
    /// Sends requests that must all wait, each once the one before it is in the queue.
    pub async fn enqueue(
        &self,
        requests: impl IntoIterator<Item = RequestBuilder>,
    ) -> Vec<Pending> {
        let mut line = Vec::new();
        let ahead = self.state().await["waiting"].as_u64().unwrap() as usize;
        for request in requests {
            line.push(Pending::send(request));
            self.waiting_becomes(ahead + line.len()).await;
        }
        line
    }

    /// Waits until every worker makes `request` wait, which is later than the shim shows the cause.
    /// The queue must be empty, and is empty again afterwards.
    pub async fn holds_back(&self, request: RequestBuilder) {
        const REFUSALS: &str = "warmpath_refusals_total";
        let hasty = request.header("x-warmpath-queue-timeout-ms", "1");
        let mut refusals = self.metric(REFUSALS).await;
        eventually_always("the request to be held", async || {
            let reply = Reply::to(hasty.try_clone().unwrap()).await;
            refusals += u64::from(reply.status != 200);
            reply.json()["error"]["code"] == "queue_timeout"
        })
        .await;
        // Until a refusal is reported, the shim may yet hear that its request waits.
        self.metric_becomes(REFUSALS, refusals).await;
        self.waiting_becomes(0).await;
    }

    /// Waits until the filters hold `count` requests, and the shim has queued them all.
    pub async fn waiting_becomes(&self, count: usize) {
        self.state_shows(&format!("{count} waiters"), |state| {
            let classes = state["pools"][0]["classes"].as_array().into_iter();
            let queued = classes.flatten().map(|class| class["requests"].as_u64());
            state["waiting"] == count && queued.sum::<Option<u64>>() == Some(count as u64)
        })
        .await;
    }
}

impl Call {
    pub fn name(&self) -> String {
        self.request.headers()[NAME].to_str().unwrap().into()
    }
}

/// A completion of exactly 50 token ids for each seed. Prompts share what their seeds share.
pub fn token_prompt(seeds: &[usize]) -> Value {
    let ids = |seed: &usize| Vec::from_iter(50 * seed..50 * (seed + 1));
    json!({"model": "sim", "prompt": Vec::from_iter(seeds.iter().map(ids)), "max_tokens": 2})
}
