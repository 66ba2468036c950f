//! The policy `kv-cost`.

use rand::SeedableRng;
use serde::de::DeserializeOwned;
use warmpath_core::config::parse_document;
use warmpath_core::policy::{Candidate, KvCost, Policy};
use warmpath_core::{Request, Rng};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let document = parse_document(text.as_bytes()).unwrap();
    serde_path_to_error::deserialize(document).map_err(|error| error.to_string())
}

/// A prompt of 100 blocks, a replica that is warm but loaded, and one that has offloaded a part.
fn scene() -> (Request, [Candidate; 2]) {
    let mut request = Request::default();
    request.tokens = 1600;
    let [mut warm, mut offloaded] = [Candidate::default(); 2];
    warm.cached_tokens = 80 * 16;
    warm.active_prefill_tokens = 640;
    warm.pinned_tokens = 50 * 16;
    warm.requests = 2;
    offloaded.host_tokens = 40 * 16;
    offloaded.pinned_tokens = 30 * 16;
    (request, [warm, offloaded])
}

fn costs(settings: &str) -> Vec<f64> {
    let (request, candidates) = scene();
    parse::<KvCost>(settings)
        .unwrap()
        .costs(&request, &candidates)
}

/// How many of 1,000 picks go to the first replica.
fn first_wins(settings: &str) -> usize {
    let (request, candidates) = scene();
    let policy: KvCost = parse(settings).unwrap();
    let rng = &mut Rng::seed_from_u64(1);
    (0..1000)
        .filter(|_| policy.pick(&request, &candidates, rng).0 == 0)
        .count()
}

#[test]
fn example_14_the_lowest_cost_wins() {
    assert_eq!((costs(""), first_wins("")), (vec![210.0, 200.0], 0));
    assert_eq!(1600 - KvCost::default().overlap(&scene().1[1]), 1120);
    assert_eq!(costs("prefill_load_scale: 3"), [330.0, 340.0]);
    assert_eq!(first_wins("prefill_load_scale: 3"), 1000);
    assert_eq!(costs("overlap_score_credit_decay: 2.5"), [250.0, 200.0]);
}

#[test]
fn each_setting_moves_its_own_term() {
    assert_eq!(costs("router_track_prefill_tokens: false"), [150.0, 130.0]);
    assert_eq!(costs("decode_active_request_weight: 5"), [220.0, 200.0]);
    assert_eq!(costs("overlap_score_credit: 9"), [150.0, 200.0]);
    assert_eq!(costs("block_size: 32"), [105.0, 100.0]);
}

#[test]
fn a_popular_prefix_is_pinned_once() {
    let (mut request, candidates) = scene();
    request.popular_tokens = 20 * 16;
    assert_eq!(
        KvCost::default().costs(&request, &candidates),
        [190.0, 200.0]
    );
}

#[test]
fn ties_and_temperature_spread_the_picks() {
    assert!((450..550).contains(&first_wins("overlap_score_credit: 1.125")));
    // The dearer of two has the odds 1 : e.
    assert!((225..315).contains(&first_wins("router_temperature: 1")));
}

#[test]
fn a_bad_setting_is_named() {
    for setting in ["block_size: 0", "router_temperature: -1", "temperature: 1"] {
        let (key, _) = setting.split_once(' ').unwrap();
        assert!(parse::<KvCost>(setting).unwrap_err().starts_with(key));
    }
}
