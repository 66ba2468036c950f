//! One poll of an engine: what each kind is asked, and when it is asked again.
//!
//! A route that an engine lacks is asked for rarely. A read that fails is no answer: it is made
//! again, and what was known before stands meanwhile.

use std::time::Duration;

use http::StatusCode;
use serde_json::Value;
use tokio::time::Instant;
use warmpath_core::model::messages::Engine;

use super::client::{Client, Reply};
use super::{Answer, Listing, Metrics, Observation, Profile, loads, models, slots};

/// What an engine lacks or withholds is asked for on one poll in this many.
const SLOW_POLLS: u32 = 5;
/// TensorRT-LLM's gauges move only when a request ends, so they are believed only for so long.
const GAUGES_FRESH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Poller {
    /// Since it last failed. The first poll asks for everything.
    pub polls: u32,
    engine: Engine,
    /// Whether it has answered since it last refused a connection.
    is_up: bool,
    lacks_metrics: bool,
    lacks_ready: bool,
    lacks_loads: bool,
    /// Whether llama.cpp had a request when its slots were last read.
    had_busy_slot: bool,
    /// How many requests had ended in TensorRT-LLM, and since when.
    finished: Option<(u64, Instant)>,
    /// When its process started, and its ranks, as its metrics last said.
    started: Option<f64>,
    ranks: Option<Vec<u32>>,
    /// What it says of its set-up, and whether that was read in full since it started.
    advertised: Option<Profile>,
    is_described: bool,
    /// The profile as last reported.
    reported: Option<Profile>,
    /// Why its models are unknown, as last logged.
    complaint: Option<String>,
}

/// What the pool needs of this poll.
#[derive(Clone, Copy)]
pub struct Needs {
    pub loads: bool,
    /// Whether the replica has requests from this proxy.
    pub is_busy: bool,
}

impl Poller {
    pub async fn poll(&mut self, client: &Client, needs: Needs) -> Observation {
        let observation = self.ask(client, needs).await;
        if let Observation::Answered { .. } = observation {
            self.polls = self.polls.wrapping_add(1);
            self.is_up = true;
        } else {
            self.is_up &= !matches!(
                observation,
                Observation::Absent { .. } | Observation::Loading { .. }
            );
            (self.polls, self.is_described, self.reported) = (0, false, None);
        }
        observation
    }

    async fn ask(&mut self, client: &Client, needs: Needs) -> Observation {
        let address = client.address;
        // First, because it tells TensorRT-LLM, whose `/metrics` must be left alone.
        let list = client.get("/v1/models").await;
        match &list {
            Reply::Refused(cause) => {
                let cause = cause.clone();
                return Observation::Absent { address, cause };
            }
            // From an engine that has been at work, a 503 may only mean overload.
            Reply::Status(StatusCode::SERVICE_UNAVAILABLE)
                if !self.is_up || self.engine == Engine::LlamaCpp =>
            {
                return Observation::Loading { address };
            }
            _ => {}
        }
        let listing = self.read_models(client, &list).await;
        let metrics = self.read_metrics(client, needs).await;
        match list {
            Reply::TimedOut if metrics.is_none() => {
                // The watcher counts that, across polls.
                let waited = Duration::ZERO;
                return Observation::Silent { address, waited };
            }
            Reply::Failed(cause) if metrics.is_none() => {
                return Observation::Unreachable { address, cause };
            }
            _ => {}
        }
        let profile = self.describe(client).await;
        let is_sglang = self.engine == Engine::Sglang;
        // Without its key, an engine shows too little to be told from SGLang.
        let is_ready = match is_sglang || (self.engine == Engine::Unknown && list.is_denied()) {
            true => self.read_ready(client).await,
            false => Some(true),
        };
        let loads = match is_sglang && (needs.loads || self.lacks_metrics) {
            true => self.read_loads(client).await,
            false => Vec::new(),
        };
        let answer = Box::new(Answer {
            engine: self.engine,
            listing,
            metrics,
            is_ready,
            profile,
            loads,
        });
        Observation::Answered { address, answer }
    }

    fn asks_all(&self) -> bool {
        self.polls.is_multiple_of(SLOW_POLLS)
    }

    async fn read_models(&mut self, client: &Client, reply: &Reply) -> Option<Listing> {
        let listed = match reply {
            Reply::Body(text) => models::parse(text),
            _ => None,
        };
        let listed = listed.ok_or_else(|| reply.cause());
        let complaint = listed.as_ref().err().cloned();
        if let Some(cause) = complaint.as_ref().filter(|_| complaint != self.complaint)
            && reply.is_answer()
        {
            tracing::warn!("cannot read {}/v1/models: {cause}", client.url());
        }
        self.complaint = complaint;
        let Ok((models, engine)) = listed else {
            return reply.is_lasting().then_some(Listing::Unlisted);
        };
        // SGLang's `/server_info` is the surer sign.
        let is_sglang =
            self.is_described && self.advertised.as_ref().is_some_and(|it| it.is_sglang);
        if engine != Engine::Unknown && !is_sglang {
            self.engine = engine;
        } else if self.engine == Engine::Unknown
            && self.asks_all()
            && models.iter().all(|model| model.id.contains(':'))
            && read_json(client, "/api/version")
                .await
                .is_some_and(|answer| answer["version"].is_string())
        {
            self.engine = Engine::Ollama;
        }
        Some(Listing::Models(models))
    }

    async fn read_metrics(&mut self, client: &Client, needs: Needs) -> Option<Metrics> {
        let path = match self.engine {
            Engine::Ollama => None,
            // Its `/metrics` hands each iteration's figures to the first reader alone.
            Engine::TensorRtLlm => Some("/prometheus/metrics"),
            _ => Some("/metrics"),
        };
        if let Some(path) = path.filter(|_| self.asks_all() || !self.lacks_metrics) {
            let reply = client.get(path).await;
            if let Reply::Body(text) = &reply {
                if let Some(metrics) = super::metrics::parse(text) {
                    self.lacks_metrics = false;
                    return Some(self.take_metrics(metrics));
                } else if self.engine == Engine::Unknown && text.trim_start().starts_with('[') {
                    self.engine = Engine::TensorRtLlm;
                    return None;
                }
            }
            self.lacks_metrics = reply.is_lasting();
        }
        // Reading its slots keeps llama.cpp from sleeping, so an idle one is left alone.
        let wants_slots = self.polls == 0 || needs.is_busy || self.had_busy_slot;
        if self.engine != Engine::LlamaCpp || !self.lacks_metrics || !wants_slots {
            return None;
        }
        let metrics = slots::parse(&client.get("/slots").await.into_body()?)?;
        self.had_busy_slot = metrics.running > 0;
        Some(metrics)
    }

    fn take_metrics(&mut self, mut metrics: Metrics) -> Metrics {
        if self.engine == Engine::Unknown {
            self.engine = metrics.engine;
        }
        if self.engine == Engine::TensorRtLlm {
            self.finished
                .take_if(|(count, _)| *count != metrics.finished);
            let (_, since) = self
                .finished
                .get_or_insert((metrics.finished, Instant::now()));
            if since.elapsed() > GAUGES_FRESH {
                (metrics.running, metrics.waiting, metrics.cache_usage) = (0, 0, 0.0);
            }
            // A request cannot name one.
            metrics.ranks.clear();
        }
        self.is_described &=
            std::mem::replace(&mut self.started, metrics.started) == metrics.started;
        self.ranks = Some(metrics.ranks.keys().copied().collect());
        metrics
    }

    /// The profile, if it differs from the last.
    async fn describe(&mut self, client: &Client) -> Option<Profile> {
        if !self.is_described && (self.polls < SLOW_POLLS || self.asks_all()) {
            let (profile, is_whole) = self.read_profile(client).await;
            self.is_described = is_whole;
            // What SGLang leaves unsaid may be that it only prefills.
            if is_whole || (self.advertised.is_none() && self.engine != Engine::Sglang) {
                self.advertised = Some(profile);
            }
        }
        let mut profile = self.advertised.clone().unwrap_or_default();
        if profile.is_sglang && self.is_described {
            self.engine = Engine::Sglang;
        }
        if profile.ranks.is_empty() {
            profile.ranks = self.ranks.clone().unwrap_or_default();
        }
        // An empty profile is a fact only if every read has said so.
        let is_sure = self.is_described && (self.ranks.is_some() || self.lacks_metrics);
        if (profile == Profile::default() && !is_sure) || self.reported.as_ref() == Some(&profile) {
            return None;
        }
        self.reported = Some(profile.clone());
        Some(profile)
    }

    /// With whether no read has failed.
    async fn read_profile(&self, client: &Client) -> (Profile, bool) {
        if !matches!(self.engine, Engine::Vllm | Engine::Sglang | Engine::Unknown) {
            return (Profile::default(), true);
        }
        let host = client.address.ip();
        let sources = read_json(client, "/kv_event_sources").await;
        let vllm = sources
            .as_ref()
            .and_then(|it| super::profile::of_vllm(it, host));
        if let Some(profile) = vllm.filter(|profile| !profile.events.is_empty()) {
            return (profile, true);
        }
        let info = read_json(client, "/server_info").await;
        match info
            .as_ref()
            .and_then(|it| super::profile::of_sglang(it, host))
        {
            Some(profile) => (profile, true),
            None => (Profile::default(), sources.is_some() && info.is_some()),
        }
    }

    async fn read_ready(&mut self, client: &Client) -> Option<bool> {
        if self.lacks_ready && !self.asks_all() {
            return Some(true);
        }
        let reply = client.get("/ready").await;
        self.lacks_ready = matches!(reply, Reply::Status(_)) && reply.is_lasting();
        match reply {
            Reply::Status(StatusCode::SERVICE_UNAVAILABLE) => Some(false),
            reply => reply.is_lasting().then_some(true),
        }
    }

    async fn read_loads(&mut self, client: &Client) -> Vec<loads::RankLoad> {
        if self.lacks_loads && !self.asks_all() {
            return Vec::new();
        }
        let reply = client.get("/v1/loads").await;
        self.lacks_loads = matches!(reply, Reply::Status(_)) && reply.is_lasting();
        let loads = reply.into_body().and_then(|text| loads::parse(&text));
        loads.unwrap_or_default()
    }
}

/// `Null` if the engine has no such page, and `None` if it may give one when asked again.
async fn read_json(client: &Client, path: &str) -> Option<Value> {
    match client.get(path).await {
        Reply::Body(text) => serde_json::from_str(&text).ok(),
        reply => (reply.is_lasting() && !reply.is_denied()).then_some(Value::Null),
    }
}
