//! The scheduler alone: one replica with one slot, and a queue that is kept at a fixed length.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use warmpath_control::scheduler::Scheduler;
use warmpath_core::Time;
use warmpath_core::config::Config;
use warmpath_core::model::messages::{Member, Membership, QueueReport, Ticket};

const GRANTS: u32 = 200_000;
const TENANTS: u32 = 1000;

pub fn run() -> Result<()> {
    let base = cost_of_a_grant(100)?;
    println!("Waiters  ns a grant  ratio");
    for waiters in [100, 1_000, 10_000, 100_000] {
        let cost = cost_of_a_grant(waiters)?;
        println!(
            "{waiters:>7}  {:>10}  {:.2}",
            cost.as_nanos(),
            cost.div_duration_f64(base)
        );
    }
    Ok(())
}

/// Each round confirms the last grant, adds a ticket and gets the next grant.
fn cost_of_a_grant(waiters: u32) -> Result<Duration> {
    let now = Time::default();
    let config = Config::parse(b"{replicas: ['http://unused'], late_binding: false}")?;
    let mut scheduler = Scheduler::new(config.pools[0].clone().into(), now);
    let member = Member {
        generation: 1,
        reachable: true,
        max_ongoing_requests: Some(1),
        ..Member::default()
    };
    let membership = Membership {
        version: 1,
        members: vec![member],
        ..Membership::default()
    };
    scheduler.set_membership(membership, now);
    let mut report = |tickets, ended| {
        let queue = QueueReport {
            tickets,
            ended,
            ..QueueReport::default()
        };
        scheduler.report(0, Vec::new(), queue, now);
        let grant = scheduler
            .poll(now)
            .remove(&0)
            .and_then(|mut all| all.grants.pop());
        grant.context("no grant came")
    };
    let mut grant = report((0..=waiters).map(ticket).collect(), Vec::new())?;

    let started = Instant::now();
    for request in (waiters + 1..).take(GRANTS as usize) {
        grant = report(vec![ticket(request)], vec![grant.request])?;
    }
    Ok(started.elapsed() / GRANTS)
}

fn ticket(request: u32) -> Ticket {
    let tokens = request.wrapping_mul(0x9E37_79B9) % 8000;
    Ticket {
        request: request.into(),
        tokens,
        tenant: (request % TENANTS).into(),
        arrived_nanos: u64::from(request) * 1_000_000,
        handicap_micros: u64::from(tokens) * 1000,
        ..Ticket::default()
    }
}
