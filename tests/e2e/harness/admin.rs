//! The shim's admin address, as an operator reads it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Mutex;

use http::Method;
use serde_json::{Value, json};

use super::{Client, Reply, eventually};

pub struct Admin {
    pub client: Client,
    /// Shown if the test fails.
    last_state: Mutex<Value>,
}

impl Admin {
    pub fn new(address: SocketAddr) -> Self {
        Self {
            client: Client::new(address),
            last_state: Mutex::default(),
        }
    }

    pub async fn is_ready(&self) -> bool {
        self.client.get("/ready").await.status == 200
    }

    pub async fn ready(&self) {
        self.state_shows("readiness", |state| state["ready"] == true)
            .await;
    }

    pub async fn state(&self) -> Value {
        let state = self.client.get("/state").await.json();
        *self.last_state.lock().unwrap() = state.clone();
        state
    }

    pub async fn state_shows(&self, what: &str, holds: impl Fn(&Value) -> bool) {
        eventually(what, async || holds(&self.state().await)).await;
    }

    /// One field of every replica, by a path such as `load/requests`.
    pub async fn column(&self, path: &str) -> Vec<Value> {
        let state = self.state().await;
        let replicas = state["pools"][0]["replicas"].as_array().into_iter();
        let field = |replica: &Value| replica.pointer(&format!("/{path}")).unwrap().clone();
        replicas.flatten().map(field).collect()
    }

    pub async fn column_becomes<T: Into<Value>>(
        &self,
        path: &str,
        expected: impl IntoIterator<Item = T>,
    ) {
        let expected: Vec<Value> = expected.into_iter().map(Into::into).collect();
        let what = format!("{path} to be {expected:?}");
        eventually(&what, async || self.column(path).await == expected).await;
    }

    pub async fn put(&self, path: &str, body: &Value) -> Reply {
        Reply::to(
            self.client
                .request(Method::PUT, path)
                .body(body.to_string()),
        )
        .await
    }

    pub async fn set_targets(&self, replicas: impl serde::Serialize) {
        let reply = self
            .put("/v1/pools/default/targets", &json!({"replicas": replicas}))
            .await;
        assert_eq!((reply.status, &reply.json()["skipped"]), (200, &json!([])));
    }

    /// Waits until the first pool has exactly these replicas, and all of them take requests.
    pub async fn serves(&self, urls: &[impl AsRef<str>]) {
        let urls = BTreeSet::from_iter(urls.iter().map(|url| Some(url.as_ref())));
        self.state_shows(&format!("{urls:?} in service"), |state| {
            let replicas = state["pools"][0]["replicas"]
                .as_array()
                .into_iter()
                .flatten();
            let listed =
                replicas.filter(|replica| !replica["state"].as_str().unwrap().starts_with("drain"));
            urls == listed
                .map(|replica| {
                    replica["url"]
                        .as_str()
                        .filter(|_| replica["reachable"] == true)
                })
                .collect()
        })
        .await;
    }

    /// Waits until one of the first pool's problems holds `phrase`, or it has none but its guesses.
    pub async fn problem_becomes(&self, phrase: Option<&str>) {
        self.state_shows(&format!("the problem {phrase:?}"), |state| {
            let problems = state["pools"][0]["problems"].as_array().into_iter();
            let mut problems = problems.flatten();
            match phrase {
                Some(phrase) => problems.any(|it| it.as_str().unwrap().contains(phrase)),
                None => problems.all(|it| alarms(state, "info").any(|guess| it == guess)),
            }
        })
        .await;
    }

    /// Waits for an alarm of this `severity` whose message holds `phrase`.
    pub async fn alarm_becomes(&self, severity: &str, phrase: &str) {
        self.state_shows(&format!("the alarm {phrase:?}"), |state| {
            alarms(state, severity).any(|message| message.contains(phrase))
        })
        .await;
    }

    /// The stories that a query of `/v1/requests` finds, once it finds `count`.
    pub async fn stories(&self, query: &str, count: usize) -> Vec<Value> {
        let mut found = Value::Null;
        eventually(&format!("{count} stories for {query}"), async || {
            let reply = self.client.get(&format!("/v1/requests?{query}")).await;
            found = reply.json();
            found.as_array().unwrap().len() == count
        })
        .await;
        serde_json::from_value(found).unwrap()
    }

    /// Waits until a field of the first pool's first gate, such as `room`, has this value.
    pub async fn gate_shows(&self, path: &str, value: impl Into<Value>) {
        let (path, value) = (format!("/pools/0/gates/0/{path}"), value.into());
        self.state_shows(&format!("{path} to be {value}"), |state| {
            state.pointer(&path) == Some(&value)
        })
        .await;
    }

    /// The names of the counters in `/state` that are not zero.
    pub async fn busy_counters(&self) -> Vec<String> {
        let state = self.state().await;
        let replicas = state["pools"][0]["replicas"].as_array().unwrap().iter();
        let loads = replicas.flat_map(|replica| replica["load"].as_object().unwrap());
        let classes = state["pools"][0]["classes"].as_array().unwrap().iter();
        let queued = classes.flat_map(|class| class.as_object().unwrap());
        loads
            .chain(queued.filter(|(_, value)| value.is_number()))
            .map(|(name, value)| (name.as_str(), value))
            .chain([
                ("waiting", &state["waiting"]),
                ("reservations", &state["pools"][0]["reservations"]),
            ])
            .filter(|(_, value)| **value != 0)
            .map(|(name, _)| name.to_owned())
            .collect()
    }

    pub async fn idle(&self) {
        eventually("every counter to be zero", async || {
            self.busy_counters().await.is_empty()
        })
        .await;
    }

    /// The sum of the series in `/metrics` that start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> u64 {
        let text = self.client.get("/metrics").await.text();
        let series = text.lines().filter(|line| line.starts_with(prefix));
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64;
        series.map(value).sum()
    }

    pub async fn metric_becomes(&self, prefix: &str, total: u64) {
        let what = format!("{prefix} to be {total}");
        eventually(&what, async || self.metric(prefix).await == total).await;
    }
}

fn alarms<'a>(state: &'a Value, severity: &str) -> impl Iterator<Item = &'a str> {
    let all = state["alarms"].as_array().unwrap().iter();
    all.filter(move |alarm| alarm["severity"] == severity)
        .map(|alarm| alarm["message"].as_str().unwrap())
}

impl Drop for Admin {
    fn drop(&mut self) {
        if let (true, Ok(state)) = (std::thread::panicking(), self.last_state.lock()) {
            eprintln!("--- last /state\n{state}");
        }
    }
}
