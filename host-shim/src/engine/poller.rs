//! One poll of an engine: which routes each kind of engine is asked for, and how often.
//!
//! A route that an engine lacks is asked for only now and then. A read that fails changes nothing:
//! what was known stays, and the read is tried again.

use std::time::Duration;

use http::header::SERVER;
use http::{Method, StatusCode};
use serde_json::Value;
use tokio::time::Instant;
use warmpath_control::engine::{Answer, Listing, Metrics, Observation, Profile, loads};
use warmpath_core::model::messages::Engine;

use super::client::{Client, Reply};
use super::{metrics, models, profile};

/// One poll in this many is a full poll, which also asks for the routes that the engine lacked.
const FULL_POLL_EVERY: u32 = 5;
/// TensorRT-LLM's gauges change only when a request ends, so they are trusted only for this long.
const GAUGE_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Poller {
    /// Polls since the last failure. The first one is a full poll.
    pub polls: u32,
    engine: Engine,
    /// Whether the engine has answered since it last refused a connection or was loading.
    is_up: bool,
    lacks_metrics: bool,
    /// The optional routes that the engine has rejected.
    missing_routes: Vec<&'static str>,
    /// Whether llama.cpp had a request when its slots were last read.
    had_busy_slot: bool,
    /// TensorRT-LLM's count of finished requests, and when it last changed.
    finished: Option<(u64, Instant)>,
    /// The start time of the engine's process and its ranks, from the last metrics.
    started: Option<f64>,
    ranks: Option<Vec<u32>>,
    /// Whether the last metrics had those of NIXL's connector.
    has_nixl: bool,
    /// Whether llm-d's sidecar is in front of the engine. Only asked of an engine that has NIXL.
    has_sidecar: Option<bool>,
    /// The profile that the engine advertises.
    advertised: Option<Profile>,
    /// Whether `advertised` was read without a failure since the engine started.
    is_profile_current: bool,
    /// The profile as last reported.
    reported: Option<Profile>,
    /// Why the models could not be read, to log each cause only once.
    models_error: Option<String>,
    /// Why the metrics could not be read, as a line for the operator.
    metrics_error: Option<String>,
    /// Whether the reason is the API key.
    is_denied: bool,
}

impl Poller {
    /// `wants_loads` asks SGLang for its loads too. `is_busy` says whether the replica has
    /// requests from this proxy.
    pub async fn poll(&mut self, client: &Client, wants_loads: bool, is_busy: bool) -> Observation {
        let observation = self.observe(client, wants_loads, is_busy).await;
        match observation {
            Observation::Answered { .. } => {
                (self.polls, self.is_up) = (self.polls.wrapping_add(1), true);
                return observation;
            }
            Observation::Absent { .. } | Observation::Loading { .. } => self.is_up = false,
            _ => {}
        }
        self.fail();
        observation
    }

    /// The last poll does not count, so the next one reads and reports everything.
    pub fn fail(&mut self) {
        (self.polls, self.is_profile_current, self.reported) = (0, false, None);
    }

    async fn observe(&mut self, client: &Client, wants_loads: bool, is_busy: bool) -> Observation {
        let address = client.address;
        // This comes first because it identifies TensorRT-LLM, whose `/metrics` must not be read.
        let list = match client.get("/v1/models").await {
            Reply::Refused(cause) => return Observation::Absent { address, cause },
            // From an engine that was already up, a 503 may only mean overload.
            Reply::Status(StatusCode::SERVICE_UNAVAILABLE)
                if !self.is_up || self.engine == Engine::LlamaCpp =>
            {
                return Observation::Loading { address };
            }
            list => list,
        };
        let listing = self.read_models(client, &list).await;
        let metrics = self.read_metrics(client, is_busy).await;
        // The watcher measures the silence, across polls.
        let waited = Duration::ZERO;
        match list {
            _ if metrics.is_some() => {}
            Reply::TimedOut => return Observation::Silent { address, waited },
            Reply::Failed(cause) => return Observation::Unreachable { address, cause },
            _ => {}
        }
        let mut answer = Box::new(Answer {
            profile: self.changed_profile(client).await,
            engine: self.engine,
            listing,
            metrics,
            is_ready: Some(true),
            authorization: client.authorization(),
            ..Answer::default()
        });
        let is_sglang = self.engine == Engine::Sglang;
        // An engine that rejects the shim's key may be SGLang too.
        if (is_sglang || (self.engine == Engine::Unknown && list.is_denied()))
            && let Some(reply) = self.get_optional(client, "/ready").await
        {
            answer.is_ready = match reply {
                Reply::Status(StatusCode::SERVICE_UNAVAILABLE) => Some(false),
                reply => reply.is_permanent().then_some(true),
            };
        }
        if is_sglang
            && (wants_loads || self.lacks_metrics)
            && let Some(Reply::Body(text)) = self.get_optional(client, "/v1/loads").await
        {
            answer.loads = loads::parse(&text).unwrap_or_default();
        }
        // llama.cpp's slots and SGLang's loads stand in for their metrics.
        let has_load = self.engine == Engine::LlamaCpp || !answer.loads.is_empty();
        let of_metrics = self
            .metrics_error
            .clone()
            .filter(|_| !has_load || self.is_denied);
        let of_models = list
            .is_denied()
            .then(|| unread("/v1/models", "models", &list));
        answer.unread = of_models.into_iter().chain(of_metrics).collect();
        Observation::Answered { address, answer }
    }

    fn is_full_poll(&self) -> bool {
        self.polls.is_multiple_of(FULL_POLL_EVERY)
    }

    /// `None` if the engine rejected `path` last time, and this is not a full poll.
    async fn get_optional(&mut self, client: &Client, path: &'static str) -> Option<Reply> {
        if self.missing_routes.contains(&path) && !self.is_full_poll() {
            return None;
        }
        let reply = client.get(path).await;
        self.missing_routes.retain(|missing| *missing != path);
        if matches!(reply, Reply::Status(_)) && reply.is_permanent() {
            self.missing_routes.push(path);
        }
        Some(reply)
    }

    async fn read_models(&mut self, client: &Client, reply: &Reply) -> Option<Listing> {
        let Some((models, engine)) = reply.body().and_then(models::parse) else {
            let cause = reply.cause();
            if reply.is_answer() && self.models_error.as_ref() != Some(&cause) {
                tracing::warn!("cannot read {}/v1/models: {cause}", client.url());
            }
            self.models_error = Some(cause);
            return reply.is_permanent().then_some(Listing::Unlisted);
        };
        self.models_error = None;
        if engine != Engine::Unknown && !self.advertises_sglang() {
            self.engine = engine;
        } else if self.engine == Engine::Unknown
            && self.is_full_poll()
            && models.iter().all(|model| model.id.contains(':'))
            && let Some(answer) = read_json(client, "/api/version").await
            && answer["version"].is_string()
        {
            self.engine = Engine::Ollama;
        }
        Some(Listing::Models(models))
    }

    /// SGLang's `/server_info` identifies it more reliably than its models do.
    fn advertises_sglang(&self) -> bool {
        self.is_profile_current && self.advertised.as_ref().is_some_and(|it| it.is_sglang)
    }

    async fn read_metrics(&mut self, client: &Client, is_busy: bool) -> Option<Metrics> {
        let path = match self.engine {
            Engine::Ollama => return None,
            // Reading its `/metrics` would take those figures away from other readers.
            Engine::TensorRtLlm => "/prometheus/metrics",
            _ => "/metrics",
        };
        if self.is_full_poll() || !self.lacks_metrics {
            let reply = client.get(path).await;
            let page = reply.body().unwrap_or_default();
            if let Some(metrics) = metrics::parse(page) {
                (self.lacks_metrics, self.metrics_error) = (false, None);
                self.has_nixl = page.contains("vllm:nixl_");
                return Some(self.take_metrics(metrics));
            } else if self.engine == Engine::Unknown && page.trim_start().starts_with('[') {
                self.engine = Engine::TensorRtLlm;
                return None;
            }
            (self.lacks_metrics, self.is_denied) = (reply.is_permanent(), reply.is_denied());
            self.metrics_error = self
                .lacks_metrics
                .then(|| unread(path, "load from other clients", &reply));
        }
        // Reading its slots keeps llama.cpp from sleeping, so an idle one is left alone.
        let wants_slots = self.polls == 0 || is_busy || self.had_busy_slot;
        if self.engine != Engine::LlamaCpp || !self.lacks_metrics || !wants_slots {
            return None;
        }
        let metrics = metrics::parse_slots(client.get("/slots").await.body()?)?;
        self.had_busy_slot = metrics.running > 0;
        Some(metrics)
    }

    fn take_metrics(&mut self, mut metrics: Metrics) -> Metrics {
        if self.engine == Engine::Unknown {
            self.engine = metrics.engine;
        }
        if self.engine == Engine::TensorRtLlm {
            match self.finished {
                Some((count, since)) if count == metrics.finished => {
                    if since.elapsed() > GAUGE_LIFETIME {
                        (metrics.running, metrics.waiting, metrics.cache_usage) = (0, 0, 0.0);
                    }
                }
                _ => self.finished = Some((metrics.finished, Instant::now())),
            }
            // A request to TensorRT-LLM cannot name a rank.
            metrics.ranks.clear();
        }
        // A restarted engine may have another profile.
        self.is_profile_current &= self.started == metrics.started;
        self.started = metrics.started;
        self.ranks = Some(metrics.ranks.keys().copied().collect());
        metrics
    }

    /// The profile, if it differs from the one that was last reported.
    async fn changed_profile(&mut self, client: &Client) -> Option<Profile> {
        let is_due = self.has_sidecar.is_none() || !self.is_profile_current;
        if self.has_nixl && is_due {
            self.has_sidecar = has_sidecar(client).await.or(self.has_sidecar);
        }
        if !self.is_profile_current && (self.polls < FULL_POLL_EVERY || self.is_full_poll()) {
            let profile = self.read_profile(client).await;
            self.is_profile_current = profile.is_some();
            self.advertised = profile.or(self.advertised.take());
        }
        if self.advertises_sglang() {
            self.engine = Engine::Sglang;
        }
        let mut profile = self.advertised.clone().unwrap_or_default();
        profile.speaks_nixl = self.has_nixl && self.has_sidecar == Some(false);
        if profile.ranks.is_empty() {
            profile.ranks = self.ranks.clone().unwrap_or_default();
        }
        // An empty profile is reported only if no read that could have filled it has failed.
        let is_sure = self.is_profile_current && (self.ranks.is_some() || self.lacks_metrics);
        if (profile == Profile::default() && !is_sure) || self.reported.as_ref() == Some(&profile) {
            return None;
        }
        self.reported = Some(profile.clone());
        Some(profile)
    }

    /// `None` if a read failed.
    async fn read_profile(&self, client: &Client) -> Option<Profile> {
        if self.engine == Engine::LlamaCpp {
            return Some(profile::of_llama_cpp(&read_json(client, "/props").await?));
        } else if !matches!(self.engine, Engine::Vllm | Engine::Sglang | Engine::Unknown) {
            return Some(Profile::default());
        }
        let host = client.address.ip();
        let sources = read_json(client, "/kv_event_sources").await;
        let vllm = sources.as_ref().and_then(|it| profile::of_vllm(it, host));
        if vllm.as_ref().is_some_and(|vllm| !vllm.events.is_empty()) {
            return vllm;
        }
        let info = read_json(client, "/server_info").await?;
        profile::of_sglang(&info, host).or(sources.map(|_| Profile::default()))
    }
}

/// Says that `what` is unknown, because of the `reply` at `path`.
fn unread(path: &str, what: &str, reply: &Reply) -> String {
    let advice = if reply.is_denied() {
        "; set api_key"
    } else {
        ""
    };
    format!(
        "cannot learn its {what} from {path}: {}{advice}",
        reply.cause()
    )
}

/// llm-d's sidecar passes on every poll, with the engine's `Server` header. Only `/health` does it
/// answer itself, without one. `None` if a read failed.
async fn has_sidecar(client: &Client) -> Option<bool> {
    let names_server = async |path| {
        let reply = client.request(Method::GET, path).send().await.ok()?;
        Some(reply.headers().contains_key(SERVER))
    };
    Some(names_server("/v1/models").await? && !names_server("/health").await?)
}

/// `Null` if the engine has no such route, and `None` if a later read may succeed.
async fn read_json(client: &Client, path: &str) -> Option<Value> {
    match client.get(path).await {
        Reply::Body(text) => serde_json::from_str(&text).ok(),
        reply => (reply.is_permanent() && !reply.is_denied()).then_some(Value::Null),
    }
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::routing::get;
    use tokio::net::TcpListener;
    use warmpath_core::config::ReplicaConfig;

    use super::*;
    use crate::engine::Access;

    #[tokio::test]
    async fn an_engine_speaks_nixl_if_it_has_the_connector_and_no_sidecar() {
        const NIXL: &str = "vllm:nixl_num_failed_transfers_total 0\n";
        for (connector, health_header, speaks_nixl) in [
            (NIXL, "server", true),
            (NIXL, "x-other", false),
            ("", "server", false),
        ] {
            let metrics = format!("vllm:num_requests_running 0\n{connector}");
            let models = ([("server", "uvicorn")], r#"{"data": [{"id": "m"}]}"#);
            let routes = Router::new()
                .route("/v1/models", get(models))
                .route("/metrics", get(metrics))
                .route("/health", get(([(health_header, "uvicorn")], "")));
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(axum::serve(listener, routes).into_future());
            let replica = ReplicaConfig::new(format!("http://{address}").parse().unwrap());
            let client = Client::new(&Access::new(&replica, None), address).unwrap();
            let observation = Poller::default().poll(&client, false, false).await;
            let Observation::Answered { answer, .. } = observation else {
                panic!("{observation:?}");
            };
            assert_eq!(answer.profile.unwrap().speaks_nixl, speaks_nixl);
        }
    }
}
