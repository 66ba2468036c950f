//! The real engine: what it says of itself, and whether anyone else is using it.

use std::error::Error;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};
use warmpath_control::engine::{Answer, Listing, Metrics, Model, Observation};
use warmpath_core::config::{ReplicaConfig, ReplicaUrl, Secret};
use warmpath_core::model::messages::Engine;
use warmpath_loadgen::{ReplayOptions, Sample, Workload, replay_each};
use warmpath_sim::Server;

use crate::engine::{Access, Client, Polling, exposition, watch};
use crate::system::secret;

const KEY_VARIABLE: &str = "WARMPATH_API_KEY";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);
/// SGLang's health checks count as requests, so a few of others' are allowed in each minute.
const OTHERS_A_MINUTE: u64 = 6;
const BUSY: &str = "calibration needs the engine to itself, so drain it first";

pub struct Remote {
    pub model: String,
    pub max_model_len: Option<u32>,
    pub cache_tokens: Option<u32>,
    pub block_size: Option<NonZeroU32>,
    access: Access,
    options: ReplayOptions,
    /// The engine's count of prompts at the start, if it has metrics.
    prompts_before: Option<u64>,
    sent: u64,
    started: Instant,
    shown: Instant,
}

impl Remote {
    pub async fn connect(
        url: &ReplicaUrl,
        model: Option<String>,
        timeout: Duration,
    ) -> Result<Self> {
        let options = ReplayOptions {
            api_key: secret::optional(KEY_VARIABLE),
            timeout,
            ..ReplayOptions::new(url.to_string())
        };
        // An empty workload shows whether the engine can be reached, takes the key and has a model.
        (replay_each(&Workload::default(), &options).await).map_err(explain)?;
        let mut replica = ReplicaConfig::new(url.clone());
        replica.api_key = (options.api_key.as_ref()).map(|_| Secret::Env(KEY_VARIABLE.into()));
        let access = Access::new(&replica, None);
        let (address, answer) = poll(&access).await?;
        let model = choose(answer.listing.as_ref(), model)?;
        let card = serde_json::from_str::<Value>(&model.card.unwrap_or_default());
        let context = card.ok().and_then(|card| card["max_model_len"].as_u64());

        let metrics = answer.metrics.as_ref();
        metrics.map(check_idle).transpose()?;
        let block_size = match answer.engine {
            Engine::Vllm => vllm_block_size(&Client::new(&access, address)?).await,
            _ => (answer.profile).and_then(|it| NonZeroU32::new(it.page_size?.try_into().ok()?)),
        };
        let saturated = |tokens: u64| tokens.try_into().unwrap_or(u32::MAX);
        Ok(Self {
            max_model_len: context.map(saturated),
            cache_tokens: metrics.and_then(|it| it.cache_tokens).map(saturated),
            block_size,
            access,
            options: ReplayOptions {
                model: Some(model.id.clone()),
                ..options
            },
            model: model.id,
            prompts_before: metrics.map(|it| it.prompts),
            sent: 0,
            started: Instant::now(),
            shown: Instant::now(),
        })
    }

    async fn send(&mut self, workload: &Workload) -> Result<Vec<Sample>> {
        if self.shown.elapsed() >= PROGRESS_INTERVAL {
            let seconds = self.started.elapsed().as_secs();
            eprintln!("{seconds:>4}s {} requests", self.sent);
            self.shown = Instant::now();
        }
        let samples = replay_each(workload, &self.options)
            .await
            .map_err(explain)?;
        self.sent += samples.len() as u64;
        // A failure is the better explanation, and the caller reports it.
        if samples.iter().all(|sample| sample.result.is_ok()) {
            self.check_alone().await?;
        }
        Ok(samples)
    }

    async fn check_alone(&self) -> Result<()> {
        if let Some(before) = self.prompts_before
            && let Some(metrics) = poll(&self.access).await?.1.metrics
        {
            let others = metrics.prompts.saturating_sub(before + self.sent);
            let minutes = self.started.elapsed().as_secs() / 60 + 1;
            ensure!(
                others <= OTHERS_A_MINUTE * minutes,
                "the engine has served {others} requests of other clients meanwhile; {BUSY}"
            );
        }
        Ok(())
    }
}

impl Server for Remote {
    fn replay(&mut self, workload: &Workload) -> Result<Vec<Sample>, Box<dyn Error + Send + Sync>> {
        Ok(Handle::current().block_on(self.send(workload))?)
    }
}

/// Replaces the advice that fits only `warmpath bench`.
fn explain(error: warmpath_loadgen::Error) -> anyhow::Error {
    match error {
        warmpath_loadgen::Error::Unauthorized { url, status } => {
            anyhow!("{url} answered {status}; put a valid key in {KEY_VARIABLE}")
        }
        warmpath_loadgen::Error::NoModel { url, cause } => {
            anyhow!("{url} {cause}; check the URL, and that the engine has loaded its model")
        }
        error => error.into(),
    }
}

/// Polls the engine once, as the shim would.
async fn poll(access: &Access) -> Result<(SocketAddr, Box<Answer>)> {
    let polling = Polling {
        access: access.clone(),
        interval: Duration::from_secs(1),
        wants_loads: false,
        silence_limit: Duration::MAX,
    };
    let (sender, mut observations) = mpsc::unbounded_channel();
    let (alarm, report) = (Notify::new(), |observation| drop(sender.send(observation)));
    let observation = tokio::select! {
        observation = observations.recv() => observation,
        () = watch(polling, &alarm, || false, report) => None,
    };
    let cause = match observation {
        Some(Observation::Answered { address, answer }) => return Ok((address, answer)),
        Some(
            Observation::Unresolved { cause }
            | Observation::Absent { cause, .. }
            | Observation::Unreachable { cause, .. },
        ) => cause,
        Some(Observation::Loading { .. }) => "it answers 503".into(),
        Some(Observation::Silent { .. }) | None => "it does not answer in time".into(),
    };
    bail!("cannot reach {}: {cause}", access.url)
}

fn choose(listing: Option<&Listing>, wanted: Option<String>) -> Result<Model> {
    let Some(Listing::Models(models)) = listing else {
        bail!("the engine's /v1/models is not a list of models");
    };
    let Some(wanted) = wanted else {
        return models.first().cloned().context("the engine lists no model");
    };
    let found = models.iter().find(|model| model.id == wanted);
    found.cloned().with_context(|| {
        let ids = Vec::from_iter(models.iter().take(10).map(|model| &model.id));
        format!("the engine has no model {wanted:?}; it lists {ids:?}")
    })
}

fn check_idle(metrics: &Metrics) -> Result<()> {
    let (ranks, open) = (metrics.ranks.len(), metrics.running + metrics.waiting);
    ensure!(
        ranks <= 1,
        "the engine has {ranks} data-parallel ranks, and a profile describes one; start it with one rank"
    );
    ensure!(
        open == 0,
        "the engine is busy with other clients' requests ({open} open); {BUSY}"
    );
    Ok(())
}

/// Routing does not need this figure, so a poll does not read it.
async fn vllm_block_size(client: &Client) -> Option<NonZeroU32> {
    let page = client.get("/metrics").await;
    let mut samples = exposition::samples(page.body()?, |name| name == "vllm:cache_config_info");
    samples.next()?.ok()?.label("block_size")?.parse().ok()
}
