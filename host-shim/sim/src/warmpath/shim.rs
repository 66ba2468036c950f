//! The shim's part: it describes the replicas, polls them, and runs the scheduler.

use std::time::Duration;

use warmpath_control::scheduler::{Event, Mirror, Scheduler, Turns};
use warmpath_core::Time;
use warmpath_core::config::{PoolConfig, ReplicaConfig};
use warmpath_core::model::messages::{
    Command, EAGER_LINGER, LoadReport, Member, Membership, QueueDecisions, Readings, Report, Task,
    ToFilterKind,
};
use warmpath_fleet::engine::{EngineConfig, EngineStats};

use super::peers::{PeerUpdate, Peers};
use crate::fleet::Fleet;

/// How often the other proxies' counts of requests are published.
const PUBLISH_PAUSE: Duration = Duration::from_millis(25);

pub struct Shim {
    /// When the scheduler wants to be woken.
    pub timer: Option<Duration>,
    pub predicted_cached_tokens: u64,
    pool: String,
    workers: usize,
    scheduler: Scheduler,
    mirror: Mirror,
    eager_until: Duration,
    is_eager: bool,
    /// `None` unless the policy goes by the engines' own words.
    poll_interval: Option<Duration>,
    next_poll: Duration,
    peers: Option<Peers>,
    next_publication: Duration,
    readings: Readings,
    last_command: u64,
    mail: Vec<(usize, ToFilterKind)>,
}

pub fn membership(pool: &PoolConfig, engines: &[EngineConfig]) -> Membership {
    let unnamed = [ReplicaConfig::new(
        "http://simulated".parse().expect("the URL is valid"),
    )];
    let written = if pool.replicas.is_empty() {
        &unnamed
    } else {
        &*pool.replicas
    };
    let members =
        engines
            .iter()
            .zip(written.iter().cycle())
            .zip(0..)
            .map(|((engine, written), slot)| {
                let replica = pool.complete(written.clone());
                Member {
                    slot,
                    generation: 1,
                    url: replica.url.to_string(),
                    name: replica.name(),
                    reachable: true,
                    serves_any_model: true,
                    cache_tokens: replica
                        .cache_tokens
                        .map_or(engine.cache_tokens.into(), Into::into),
                    max_ongoing_requests: replica.max_ongoing_requests.map(Into::into),
                    max_num_batched_tokens: replica.max_num_batched_tokens.map(Into::into),
                    ..Member::default()
                }
            });
    Membership {
        pool: pool.name.clone(),
        version: 1,
        members: members.collect(),
        ..Membership::default()
    }
}

impl Shim {
    pub fn new(
        pool: &PoolConfig,
        membership: Membership,
        workers: usize,
        turns: Option<Turns>,
    ) -> Self {
        let mut shim = Self {
            timer: None,
            predicted_cached_tokens: 0,
            pool: pool.name.clone(),
            workers,
            scheduler: Scheduler::new(pool.admission.clone(), Time::default()),
            mirror: Mirror::default(),
            eager_until: Duration::ZERO,
            is_eager: false,
            poll_interval: pool.goes_by_reports().then_some(pool.poll_interval),
            next_poll: Duration::ZERO,
            peers: pool.peers.as_ref().map(|_| Peers::default()),
            next_publication: Duration::ZERO,
            readings: Readings {
                pool: pool.name.clone(),
                round_micros: turns.map_or(0, |turns| turns.round().as_micros() as u64),
                ..Readings::default()
            },
            last_command: 1 << 32,
            mail: Vec::new(),
        };
        shim.handle(Event::Membership(membership), Duration::ZERO);
        shim.handle(Event::Turns(turns), Duration::ZERO);
        shim
    }

    pub fn count(&mut self, report: &Report) {
        let traffic = report.pools.values().flat_map(|pool| pool.traffic.values());
        self.predicted_cached_tokens += traffic.map(|traffic| traffic.cached_tokens).sum::<u64>();
    }

    pub fn receive(&mut self, worker: usize, report: Report, now: Duration) {
        for pool in report.pools.into_values() {
            let loads = self.mirror.update(0, &pool.pages);
            if let Some(Peers { unsent, .. }) = &mut self.peers {
                let choices = pool.choices.unwrap_or_default();
                unsent.choices.placed.extend(choices.placed);
                unsent.choices.bindings.extend(choices.bindings);
                unsent.loads.extend(&loads);
            }
            self.handle(
                Event::Report {
                    filter: worker as u64,
                    loads,
                    queue: pool.queue,
                },
                now,
            );
        }
    }

    pub fn take_peer_update(&mut self) -> Option<PeerUpdate> {
        Some(std::mem::take(&mut self.peers.as_mut()?.unsent))
            .filter(|bulletin| *bulletin != PeerUpdate::default())
    }

    pub fn hear(&mut self, sender: usize, bulletin: PeerUpdate, now: Duration) {
        let Some(peers) = &mut self.peers else {
            return;
        };
        if let Some(news) = peers.hear(&self.pool, sender, bulletin) {
            self.last_command += 1;
            let command = Command {
                id: self.last_command,
                task: Some(Task::ApplyPeerActivity(news)),
            };
            self.mail.push((0, ToFilterKind::Command(command)));
        }
        if self.next_publication <= now {
            self.next_publication = now + PUBLISH_PAUSE;
            self.readings.foreign = peers.foreign();
            self.broadcast(&ToFilterKind::Readings(self.readings.clone()));
        }
    }

    /// Does what is due, and returns the messages for each worker.
    pub fn take_mail(&mut self, now: Duration, fleet: &Fleet) -> Vec<(usize, ToFilterKind)> {
        if self.timer.is_some_and(|timer| timer <= now) {
            self.handle(Event::Timer, now);
        }
        if !self.scheduler.is_idle() || self.peers.is_some() {
            self.eager_until = now + EAGER_LINGER;
        }
        if self.is_eager != (now < self.eager_until) {
            self.is_eager = !self.is_eager;
            self.broadcast(&ToFilterKind::Eager(self.is_eager));
        }
        if let Some(interval) = self.poll_interval.filter(|_| self.next_poll <= now) {
            self.next_poll = now + interval;
            let report = |(stats, _): (EngineStats, _)| LoadReport {
                as_of_nanos: Time::after_origin(now).as_nanos(),
                running: stats.running as u64,
                waiting: stats.waiting as u64,
                full: None,
            };
            self.readings.reports = (0..).zip(fleet.stats().map(report)).collect();
            self.broadcast(&ToFilterKind::Readings(self.readings.clone()));
        }
        std::mem::take(&mut self.mail)
    }

    fn broadcast(&mut self, message: &ToFilterKind) {
        self.mail
            .extend((0..self.workers).map(|worker| (worker, message.clone())));
    }

    fn handle(&mut self, event: Event, now: Duration) {
        let (now, mut actions) = (Time::after_origin(now), Vec::new());
        self.scheduler.handle(now, event, &mut actions);
        self.timer = self
            .scheduler
            .next_deadline(now)
            .map(|timer| timer.since(Time::default()));
        for action in actions {
            let worker = action.ticket().filter as usize;
            let mut verdicts = QueueDecisions {
                pool: self.pool.clone(),
                ..QueueDecisions::default()
            };
            action.add_to(&mut verdicts);
            self.mail
                .push((worker, ToFilterKind::QueueDecisions(verdicts)));
        }
    }
}
