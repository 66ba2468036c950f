//! Whether the machine had the CPU for a fair run.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use warmpath_fleet::Fleet;
use warmpath_loadgen::Report;

use super::tables::{heading, row};
use crate::routers::{Router, Running};

/// With less of the machine idle, processes often wait for a core.
const MIN_IDLE: f64 = 0.25;
/// A router's own work should stay below this share of its median first token.
const MAX_DELAY_SHARE: f64 = 0.1;

/// The counters at one moment.
pub struct Reading {
    router: Duration,
    turns: u64,
    idle_ticks: u64,
    ticks: u64,
}

impl Reading {
    pub fn take(running: &Running, fleet: &Fleet) -> Result<Self> {
        let stat = fs::read_to_string("/proc/stat")?;
        // User, nice, system, idle, iowait, irq, softirq and steal, over all cores.
        let fields = stat.split_whitespace().skip(1).take(8);
        let ticks = fields.map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        Ok(Self {
            router: running.cpu_time()?,
            turns: fleet.iter().map(|replica| replica.stats().received).sum(),
            idle_ticks: ticks.get(3..5).context("a short /proc/stat")?.iter().sum(),
            ticks: ticks.iter().sum(),
        })
    }
}

/// What one run took.
pub struct Usage {
    users: usize,
    router: Router,
    /// The router's CPU time for each turn, in real seconds.
    per_turn: f64,
    /// The same on the fleet's clock, which is about what it adds to a first token.
    delay: f64,
    idle: f64,
    warnings: Vec<String>,
}

impl Usage {
    pub fn between(
        [start, end]: [Reading; 2],
        router: Router,
        users: usize,
        report: &Report,
    ) -> Self {
        let per_turn = (end.router - start.router).as_secs_f64() / (end.turns - start.turns) as f64;
        let delay = per_turn * report.time_scale;
        let idle = (end.idle_ticks - start.idle_ticks) as f64 / (end.ticks - start.ticks) as f64;
        let mut warnings = Vec::from_iter(report.lateness_warning());
        if idle < MIN_IDLE {
            warnings.push("the machine was busy; lower --time-scale or --jobs".into());
        }
        if (report.first_token).is_some_and(|latency| delay > MAX_DELAY_SHARE * latency.p50) {
            warnings.push("the router's CPU time inflates its median; lower --time-scale".into());
        }
        Self {
            users,
            router,
            per_turn,
            delay,
            idle,
            warnings,
        }
    }
}

pub fn print(usages: &[Usage]) {
    let columns = [
        "Users",
        "Router",
        "Router's CPU a turn, ms",
        "On the fleet's clock, s",
        "Machine idle",
        "Warnings",
    ];
    heading("CPU", &columns);
    for usage in usages {
        row(&[
            usage.users.to_string(),
            usage.router.name().to_owned(),
            format!("{:.1}", 1e3 * usage.per_turn),
            format!("{:.2}", usage.delay),
            format!("{:.0}%", 100.0 * usage.idle),
            usage.warnings.join(". Also, "),
        ]);
    }
}
