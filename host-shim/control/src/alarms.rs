//! What an operator should look at now, worst first, each with its cause.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use warmpath_core::Time;
use warmpath_core::model::RefusalCode;

use crate::control::Control;
use crate::guesses;
use crate::outcomes::Ending;
use crate::pool::Pool;
use crate::reasons;
use crate::replica::{Replica, State};

/// Requests count towards an alarm for this long after their end.
const WINDOW: Duration = Duration::from_secs(30);
/// The share of them that must have ended badly, and the share that makes an outage.
const ALARMING_SHARE: f64 = 0.02;
const OUTAGE_SHARE: f64 = 0.5;
/// The most causes that one pool's replicas get an alarm for.
const MAX_CAUSES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Most requests cannot be served.
    Critical,
    /// Some cannot, or a part does not work.
    Warning,
    /// Clients make mistakes, or a figure is assumed.
    Info,
}

#[derive(Debug, Serialize)]
pub struct Alarm {
    pub severity: Severity,
    /// `None` for the proxy as a whole.
    pub pool: Option<String>,
    pub message: String,
}

/// How many of a pool's replicas take requests, and how many it has.
pub fn serving(pool: &Pool, now: Time) -> (usize, usize) {
    let states = pool.replicas.present();
    let states = Vec::from_iter(states.map(|it| it.state(pool.config.warm_up, now)));
    let is_serving = |state: &&State| matches!(state, State::Serving | State::Warming);
    let serving = states.iter().filter(is_serving).count();
    let is_available = pool.deployment.is_available();
    (if is_available { serving } else { 0 }, states.len())
}

/// The proxy's health in a word, from its `alarms`.
pub fn health(alarms: &[Alarm]) -> &'static str {
    match alarms.first().map(|worst| worst.severity) {
        Some(Severity::Critical) => "outage",
        Some(Severity::Warning) => "degraded",
        _ => "healthy",
    }
}

pub fn all(control: &Control, now: Time) -> Vec<Alarm> {
    let mut alarms = Vec::new();
    let mut raise = |pool: Option<&String>, (severity, message)| {
        let pool = pool.cloned();
        alarms.push(Alarm {
            severity,
            pool,
            message,
        });
    };
    if control.filters() == 0 {
        raise(None, (Severity::Warning, "no Envoy is attached".into()));
    }
    for problem in control.problems.0.values() {
        raise(None, (Severity::Warning, problem.clone()));
    }
    for pool in control.pools() {
        let problems = pool.deployment.problems().into_iter();
        let problems = problems.chain(pool.peers.problem.clone());
        let gates = pool.gates.problems(&pool.config);
        let warnings = problems.chain(gates).map(|it| (Severity::Warning, it));
        let unknown = guesses::of_pool(pool).into_iter();
        let all = of_replicas(pool, now).into_iter().chain(warnings);
        for alarm in all.chain(unknown.map(|it| (Severity::Info, it))) {
            raise(Some(&pool.config.name), alarm);
        }
    }
    let recent = control.outcomes.recent(WINDOW, now);
    for (ending, count) in &recent {
        let is_peer = |other: &Ending| ending.pool.is_none() || other.pool == ending.pool;
        let total = recent
            .iter()
            .filter(|it| is_peer(it.0))
            .map(|it| it.1)
            .sum();
        if let Some(alarm) = of_requests(ending, *count, total) {
            raise(ending.pool.as_ref(), alarm);
        }
    }
    alarms.sort_by_key(|alarm| alarm.severity);
    alarms
}

fn of_replicas(pool: &Pool, now: Time) -> Vec<(Severity, String)> {
    if !pool.deployment.is_available() {
        let message = "its targets say is_available: false, so every request gets 503";
        return vec![(Severity::Critical, message.into())];
    }
    let (serving, count) = serving(pool, now);
    if count == 0 {
        // A pool may be scaled to zero on purpose.
        let (severity, message) = match pool.scheduler.queued() {
            0 => (Severity::Info, "it has no replicas"),
            _ => (Severity::Critical, "it has no replicas, and requests wait"),
        };
        return vec![(severity, message.into())];
    }
    let mut causes = BTreeMap::<_, Vec<&Replica>>::new();
    for replica in pool.replicas.present() {
        let state = replica.state(pool.config.warm_up, now);
        if state.is_trouble() || (serving == 0 && state != State::Standby) {
            let cause = replica.problem(state, now);
            let cause = cause.unwrap_or_else(|| reasons::meaning(state.name()).into());
            causes.entry((state, cause)).or_default().push(replica);
        }
    }
    let broken = causes.values().map(Vec::len).sum();
    let severity = match serving < broken {
        true => Severity::Critical,
        false => Severity::Warning,
    };
    let mut causes = Vec::from_iter(causes);
    causes.sort_by_key(|(_, replicas)| std::cmp::Reverse(replicas.len()));
    let alarm = |((state, cause), replicas): ((State, String), Vec<&Replica>)| {
        let verb = if replicas.len() == 1 { "is" } else { "are" };
        let (names, state) = (guesses::names(&replicas), state.name());
        let message = format!("{serving} of {count} serving; {names} {verb} {state}: {cause}");
        (severity, message)
    };
    causes.into_iter().take(MAX_CAUSES).map(alarm).collect()
}

fn of_requests(ending: &Ending, count: u64, total: u64) -> Option<(Severity, String)> {
    let share = count as f64 / total as f64;
    let reason = ending.reason.as_ref().filter(|_| share >= ALARMING_SHARE)?;
    let code = reason.parse::<RefusalCode>().ok();
    let status = reasons::status_in(reason).or(code.map(|code| code.status().into()));
    let severity = match status {
        _ if matches!(
            code,
            Some(RefusalCode::QuotaExhausted | RefusalCode::QuotaTooSmall)
        ) =>
        {
            Severity::Info
        }
        Some(429) => Severity::Warning,
        Some(..500) => Severity::Info,
        // One failure on a quiet pool is no outage.
        _ if share >= OUTAGE_SHARE && count > 2 => Severity::Critical,
        _ => Severity::Warning,
    };
    let what = match (code, status) {
        (Some(_), Some(status)) => format!("Warmpath refused them with {status} ({reason})"),
        (None, Some(status)) => format!("their clients got {status} from a replica or from Envoy"),
        _ => format!("they failed, because {}", reasons::meaning(reason)),
    };
    let seconds = WINDOW.as_secs();
    let message =
        format!("{count} of {total} requests in the last {seconds} s went unanswered: {what}");
    Some((severity, message))
}
