//! Warmpath's own routers and scheduler, with the few things that the filter and the shim do for them.

mod peers;
mod shim;

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::time::Duration;

use warmpath_core::config::{Config, PoolConfig};
use warmpath_core::inspect::BLOCK_WEIGHT;
use warmpath_core::model::messages::{Report, ToFilterKind};
use warmpath_core::model::{Block, Prompt, Size, TOKEN_ID_WEIGHT};
use warmpath_core::shared::store::MemoryStore;
use warmpath_core::{Delivery, Dialect, End, Outcome, Request, Router, TICK, Time};
use warmpath_fleet::engine;
use warmpath_loadgen::{self as loadgen, Failure};

pub use self::peers::PeerUpdate;
use self::shim::Shim;
use crate::fleet::Fleet;
use crate::{Dispatcher, Simulation, Verdict};

/// About what a message takes between a filter and the shim.
const LINK_DELAY: Duration = Duration::from_micros(250);
const BLOCK_TOKENS: NonZeroU32 = NonZeroU32::new(BLOCK_WEIGHT / TOKEN_ID_WEIGHT).unwrap();

pub struct Warmpath<'a> {
    simulation: &'a Simulation<'a>,
    routers: Vec<Router>,
    pub shim: Shim,
    /// In order of arrival, each with its worker.
    link: VecDeque<(Duration, usize, Message)>,
    next_tick: Duration,
    verdicts: Vec<Verdict>,
}

enum Message {
    Up(Report),
    Down(ToFilterKind),
}

impl<'a> Warmpath<'a> {
    pub fn new(
        simulation: &'a Simulation<'a>,
        config: &Config,
        pool: &PoolConfig,
        rank: usize,
    ) -> Self {
        let store = MemoryStore::default();
        let membership = shim::membership(pool, &simulation.engines);
        let router = |_| {
            let mut router = Router::new(config, store.clone(), 1 + rank as u64, Time::default());
            router.set_linked(true);
            router.receive(
                ToFilterKind::Membership(membership.clone()),
                Time::default(),
            );
            router
        };
        Self {
            simulation,
            routers: (0..simulation.workers).map(router).collect(),
            shim: Shim::new(
                pool,
                membership,
                simulation.workers,
                warmpath_control::scheduler::Turns::of(pool, rank, simulation.proxies),
            ),
            link: VecDeque::new(),
            next_tick: Duration::ZERO,
            verdicts: Vec::new(),
        }
    }

    fn worker_of(&self, index: usize) -> usize {
        index % self.routers.len()
    }

    /// What the filter does at the end of every callback.
    fn catch_up(&mut self, worker: usize, now: Duration) {
        for (id, outcome) in self.routers[worker].take_released() {
            self.carry_out(id as usize, outcome);
        }
        if self.routers[worker].has_urgent_report() {
            self.report(worker, now);
        }
    }

    fn report(&mut self, worker: usize, now: Duration) {
        let report = self.routers[worker].take_report(Time::after_origin(now));
        self.shim.count(&report);
        self.link
            .push_back((now + LINK_DELAY, worker, Message::Up(report)));
    }

    fn carry_out(&mut self, index: usize, outcome: Outcome) {
        let verdict = match outcome {
            Outcome::Hold => return,
            Outcome::Forward(forward) => Ok(forward.replica.slot.into()),
            Outcome::Refuse(refusal) => Err(Failure {
                cause: format!("HTTP {}", refusal.status()),
                detail: refusal.body(Dialect::OpenAi),
            }),
        };
        self.verdicts.push((index, verdict));
    }
}

impl Dispatcher for Warmpath<'_> {
    fn arrive(&mut self, now: Duration, index: usize, sent: &loadgen::Request, fleet: &Fleet) {
        let mut request = Request::default();
        request.prompt = match fleet.pooled_tokens(sent) {
            // No replica holds more than another, so only the rest is of interest.
            Some(pooled) => as_token_ids([(index as u64, (sent.prompt_tokens() - pooled).max(1))]),
            None => as_token_ids(sent.runs()),
        };
        request.body_bytes = request.prompt.size.weight().into();
        request.max_tokens = Some(sent.output_tokens);
        request.delivery = if self.simulation.stream {
            Delivery::Stream
        } else {
            Delivery::Whole
        };
        let worker = self.worker_of(index);
        let headers = |name: &str| (self.simulation.headers)(index, name);
        let outcome =
            self.routers[worker].route(index as u64, request, &headers, Time::after_origin(now));
        self.carry_out(index, outcome);
        self.catch_up(worker, now);
    }

    fn first_token(&mut self, now: Duration, index: usize) {
        let worker = self.worker_of(index);
        self.routers[worker]
            .in_flight(index as u64)
            .unwrap()
            .first_token(Time::after_origin(now));
        self.catch_up(worker, now);
    }

    fn finish(&mut self, now: Duration, index: usize, output_tokens: Option<u32>) {
        let worker = self.worker_of(index);
        let end = output_tokens.map_or(End::Declined, |_| End::Answered { output_tokens });
        self.routers[worker].close(index as u64, end, Time::after_origin(now));
        self.catch_up(worker, now);
    }

    fn next_deadline(&self) -> Duration {
        let delivery = self.link.front().map(|(due, ..)| *due);
        [delivery, self.shim.timer]
            .into_iter()
            .flatten()
            .fold(self.next_tick, Duration::min)
    }

    fn wake(&mut self, now: Duration, fleet: &Fleet) {
        let time = Time::after_origin(now);
        while let Some((_, worker, message)) = self.link.pop_front_if(|(due, ..)| *due <= now) {
            match message {
                Message::Up(report) => self.shim.receive(worker, report, now),
                Message::Down(message) => {
                    self.routers[worker].receive(message, time);
                    self.catch_up(worker, now);
                }
            }
        }
        if self.next_tick <= now {
            self.next_tick = now + TICK;
            for worker in 0..self.routers.len() {
                // A router that hears nothing takes the shim for dead.
                self.routers[worker].receive(ToFilterKind::Acknowledged(0), time);
                self.routers[worker].tick(time);
                if self.routers[worker].has_report() {
                    self.report(worker, now);
                }
                self.catch_up(worker, now);
            }
        }
        let mail = self.shim.take_mail(now, fleet).into_iter();
        self.link.extend(
            mail.map(|(worker, message)| (now + LINK_DELAY, worker, Message::Down(message))),
        );
    }

    fn take_verdicts(&mut self) -> Vec<Verdict> {
        std::mem::take(&mut self.verdicts)
    }

    fn predicted_cached_tokens(&self) -> u64 {
        self.shim.predicted_cached_tokens
    }
}

/// The prompt as the inspector would read it from token ids, whose last block may be short.
fn as_token_ids(runs: impl IntoIterator<Item = (u64, u32)>) -> Prompt {
    let mut last = 0;
    let runs = runs.into_iter().inspect(|(id, _)| last = *id);
    let hashed = engine::Prompt::from_segments(runs, BLOCK_TOKENS);
    let size = Size {
        token_ids: hashed.tokens(),
        ..Size::default()
    };
    let whole = hashed.blocks().iter().zip(1..).map(|(hash, count)| Block {
        hash: *hash,
        end: count * BLOCK_WEIGHT,
    });
    let short = Some(Block {
        hash: last,
        end: size.weight(),
    })
    .filter(|_| hashed.blocks().is_empty());
    Prompt {
        blocks: whole.chain(short).collect(),
        size,
    }
}
