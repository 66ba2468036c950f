//! One workload at one rate. The routers run side by side, each before a fleet of its own, so that
//! they meet the same noise and the fleets' clocks can stay close to real time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::{ReplayOptions, Workload, replay_each};
use warmpath_sim::Simulation;

use super::figures::Figures;
use super::scenarios::{Scenario, TRIALS, warm_at};
use crate::routers::{MODEL, Options, Router};

const CACHE_AWARE: [Router; 3] = [Router::Sglang, Router::Vllm, Router::Smg];
/// Keeps the routers' bursts apart.
const STAGGER: Duration = Duration::from_millis(137);
/// A prompt of this many tokens costs the machine as much again as an empty one.
const TOKENS_PER_WORK: f64 = 8000.0;

pub struct Contestant {
    name: String,
    router: Router,
    flags: &'static str,
}

#[derive(Serialize, Deserialize)]
pub struct Heat {
    /// The share of the best peer's sustained throughput. `None` is overload.
    pub load: Option<f64>,
    pub rate: f64,
    pub warmpath: Figures,
    pub peers: BTreeMap<String, Figures>,
    /// These three ran on virtual time.
    pub simulated: Figures,
    pub llm_d: Figures,
    pub pooled: Figures,
}

impl Contestant {
    fn plain(router: Router) -> Self {
        Self {
            name: router.name().into(),
            router,
            flags: "",
        }
    }

    pub fn all(scenario: &Scenario) -> Vec<Self> {
        let others = [
            Router::Warmpath,
            Router::EnvoyRoundRobin,
            Router::EnvoyLeastRequest,
        ];
        let tuned = CACHE_AWARE
            .into_iter()
            .zip(scenario.tuned)
            .map(|(router, flags)| Self {
                name: format!("{}, tuned", router.name()),
                router,
                flags,
            });
        others
            .into_iter()
            .chain(CACHE_AWARE)
            .map(Self::plain)
            .chain(tuned)
            .collect()
    }

    pub fn trials() -> Vec<Self> {
        let trials = CACHE_AWARE.into_iter().flat_map(|router| {
            TRIALS.map(|flags| Self {
                name: format!("{} {flags}", router.name()),
                router,
                flags,
            })
        });
        [Router::Warmpath]
            .into_iter()
            .chain(CACHE_AWARE)
            .map(Self::plain)
            .chain(trials)
            .collect()
    }
}

impl Heat {
    /// Warmpath must be among the contestants.
    pub async fn run(
        scenario: &Scenario,
        contestants: &[Contestant],
        workload: &Workload,
        rate: f64,
        pace: f64,
    ) -> Result<Self> {
        let started = Instant::now();
        let requests = workload.requests();
        let tokens = requests
            .iter()
            .map(|request| f64::from(request.prompt_tokens()))
            .sum::<f64>()
            / requests.len() as f64;
        let work = contestants.len() as f64 * rate * (1.0 + tokens / TOKENS_PER_WORK);
        let time_scale = (pace / work).min(scenario.max_time_scale);
        eprintln!(
            "{} at {rate:.2} requests a second, time scale {time_scale:.2}",
            scenario.key
        );

        let lanes = try_join_all(contestants.iter().map(async |contestant| {
            let replica = |engine| ReplicaConfig {
                engine,
                time_scale,
                ..ReplicaConfig::default()
            };
            let fleet = Fleet::start_each(scenario.engines().into_iter().map(replica)).await?;
            let options = Options {
                flags: contestant.flags,
                ..Options::default()
            };
            anyhow::Ok((
                contestant
                    .router
                    .start_with(options, &fleet.urls(), time_scale)
                    .await?,
                fleet,
            ))
        }))
        .await?;
        let replays = lanes.iter().zip(0..).map(|((router, _), lane)| {
            let mut options = ReplayOptions::new(&router.url);
            (options.model, options.stream, options.time_scale) =
                (Some(MODEL.into()), scenario.stream, time_scale);
            let workload = workload.clone();
            tokio::spawn(async move {
                tokio::time::sleep(STAGGER * lane).await;
                replay_each(&workload, &options).await
            })
        });
        let mut peers = BTreeMap::new();
        for (contestant, samples) in contestants.iter().zip(try_join_all(replays).await?) {
            let samples = samples?;
            let figures = Figures::of(&samples, warm_at(workload));
            let late =
                samples.iter().map(|sample| sample.lateness).sum::<f64>() / samples.len() as f64;
            eprintln!(
                "  {figures}  {:4.1} ms late  {}",
                late * 1e3,
                contestant.name
            );
            if let Some(failure) = samples
                .iter()
                .find_map(|sample| sample.result.as_ref().err())
            {
                eprintln!("    {}, for example: {}", failure.cause, failure.detail);
            }
            peers.insert(contestant.name.clone(), figures);
        }
        drop(lanes);

        let simulate = |name: &str, router| {
            let mut simulation = Simulation::new(scenario.engines());
            simulation.stream = scenario.stream;
            let figures = Figures::of(
                &simulation.run(&router, workload)?.samples,
                warm_at(workload),
            );
            eprintln!("  {figures}  virtual time  {name}");
            anyhow::Ok(figures)
        };
        let heat = Self {
            load: None,
            rate,
            warmpath: peers.remove(Router::Warmpath.name()).expect("Warmpath ran"),
            peers,
            simulated: simulate("Warmpath", warmpath_sim::Router::warmpath("")?)?,
            llm_d: simulate("llm-d", warmpath_sim::Router::LlmD)?,
            pooled: simulate("pooled cache", warmpath_sim::Router::Pooled)?,
        };
        eprintln!("  in {:.0?}", started.elapsed());
        Ok(heat)
    }

    /// The real peer with the least of `figure`.
    pub fn best(&self, figure: impl Fn(&Figures) -> f64) -> (&str, &Figures) {
        let best = self
            .peers
            .iter()
            .min_by(|a, b| figure(a.1).total_cmp(&figure(b.1)));
        best.map(|(name, figures)| (&**name, figures))
            .expect("a heat has peers")
    }

    /// Warmpath's `figure` over the least that any real peer has.
    pub fn ratio(&self, figure: impl Fn(&Figures) -> f64) -> f64 {
        figure(&self.warmpath) / figure(self.best(&figure).1)
    }
}
