//! What the prefix index predicts, compared with what an engine's cache would hold.

use proptest::prelude::*;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{CACHE_TOKENS, Rig, RigExt, prompt, seeded};

const BLOCK: u32 = 64;

proptest! {
    #![proptest_config(seeded(48))]

    /// Few names make prompts branch off each other at every depth.
    #[test]
    fn with_room_for_all_it_knows_the_longest_shared_prefix(prompts in prop::collection::vec(prop::collection::vec(0..2u32, 1..9), 1..25)) {
        let mut rig = Rig::with_policy("eta", 1);
        for (index, blocks) in prompts.iter().enumerate() {
            let shared = |earlier: &Vec<u32>| earlier.iter().zip(blocks).take_while(|(a, b)| a == b).count();
            let longest = prompts[..index].iter().map(shared).max().unwrap_or(0);
            let parts: Vec<_> = blocks.iter().map(|name| (*name, BLOCK)).collect();
            prop_assert_eq!(rig.cached(prompt(&parts)), longest as u64 * u64::from(BLOCK));
        }
    }
}

#[test]
fn the_second_request_of_a_cold_burst_follows_the_first() {
    let mut rig = Rig::with_policy("eta", 4);
    let first = rig.send(prompt(&[(1, 6400), (2, 64)]));
    let second = rig.send(prompt(&[(1, 6400), (3, 64)]));
    assert_ne!(first.worker, second.worker);
    assert_eq!(first.slot, second.slot);
}

#[test]
fn a_prompt_of_many_runs_matches_whole() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.serve(prompt(&[(1, 1100 * BLOCK)]));
    assert_eq!(rig.cached(prompt(&[(1, 1200 * BLOCK)])), 1100 * 64);
    assert_eq!(rig.cached(prompt(&[(1, 1200 * BLOCK)])), 1200 * 64);
}

#[test]
fn the_least_recently_used_prompt_goes_first_and_tail_first() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.serve(prompt(&[(1, 32_000)]));
    rig.serve(prompt(&[(2, 32_000)]));
    rig.serve(prompt(&[(1, 32_000)]));
    rig.serve(prompt(&[(3, 48_000)]));
    assert_eq!(rig.loads()[&0].indexed_tokens, CACHE_TOKENS);
    assert_eq!(rig.cached(prompt(&[(1, 32_000)])), 32_000);
    assert_eq!(rig.cached(prompt(&[(2, 32_000)])), 20_000);
}

#[test]
fn a_busy_opening_does_not_keep_an_old_conversation_alive() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.serve(prompt(&[(1, 640), (2, 6400)]));
    for other in 3..20 {
        rig.serve(prompt(&[(1, 640), (other, 6400)]));
    }
    assert_eq!(rig.cached(prompt(&[(1, 640), (2, 6400)])), 640);
}

#[test]
fn repeating_a_prompt_evicts_nothing() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.serve(prompt(&[(1, 6400)]));
    for _ in 0..40 {
        rig.serve(prompt(&[(2, 6400)]));
    }
    assert_eq!(rig.cached(prompt(&[(1, 6400)])), 6400);
}

#[test]
fn a_long_answer_keeps_its_prompt_cached() {
    let mut rig = Rig::with_policy("eta", 1);
    let long = rig.send(prompt(&[(1, 6400)]));
    for other in 2..6 {
        rig.serve(prompt(&[(other, 32_000)]));
    }
    rig.finish(long);
    assert_eq!(rig.cached(prompt(&[(1, 6400)])), 6400);
}

#[test]
fn a_prompt_that_cannot_fit_evicts_nothing() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.serve(prompt(&[(1, 6400)]));
    rig.serve(prompt(&[(2, CACHE_TOKENS as u32 + 1)]));
    assert_eq!(rig.cached(prompt(&[(1, 6400)])), 6400);
}

#[test]
fn a_restart_forgets_everything() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.serve(prompt(&[(1, 6400)]));
    rig.publish(|members| members[0].cache_epoch += 1);
    assert_eq!(rig.cached(prompt(&[(1, 6400)])), 0);
    assert_eq!(rig.cached(prompt(&[(1, 6400)])), 6400);
}

#[test]
fn memory_stays_flat_under_endless_distinct_prompts() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.publish(|members| members[0].cache_tokens = 100);
    let mut size_after = |prompts: std::ops::Range<u32>| {
        for name in prompts {
            rig.serve(prompt(&[(name, 2)]));
        }
        rig.store.bytes()
    };
    // By then nearly every shard has been written.
    let early = size_after(0..24_000);
    assert!(size_after(24_000..48_000) < early + early / 10);
}
