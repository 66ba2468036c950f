//! Checks that the pods and routes in front of a configuration fit it: several pods share their
//! state, and no time-out ends a request that may still wait.

use anyhow::{Context, Result};
use warmpath_core::config::Config;

use super::objects::Object;
use super::report::Report;
use crate::envoy::{Node, longest_wait};

/// A limit on a whole request, in each control plane's spelling. Zero means none.
pub const REQUEST_TIMEOUTS: [&str; 3] = [".timeouts.request", ".requestTimeout", ".route.timeout"];
/// The same for a request's silence.
pub const IDLE_TIMEOUTS: [&str; 2] = [".streamIdleTimeout", ".route.idle_timeout"];
/// How long requests may go on once their pod or their listener is replaced.
const DRAIN_TIMEOUTS: [&str; 4] = [
    ".terminationGracePeriodSeconds",
    ".drainTimeout",
    ".drainDuration",
    ".terminationDrainDuration",
];

pub fn check(objects: &[Object], config: &Config, report: &mut Report) -> Result<()> {
    for object in objects {
        let runs_shim = object.find(&[".args[0]"]).any(|(_, it)| it.0 == "shim");
        if runs_shim {
            for (place, pods) in object.find(&[".replicas", ".maxReplicas"]) {
                if pods.number() > Some(1.0) {
                    check_peers(&place, config, report);
                }
            }
        }
        if runs_shim || object.kind == "Gateway" {
            for (place, timeout) in object.find(&DRAIN_TIMEOUTS) {
                check_wait(&place, seconds(&place, timeout)?, config, report);
            }
        }
        for (place, timeout) in object
            .find(&REQUEST_TIMEOUTS)
            .chain(object.find(&IDLE_TIMEOUTS))
        {
            let seconds = seconds(&place, timeout)?;
            if seconds > 0.0 {
                check_wait(&place, seconds, config, report);
            }
        }
    }
    Ok(())
}

/// `place` is the setting that asks for several pods.
pub fn check_peers(place: &str, config: &Config, report: &mut Report) {
    for pool in &config.pools {
        match &pool.peers {
            None => report.warn(format!(
                "{place}: several pods without `peers` lose cache hits, and each allows the whole of a quota; set peers, or run one pod"
            )),
            Some(peers) if peers.key.is_none() => report.warn(format!(
                "{place}: each pod makes a key of its own, and cannot read where the others have sent a conversation; set peers.key"
            )),
            Some(_) => {}
        }
    }
}

pub fn check_wait(place: &str, seconds: f64, config: &Config, report: &mut Report) {
    let longest = longest_wait(config).as_secs_f64();
    if seconds <= longest {
        report.warn(format!(
            "{place}: waiting requests can be cut off after {seconds} s; set it above their deadline of {longest} s"
        ));
    }
}

fn seconds(place: &str, timeout: Node<'_>) -> Result<f64> {
    let written = || {
        Some(
            humantime::parse_duration(timeout.text()?)
                .ok()?
                .as_secs_f64(),
        )
    };
    match place.ends_with("Seconds") {
        true => timeout
            .0
            .as_f64()
            .with_context(|| format!("{place}: must be a number")),
        false => written().with_context(|| format!("{place}: must be a duration, such as 1800s")),
    }
}
