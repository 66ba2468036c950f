//! One workload at one rate. The routers run side by side, each before a fleet of its own, so that
//! they meet the same noise and the fleets' clocks can stay close to real time.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use warmpath_loadgen::Workload;
use warmpath_sim::Simulation;

use super::field::Peer;
use super::figures::Figures;
use super::lane::{Lane, Orders};
use super::scenarios::{Scenario, read_trace, warm_at};
use crate::routers::Router;

const WARMPATH: Peer = Peer {
    router: Router::Warmpath,
    flags: "",
};
/// The part of the machine that is kept busy. The rest absorbs bursts.
const CORE_SHARE: f64 = 0.35;
/// Keeps the routers' bursts apart.
const STAGGER: Duration = Duration::from_millis(137);
/// Once Warmpath and this many peers are done, the rest get a part of that time more.
const PACESETTERS: usize = 2;
const GRACE: f64 = 0.15;

pub struct Plan {
    /// The share of the best peer's sustained throughput. `None` is overload.
    pub load: Option<f64>,
    pub rate: f64,
    pub peers: Vec<Peer>,
}

#[derive(Serialize, Deserialize)]
pub struct Heat {
    pub load: Option<f64>,
    pub rate: f64,
    pub warmpath: Figures,
    /// Without those that fell behind.
    pub peers: BTreeMap<String, Figures>,
    /// These three ran on virtual time.
    pub simulated: Figures,
    pub llm_d: Figures,
    pub pooled: Figures,
}

/// Runs heats at the same time, with the fleets' clocks as fast as the cores allow.
pub async fn run(scenario: &Scenario, plans: &[Plan], trace: Option<&Path>) -> Result<Vec<Heat>> {
    let (started, requests) = (Instant::now(), read_trace(trace)?);
    let workloads = plans
        .iter()
        .map(|plan| scenario.workload(plan.rate, plan.load, requests.as_ref()));
    let workloads = workloads.collect::<Result<Vec<_>>>()?;
    let demand: f64 = plans
        .iter()
        .zip(&workloads)
        .map(|(plan, workload)| plan.cores(workload))
        .sum();
    let cores = CORE_SHARE * std::thread::available_parallelism()?.get() as f64;
    let time_scale = (cores / demand).min(scenario.max_time_scale);

    let orders = |plan: &Plan, Peer { router, flags }| Orders {
        scenario: scenario.key.into(),
        trace: trace.filter(|_| scenario.shape.is_none()).map(Into::into),
        load: plan.load,
        rate: plan.rate,
        time_scale,
        router,
        flags: flags.into(),
    };
    let prepare = async |plan: &Plan| {
        try_join_all(
            plan.field()
                .map(async |peer| Lane::prepare(&orders(plan, peer)).await),
        )
        .await
    };
    let mut lanes = try_join_all(plans.iter().map(prepare)).await?;
    let races = plans
        .iter()
        .zip(&mut lanes)
        .zip(0..)
        .map(|((plan, lanes), nth)| plan.race(lanes, STAGGER * nth * 5));
    let results = try_join_all(races).await?;
    try_join_all(lanes.into_iter().flatten().map(Lane::close)).await?;

    let mut heats = Vec::new();
    for ((plan, workload), mut peers) in plans.iter().zip(&workloads).zip(results) {
        eprintln!(
            "{} at {:.2} requests a second, time scale {time_scale:.2}",
            scenario.key, plan.rate
        );
        peers
            .iter()
            .for_each(|(name, figures)| eprintln!("  {figures}  {name}"));
        let simulate = |name: &str, router| {
            let mut simulation = Simulation::new(scenario.engines());
            simulation.stream = scenario.stream;
            let figures = Figures::of(
                &simulation.run(&router, workload)?.samples,
                warm_at(workload),
            );
            eprintln!("  {figures}  {name}, on virtual time");
            anyhow::Ok(figures)
        };
        heats.push(Heat {
            load: plan.load,
            rate: plan.rate,
            warmpath: peers
                .remove(&WARMPATH.name())
                .context("Warmpath has no figures")?,
            peers,
            simulated: simulate("Warmpath", warmpath_sim::Router::warmpath("")?)?,
            llm_d: simulate("llm-d", warmpath_sim::Router::LlmD)?,
            pooled: simulate("Pooled cache", warmpath_sim::Router::Pooled)?,
        });
    }
    eprintln!("That took {:.0?}", started.elapsed());
    Ok(heats)
}

impl Plan {
    fn field(&self) -> impl Iterator<Item = Peer> {
        [WARMPATH].into_iter().chain(self.peers.iter().copied())
    }

    /// About what its routers, fleets and clients take in real time.
    fn cores(&self, workload: &Workload) -> f64 {
        let requests = workload.requests();
        let tokens = requests
            .iter()
            .map(|request| f64::from(request.prompt_tokens()))
            .sum::<f64>()
            / requests.len() as f64;
        // `vllm-router` has every prompt tokenised twice, and parses the ids.
        let seconds = |peer: Peer| {
            // Warmpath relays streams.
            let relay = if peer.router == Router::Warmpath {
                1.5e-3
            } else {
                0.0
            };
            0.7e-3
                + relay
                + tokens
                    * if peer.router == Router::Vllm {
                        400e-9
                    } else {
                        65e-9
                    }
        };
        self.rate * self.field().map(seconds).sum::<f64>()
    }

    async fn race(&self, lanes: &mut [Lane], delay: Duration) -> Result<BTreeMap<String, Figures>> {
        let started = Instant::now();
        let races = self
            .field()
            .zip(lanes)
            .zip(0..)
            .map(async |((peer, lane), nth)| {
                tokio::time::sleep(delay + STAGGER * nth).await;
                anyhow::Ok((peer.name(), lane.race().await?))
            });
        let mut races = FuturesUnordered::from_iter(races);
        let mut done = BTreeMap::new();
        while (done.len() <= PACESETTERS || !done.contains_key(&WARMPATH.name()))
            && let Some(result) = races.next().await
        {
            done.extend([result?]);
        }
        let deadline =
            started + started.elapsed().mul_f64(1.0 + GRACE) + STAGGER * self.peers.len() as u32;
        while let Ok(Some(result)) = tokio::time::timeout_at(deadline.into(), races.next()).await {
            done.extend([result?]);
        }
        Ok(done)
    }
}

impl Heat {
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
