//! Several workers over one store, with a clock that the test moves.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use warmpath_core::config::Config;
use warmpath_core::inspect::Inspector;
use warmpath_core::model::messages::{Member, Membership, ReplicaLoad, ToFilterKind};
use warmpath_core::model::{Api, Slot};
use warmpath_core::shared::store::{MemoryStore, Store};
use warmpath_core::{End, Outcome, Request, RequestId, Router, Time};

pub const CACHE_TOKENS: u64 = 100_000;

pub struct Rig {
    pub store: MemoryStore,
    pub workers: Vec<Router>,
    pub membership: Membership,
    pub now: Time,
    pub config: Config,
    requests: RequestId,
}

/// A request in flight.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub worker: usize,
    pub id: RequestId,
    pub slot: Slot,
}

impl Rig {
    /// Two workers that know `replicas` replicas of the model `m`, and bind at once.
    pub fn new(policy: &str, replicas: u32) -> Self {
        let mut rig = Self::without_shim(policy, replicas);
        rig.publish(|_| {});
        rig
    }

    pub fn without_shim(policy: &str, replicas: u32) -> Self {
        Self::configured(json!({"policy": policy, "late_binding": false}), replicas)
    }

    /// Two workers with these settings, that have yet to hear of the replicas.
    pub fn configured(mut settings: Value, replicas: u32) -> Self {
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
        let mut rig = Self {
            store: MemoryStore::default(),
            workers: Vec::new(),
            membership: Membership {
                pool: "default".into(),
                version: 0,
                members: (0..replicas).map(member).collect(),
                models: vec!["m".into()],
                ..Membership::default()
            },
            now: Time::after_origin(Duration::from_secs(1000)),
            config,
            requests: 0,
        };
        rig.workers = vec![rig.worker(rig.store.clone()), rig.worker(rig.store.clone())];
        rig
    }

    pub fn worker(&self, store: impl Store + 'static) -> Router {
        Router::new(&self.config, store, 1, self.now)
    }

    /// Changes the membership, and returns the requests that this releases.
    pub fn publish(&mut self, change: impl FnOnce(&mut Vec<Member>)) -> Vec<(RequestId, Outcome)> {
        change(&mut self.membership.members);
        self.membership.version += 1;
        self.tell(&ToFilterKind::Membership(self.membership.clone()))
    }

    pub fn tell(&mut self, message: &ToFilterKind) -> Vec<(RequestId, Outcome)> {
        for worker in &mut self.workers {
            worker.receive(message.clone(), self.now);
        }
        self.released()
    }

    pub fn released(&mut self) -> Vec<(RequestId, Outcome)> {
        self.workers
            .iter_mut()
            .flat_map(Router::take_released)
            .collect()
    }

    /// Lets time pass a second at a time, and returns the requests that this releases.
    pub fn wait(&mut self, seconds: u64) -> Vec<(RequestId, Outcome)> {
        for _ in 0..seconds {
            self.now = self.now + Duration::from_secs(1);
            self.workers
                .iter_mut()
                .for_each(|worker| worker.tick(self.now));
        }
        self.released()
    }

    /// Routes on each worker in turn.
    pub fn route(&mut self, request: Request) -> (usize, RequestId, Outcome) {
        self.requests += 1;
        let worker = self.requests as usize % self.workers.len();
        (
            worker,
            self.requests,
            self.workers[worker].route(self.requests, request, &|_| None, self.now),
        )
    }

    pub fn outcome(&mut self, request: Request) -> Outcome {
        self.route(request).2
    }

    pub fn send(&mut self, request: Request) -> Sent {
        match self.route(request) {
            (worker, id, Outcome::Forward(forward)) => Sent {
                worker,
                id,
                slot: forward.replica.slot,
            },
            (.., outcome) => panic!("{outcome:?}"),
        }
    }

    pub fn finish(&mut self, sent: Sent) {
        self.workers[sent.worker].close(
            sent.id,
            End::Answered {
                output_tokens: None,
            },
            self.now,
        );
    }

    /// Sends a request that is answered at once, and returns its replica.
    pub fn ask(&mut self, request: Request) -> Slot {
        let sent = self.send(request);
        self.finish(sent);
        sent.slot
    }

    /// Asks, and returns the tokens that were predicted to be cached.
    pub fn cached(&mut self, request: Request) -> u64 {
        self.workers
            .iter_mut()
            .for_each(|worker| drop(worker.take_report(self.now)));
        let sent = self.send(request);
        self.finish(sent);
        self.workers[sent.worker].take_report(self.now).pools["default"].traffic[&sent.slot.into()]
            .cached_tokens
    }

    /// The load table as a new worker would read it.
    pub fn loads(&self) -> HashMap<Slot, ReplicaLoad> {
        let report = self.worker(self.store.clone()).take_report(self.now);
        let pages = report.pools.into_values().flat_map(|pool| pool.pages);
        pages
            .flat_map(|page| page.replicas)
            .map(|load| (load.slot as Slot, load))
            .collect()
    }

    pub fn requests_in_flight(&self) -> u64 {
        self.loads().values().map(|load| load.requests).sum()
    }
}

/// A streamed request for `m`. Each `(name, count)` stands for that many tokens of its own.
pub fn prompt(parts: &[(u32, u32)]) -> Request {
    let ids: Vec<u32> = parts
        .iter()
        .flat_map(|&(name, count)| std::iter::repeat_n(name, count as usize))
        .collect();
    request(&format!(
        r#"{{"model": "m", "stream": true, "prompt": {ids:?}}}"#
    ))
}

pub fn for_model(model: &str) -> Request {
    request(&json!({"model": model}).to_string())
}

pub fn request(body: &str) -> Request {
    Request::new(
        Api::Completions,
        Inspector::default()
            .inspect(Api::Completions, body.as_bytes())
            .unwrap(),
    )
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
