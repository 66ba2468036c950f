//! Named requests, so that a test can put them in line and see the order in which they start.

use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{Admin, CHAT, Call, Client, Mocks, Reply, chat, in_time};

const NAME: &str = "x-test-name";

/// A request under way. Dropping it hangs up.
pub struct Pending(JoinHandle<Reply>);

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
    /// A short chat.
    pub fn named(&self, name: &str) -> RequestBuilder {
        self.named_with(name, &chat(name))
    }

    /// A chat or a completion, as `body` has it.
    pub fn named_with(&self, name: &str, body: &Value) -> RequestBuilder {
        let is_chat = body["prompt"].is_null();
        let path = if is_chat { CHAT } else { "/v1/completions" };
        self.labelled_json(path, body.to_string())
            .header(NAME, name)
    }
}

impl Admin {
    /// Sends each request once the one before it waits.
    pub async fn line_up(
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

    /// Until the filters hold so many, and the shim has them all in its queues.
    pub async fn waiting_becomes(&self, count: usize) {
        self.state_shows(&format!("{count} waiters"), |state| {
            let classes = state["pools"][0]["classes"].as_array().into_iter();
            let queued = classes.flatten().map(|class| class["requests"].as_u64());
            state["waiting"] == count && queued.sum::<Option<u64>>() == Some(count as u64)
        })
        .await;
    }
}

/// A request that a replica has yet to answer.
pub struct Running {
    pub call: Call,
    pub client: Pending,
}

impl Running {
    pub async fn finish(self) {
        self.call.answer("done");
        assert_eq!(self.client.reply().await.status, 200);
    }
}

impl Mocks {
    /// Sends a request that must be the next to reach a replica.
    pub async fn run(&mut self, request: RequestBuilder) -> Running {
        let mut client = Pending::send(request);
        let mut call = tokio::select! {
            call = self.next() => call,
            reply = &mut client.0 => panic!("it reached no replica: {reply:?}"),
        };
        call.body().await;
        Running { call, client }
    }

    /// Answers as many requests as are in `line`, and returns their names in the order of arrival.
    pub async fn serve(&mut self, line: Vec<Pending>) -> Vec<String> {
        let mut names = Vec::new();
        for _ in &line {
            let mut call = self.next().await;
            call.body().await;
            names.push(call.name());
            call.answer("done");
        }
        for request in line {
            let reply = request.reply().await;
            assert_eq!(reply.status, 200, "{reply:?}");
        }
        names
    }

    /// A document in which each replica runs one request at a time, with `settings` added.
    pub fn one_at_a_time(&self, mut settings: Value) -> Value {
        settings["replicas"] = self.urls().into();
        settings["max_ongoing_requests"] = 1.into();
        settings
    }
}

impl Call {
    pub fn name(&self) -> String {
        self.request.headers()[NAME].to_str().unwrap().into()
    }
}

/// A completion of exactly 50 token ids for each seed. Prompts share what their seeds share.
pub fn fifties(seeds: &[usize]) -> Value {
    let ids = |seed: &usize| Vec::from_iter(50 * seed..50 * (seed + 1));
    json!({"model": "sim", "prompt": Vec::from_iter(seeds.iter().map(ids)), "max_tokens": 2})
}
