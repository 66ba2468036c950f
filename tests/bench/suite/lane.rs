//! One router, its fleet and its clients, in a process of their own: together, a heat's connections
//! would pass the limit on one process's descriptors.
//!
//! A lane says when it is ready, starts on a line of input, and prints its figures. It gives up
//! when its input ends.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::{ReplayOptions, replay_each};

use super::figures::Figures;
use super::scenarios::{Scenario, read_trace, warm_at};
use crate::routers::{MODEL, Options, Router};

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub scenario: String,
    pub trace: Option<PathBuf>,
    pub load: Option<f64>,
    pub rate: f64,
    pub time_scale: f64,
    pub router: Router,
    pub flags: String,
}

/// The suite's end of a lane.
pub struct Lane {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Lane {
    pub async fn prepare(orders: &Orders) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["lane", &serde_json::to_string(orders)?])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let mut output = BufReader::new(child.stdout.take().context("it is piped")?).lines();
        output
            .next_line()
            .await?
            .with_context(|| format!("{} did not start", orders.router.name()))?;
        Ok(Self { child, output })
    }

    pub async fn race(&mut self) -> Result<Figures> {
        self.child
            .stdin
            .as_mut()
            .context("it is piped")?
            .write_all(b"\n")
            .await?;
        Ok(serde_json::from_str(
            &self.output.next_line().await?.context("a lane failed")?,
        )?)
    }

    pub async fn close(mut self) -> Result<()> {
        Ok(self.child.wait().await.map(drop)?)
    }
}

pub async fn run(orders: &str) -> Result<()> {
    let Orders {
        scenario,
        trace,
        load,
        rate,
        time_scale,
        router,
        flags,
    } = serde_json::from_str(orders)?;
    let scenario = Scenario::named(&scenario)?;
    let workload = scenario.workload(rate, load, read_trace(trace.as_deref())?.as_ref())?;
    let replica = |engine| ReplicaConfig {
        engine,
        time_scale,
        ..ReplicaConfig::default()
    };
    let fleet = Fleet::start_each(scenario.engines().into_iter().map(replica)).await?;
    let running = router
        .start_with(
            Options {
                flags: &flags,
                ..Options::default()
            },
            &fleet.urls(),
            time_scale,
        )
        .await?;
    let mut options = ReplayOptions::new(&running.url);
    (options.model, options.stream, options.time_scale) =
        (Some(MODEL.into()), scenario.stream, time_scale);

    println!("ready");
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    input.next_line().await?;
    let race = async {
        let samples = replay_each(&workload, &options).await?;
        println!(
            "{}",
            serde_json::to_string(&Figures::of(&samples, warm_at(&workload)))?
        );
        std::future::pending().await
    };
    tokio::select! {
        failure = race => failure,
        _ = input.next_line() => Ok(()),
    }
}
