//! Proxies that each get requests at random, and hear of each other if the document has `peers`.

use std::collections::VecDeque;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_core::Rng;
use warmpath_core::config::{Config, PoolConfig};
use warmpath_loadgen::Request;

use crate::fleet::Fleet;
use crate::warmpath::{PeerUpdate, Warmpath};
use crate::{Dispatcher, Simulation, Verdict};

pub struct Proxies<'a> {
    all: Vec<Warmpath<'a>>,
    /// By request.
    taken_by: Vec<usize>,
    rng: Rng,
    delay: Duration,
    /// In order of arrival, each with its sender.
    under_way: VecDeque<(Duration, usize, PeerUpdate)>,
}

impl<'a> Proxies<'a> {
    pub fn new(simulation: &'a Simulation<'a>, config: &Config, pool: &PoolConfig) -> Self {
        let proxy = |rank| Warmpath::new(simulation, config, pool, rank);
        Self {
            all: (0..simulation.proxies).map(proxy).collect(),
            taken_by: Vec::new(),
            rng: Rng::seed_from_u64(1),
            delay: simulation.peer_delay,
            under_way: VecDeque::new(),
        }
    }
}

impl Dispatcher for Proxies<'_> {
    fn arrive(&mut self, now: Duration, index: usize, request: &Request, fleet: &Fleet) {
        let proxy = self.rng.random_range(0..self.all.len());
        self.taken_by.push(proxy);
        self.all[proxy].arrive(now, index, request, fleet);
    }

    fn first_token(&mut self, now: Duration, index: usize) {
        self.all[self.taken_by[index]].first_token(now, index);
    }

    fn finish(&mut self, now: Duration, index: usize, output_tokens: Option<u32>) {
        self.all[self.taken_by[index]].finish(now, index, output_tokens);
    }

    fn next_deadline(&self) -> Duration {
        let delivery = self.under_way.front().map(|(due, ..)| *due);
        let own = self.all.iter().map(Warmpath::next_deadline);
        own.chain(delivery).fold(Duration::MAX, Duration::min)
    }

    fn wake(&mut self, now: Duration, fleet: &Fleet) {
        while let Some((_, sender, bulletin)) = self.under_way.pop_front_if(|(due, ..)| *due <= now)
        {
            for (rank, proxy) in self.all.iter_mut().enumerate() {
                if rank != sender {
                    proxy.shim.hear(sender, bulletin.clone(), now);
                }
            }
        }
        for (rank, proxy) in self.all.iter_mut().enumerate() {
            proxy.wake(now, fleet);
            if let Some(bulletin) = proxy.shim.take_peer_update() {
                self.under_way.push_back((now + self.delay, rank, bulletin));
            }
        }
    }

    fn take_verdicts(&mut self) -> Vec<Verdict> {
        let proxies = self.all.iter_mut();
        proxies.flat_map(Warmpath::take_verdicts).collect()
    }

    fn predicted_cached_tokens(&self) -> u64 {
        self.all.iter().map(Warmpath::predicted_cached_tokens).sum()
    }
}
