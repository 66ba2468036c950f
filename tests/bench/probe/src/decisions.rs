//! A router with a full index, and conversations of two turns.

use std::collections::VecDeque;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use warmpath_core::config::Config;
use warmpath_core::inspect::BLOCK_WEIGHT;
use warmpath_core::model::messages::{Member, Membership, ToFilterKind};
use warmpath_core::model::{Block, Size};
use warmpath_core::shared::store::Store;
use warmpath_core::{Delivery, End, Outcome, Request, Rng, Router, Time};

/// Each turn adds this many blocks, which is about 2,000 tokens.
const TURN_BLOCKS: usize = 32;
const TOKENS_PER_BLOCK: u64 = 64;
const SYSTEM_PROMPTS: u64 = 4;
/// How many other conversations begin between a conversation's turns.
const PAUSE: usize = 100;
/// The caches turn over this often first, so that the index also holds what they have evicted.
const OVERFILL: usize = 2;
const ROUND_REQUESTS: usize = 1000;
/// Each replica gets a request this often.
const REPLICA_INTERVAL: Duration = Duration::from_secs(5);
/// As long as a turn takes to prefill.
const ANSWER_TIME: Duration = Duration::from_millis(200);

/// A pool and its requests.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    /// The size of the pool.
    pub replicas: u32,
    /// The blocks that its caches hold in all, which are filled first.
    pub blocks: u64,
    /// The length of a system prompt, which every replica comes to hold.
    pub system_blocks: usize,
}

pub fn measure(traffic: Traffic, store: impl Store + 'static, clock: fn() -> Duration) -> f64 {
    let config = Config::parse(b"replicas: ['http://unused']").expect("the document is valid");
    let member = |slot| Member {
        slot,
        generation: 1,
        reachable: true,
        serves_any_model: true,
        cache_tokens: traffic.blocks * TOKENS_PER_BLOCK / u64::from(traffic.replicas),
        ..Member::default()
    };
    let membership = Membership {
        pool: config.pools[0].name.clone(),
        version: 1,
        members: (0..traffic.replicas).map(member).collect(),
        ..Membership::default()
    };
    let mut now = Time::default();
    let mut router = Router::new(&config, store, 1, now);
    router.receive(ToFilterKind::Membership(membership), now);

    let mut requests = (0..).zip(conversations(traffic.system_blocks));
    let mut running = VecDeque::new();
    let mut round = || {
        let requests = Vec::from_iter(requests.by_ref().take(ROUND_REQUESTS));
        let started = clock();
        for (id, request) in requests {
            now = now + REPLICA_INTERVAL / traffic.replicas;
            while let Some((due, id)) = running.pop_front_if(|(due, _)| *due <= now) {
                router.in_flight(id).unwrap().first_token(due);
                router.close(
                    id,
                    End::Answered {
                        output_tokens: Some(1),
                    },
                    due,
                );
            }
            match router.route(id, request, &|_| None, now) {
                Outcome::Forward(_) => running.push_back((now + ANSWER_TIME, id)),
                // One in fifty finds its replica busy, and there is no shim.
                _ => router.close(id, End::Cancelled, now),
            }
        }
        let elapsed = clock() - started;
        router.take_report(now);
        elapsed.as_nanos() as f64 / ROUND_REQUESTS as f64
    };
    for _ in 0..(OVERFILL * traffic.blocks as usize / TURN_BLOCKS).div_ceil(ROUND_REQUESTS) {
        round();
    }
    let nanos = crate::median_of(round);

    router.greet(now);
    let pages = router
        .take_report(now)
        .pools
        .into_values()
        .flat_map(|pool| pool.pages);
    let indexed = pages
        .flat_map(|page| page.replicas)
        .map(|load| load.indexed_tokens)
        .sum::<u64>()
        / TOKENS_PER_BLOCK;
    assert!(
        indexed >= traffic.blocks / 100 * 99,
        "only {indexed} blocks are indexed"
    );
    nanos
}

fn conversations(system_blocks: usize) -> impl Iterator<Item = Request> {
    let mut rng = Rng::seed_from_u64(1);
    let mut paused = VecDeque::new();
    let prompts = std::iter::repeat_with(move || {
        let mut system = Rng::seed_from_u64(2 + rng.random_range(0..SYSTEM_PROMPTS));
        let mut whole = Vec::from_iter((0..system_blocks).map(|_| system.random::<u64>()));
        whole.extend((0..2 * TURN_BLOCKS).map(|_| rng.random::<u64>()));
        let opening = whole[..system_blocks + TURN_BLOCKS].to_vec();
        paused.push_back(whole);
        let follow_up = if paused.len() > PAUSE {
            paused.pop_front()
        } else {
            None
        };
        [opening].into_iter().chain(follow_up)
    });
    prompts.flatten().map(|hashes| {
        let mut request = Request::default();
        request.prompt.size = Size {
            text_bytes: hashes.len() as u32 * BLOCK_WEIGHT,
            ..Size::default()
        };
        request.prompt.blocks = hashes
            .into_iter()
            .zip(1..)
            .map(|(hash, count)| Block {
                hash,
                end: count * BLOCK_WEIGHT,
            })
            .collect();
        request.delivery = Delivery::Stream;
        request
    })
}
