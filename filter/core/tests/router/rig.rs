//! The rig as these tests use it: two workers, and a fleet that the test writes member by member.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use warmpath_control::{PoolEvent, Script, StreamId};
use warmpath_core::config::Config;
use warmpath_core::inspect::Inspector;
use warmpath_core::model::messages::{
    CommandResult, GateReport, Member, Membership, ReplicaLoad, Report, ToFilterKind,
};
use warmpath_core::model::{Api, Slot};
use warmpath_core::{End, Outcome, Request, RequestId, Time};

pub const POOL: &str = "default";
pub const CACHE_TOKENS: u64 = 100_000;

pub type Rig = warmpath_rig::Rig<Tap>;
/// The held requests whose wait has ended.
pub type Released = Vec<(RequestId, Outcome)>;

/// What the test puts on the link, and what it has read there.
#[derive(Default)]
pub struct Tap {
    /// What `publish` sends.
    pub membership: Membership,
    pub last_id: RequestId,
    pub reported: Reported,
    /// How many grants the shim has sent.
    pub grants: usize,
    /// Whether the shim answers quota requests itself.
    pub passes_gates: bool,
}

/// The sum of the reports that the running shim has been sent.
#[derive(Default)]
pub struct Reported {
    pub predicted_cached_tokens: u64,
    pub command_results: HashMap<u64, CommandResult>,
    /// By default the shim never sees these, so that the test can give any answer to a quota request.
    pub gates: GateReport,
    pub lookups: usize,
}

impl warmpath_rig::Tap for Tap {
    fn on_report(&mut self, _: StreamId, report: &mut Report) {
        let sum = &mut self.reported;
        let results = report.commands.iter().cloned();
        sum.command_results
            .extend(results.map(|result| (result.id, result)));
        for pool in report.pools.values_mut() {
            let gates = pool.gates.take_if(|_| !self.passes_gates);
            let gates = gates.unwrap_or_default();
            sum.gates.quota_requests.extend(gates.quota_requests);
            sum.gates.settlements.extend(gates.settlements);
            sum.gates.decisions.extend(gates.decisions);
            sum.lookups += pool.lookups.len();
            let cached = pool.traffic.values().map(|traffic| traffic.cached_tokens);
            sum.predicted_cached_tokens += cached.sum::<u64>();
        }
    }

    fn on_message(&mut self, _: StreamId, message: &ToFilterKind) {
        if let ToFilterKind::QueueDecisions(decisions) = message {
            self.grants += decisions.grants.len();
        }
    }
}

/// A request in flight.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub worker: usize,
    pub id: RequestId,
    pub slot: Slot,
}

/// Shortcuts for tests that call the workers directly. [`crate::proxy::Proxy`] is for those whose
/// requests wait on a shim.
pub trait RigExt {
    /// Workers with these settings that have no membership yet, and no shim. The first `publish`
    /// gives them `replicas` replicas of the model `m`.
    fn configured(settings: Value, replicas: u32) -> Self;
    /// The same, with `policy` and without late binding.
    fn unpublished(policy: &str, replicas: u32) -> Self;
    /// The same, after the first `publish`.
    fn with_policy(policy: &str, replicas: u32) -> Self;
    /// Changes the membership. It goes through the shim if that runs, or else straight to the workers.
    fn publish(&mut self, change: impl FnOnce(&mut Vec<Member>)) -> Released;
    /// Gives every worker a message.
    fn broadcast(&mut self, message: &ToFilterKind) -> Released;
    /// Lets time pass, a second at a time.
    fn wait(&mut self, seconds: u64) -> Released;
    /// Routes a request. The workers take turns.
    fn outcome(&mut self, request: Request) -> Outcome;
    /// Routes a request that must be forwarded.
    fn send(&mut self, request: Request) -> Sent;
    fn finish(&mut self, sent: Sent);
    /// Sends a request that is answered at once, and returns its replica.
    fn serve(&mut self, request: Request) -> Slot;
    /// Serves a request, and returns the tokens that were predicted to be cached.
    fn cached(&mut self, request: Request) -> u64;
    /// The ledger as a new worker would read it.
    fn loads(&self) -> HashMap<Slot, ReplicaLoad>;
    fn requests_in_flight(&self) -> u64;
}

impl RigExt for Rig {
    fn configured(mut settings: Value, replicas: u32) -> Self {
        settings["replicas"] = json!(["http://unused"]);
        let config = Config::from_document(&settings).unwrap();
        let pool = &config.pools[0];
        let limit = pool.complete(pool.replicas[0].clone()).max_ongoing_requests;
        let member = |slot| Member {
            slot,
            generation: 1,
            address: format!("127.0.0.1:{}", 8000 + slot),
            url: format!("http://r{slot}:80"),
            max_ongoing_requests: limit.map(Into::into),
            reachable: true,
            models: vec!["m".into()],
            cache_tokens: CACHE_TOKENS,
            ..Member::default()
        };
        let mut rig = Self::new(config, 2, 1, Time::after_origin(Duration::from_secs(1000)));
        rig.tap.membership = Membership {
            pool: POOL.into(),
            members: (0..replicas).map(member).collect(),
            models: vec!["m".into()],
            ..Membership::default()
        };
        rig
    }

    fn unpublished(policy: &str, replicas: u32) -> Self {
        Self::configured(json!({"policy": policy, "late_binding": false}), replicas)
    }

    fn with_policy(policy: &str, replicas: u32) -> Self {
        let mut rig = Self::unpublished(policy, replicas);
        rig.publish(|_| {});
        rig
    }

    fn publish(&mut self, change: impl FnOnce(&mut Vec<Member>)) -> Released {
        change(&mut self.tap.membership.members);
        self.tap.membership.version += 1;
        let membership = self.tap.membership.clone();
        if self.control().is_none() {
            return self.broadcast(&ToFilterKind::Membership(membership));
        }
        self.handle(
            POOL,
            [PoolEvent::Scripted(Script::Membership(membership.into()))],
        );
        Released::new()
    }

    fn broadcast(&mut self, message: &ToFilterKind) -> Released {
        for worker in &mut self.workers {
            worker.receive(message.clone(), self.now);
        }
        self.take_released()
    }

    fn wait(&mut self, seconds: u64) -> Released {
        for _ in 0..seconds {
            self.now = self.now + Duration::from_secs(1);
            self.tick();
        }
        self.take_released()
    }

    fn outcome(&mut self, request: Request) -> Outcome {
        self.tap.last_id += 1;
        let worker = self.tap.last_id as usize % self.workers.len();
        self.workers[worker].route(self.tap.last_id, request, &|_| None, self.now)
    }

    fn send(&mut self, request: Request) -> Sent {
        match self.outcome(request) {
            Outcome::Forward(forward) => Sent {
                worker: self.tap.last_id as usize % self.workers.len(),
                id: self.tap.last_id,
                slot: forward.replica.slot,
            },
            outcome => panic!("{outcome:?}"),
        }
    }

    fn finish(&mut self, sent: Sent) {
        self.workers[sent.worker].close(sent.id, ANSWERED, self.now);
    }

    fn serve(&mut self, request: Request) -> Slot {
        let sent = self.send(request);
        self.finish(sent);
        sent.slot
    }

    fn cached(&mut self, request: Request) -> u64 {
        for worker in &mut self.workers {
            worker.take_report(self.now);
        }
        let sent = self.send(request);
        self.finish(sent);
        let report = self.workers[sent.worker].take_report(self.now);
        report.pools[POOL].traffic[&sent.slot.into()].cached_tokens
    }

    fn loads(&self) -> HashMap<Slot, ReplicaLoad> {
        let report = self.new_worker(self.store.clone()).take_report(self.now);
        let pages = report.pools.into_values().flat_map(|pool| pool.pages);
        pages
            .flat_map(|page| page.replicas)
            .map(|load| (load.slot as Slot, load))
            .collect()
    }

    fn requests_in_flight(&self) -> u64 {
        self.loads().values().map(|load| load.requests).sum()
    }
}

/// The end of a request whose reply gave no token counts.
pub const ANSWERED: End = End::Answered {
    output_tokens: None,
};

/// A streamed request for `m`. Each `(token, count)` is that token id, repeated.
pub fn prompt(parts: &[(u32, u32)]) -> Request {
    let runs = parts.iter();
    let ids = runs.map(|(token, count)| format!("{token},").repeat(*count as usize));
    let ids = String::from_iter(ids);
    let ids = ids.trim_end_matches(',');
    request(&format!(
        r#"{{"model": "m", "stream": true, "prompt": [{ids}]}}"#
    ))
}

pub fn for_model(model: &str) -> Request {
    request(&json!({"model": model}).to_string())
}

pub fn request(body: &str) -> Request {
    let inspection = Inspector::default().inspect(Api::Completions, body.as_bytes());
    Request::new(Api::Completions, inspection.unwrap())
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
