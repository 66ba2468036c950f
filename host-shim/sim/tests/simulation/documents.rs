//! Each part of a document takes effect: gates, quotas, roles, buckets, pools and indexers.

use std::time::Duration;

use warmpath_core::config::Config;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Message, Request, Role, Segment, Workload};
use warmpath_sim::{Router, Run, Simulation, fleet_size};

/// A prompt of one segment, with ten tokens of output.
fn request(millis: u64, id: u64, tokens: u32) -> Request {
    Request {
        arrival: Duration::from_millis(millis),
        messages: vec![Message {
            role: Role::User,
            segments: vec![Segment { id, tokens }],
        }],
        output_tokens: 10,
    }
}

/// Runs a whole document on the fleet that it describes.
fn run_with(
    document: &str,
    requests: impl IntoIterator<Item = Request>,
    change: impl FnOnce(&mut Simulation<'_>),
) -> Run {
    let config = Config::parse(document.as_bytes()).unwrap();
    let mut simulation = Simulation::new(vec![EngineConfig::default(); fleet_size(&config)]);
    change(&mut simulation);
    let workload = Workload::new(requests.into_iter().collect());
    let router = Router::Warmpath(Box::new(config));
    simulation.run(&router, &workload).unwrap()
}

fn run(document: &str, requests: impl IntoIterator<Item = Request>) -> Run {
    run_with(document, requests, |_| {})
}

/// One replica behind a gate.
fn gated(kind: &str, params: &str) -> String {
    format!(
        "replicas: [http://a]\nlate_binding: false\nprometheus: {{url: 'http://prometheus', cache_ttl: 100ms}}\n\
         gate: {{gate_type: {kind}, gate_params: {{{params}}}}}"
    )
}

fn served(run: &Run) -> Vec<bool> {
    let samples = run.samples.iter();
    samples.map(|sample| sample.result.is_ok()).collect()
}

fn cached(run: &Run, index: usize) -> u32 {
    run.samples[index].result.as_ref().unwrap().cached.unwrap()
}

#[test]
fn every_example_document_serves_its_requests() {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/configs");
    let mut documents = 0;
    for entry in std::fs::read_dir(examples).unwrap() {
        let path = entry.unwrap().path();
        let document = std::fs::read_to_string(&path).unwrap();
        let run = run(&document, (0..4).map(|id| request(1000 * id, id, 500)));
        assert_eq!(run.report().errors, Default::default(), "{path:?}");
        documents += 1;
    }
    assert!(documents > 0);
}

#[test]
fn a_concurrency_gate_refuses_or_holds_what_exceeds_it() {
    let burst = || (0..3).map(|id| request(0, id, 1000));
    let refusing = run(&gated("local-max-concurrency", "limit: 2"), burst());
    assert_eq!(served(&refusing), [true, true, false]);

    let params = "limit: 2, gating_mode: blocking";
    let holding = run(&gated("local-max-concurrency", params), burst());
    assert_eq!(served(&holding), [true; 3]);
    assert!(holding.prefilled[2] > holding.samples[0].end_to_end);
}

#[test]
fn a_gate_on_engine_load_closes_while_the_engine_has_a_queue() {
    let scrape =
        "url: 'http://a/metrics', metric: 'vllm:num_requests_waiting', max_count_per_pod: 5";
    for (kind, params) in [
        ("saturation", ""),
        ("prometheus-saturation", "pool: p"),
        ("prometheus-budget", "pool: p, max_concurrency: 4"),
        ("prometheus-binary", "model_name: m"),
        ("endpoint-scrape", scrape),
    ] {
        // Each of these is two seconds of prefill. The pause is long enough to be skipped.
        let burst = (0..12).map(|id| request(110 * id, id, 20_000));
        let probes = [request(1500, 20, 100), request(3_600_000, 21, 100)];
        let run = run(&gated(kind, params), burst.chain(probes));
        assert_eq!(served(&run)[12..], [false, true], "{kind}");
        assert_eq!(run.notes, [""; 0], "{kind}");
    }
}

#[test]
fn a_gate_on_a_source_that_is_not_simulated_is_open_and_noted() {
    for (kind, params) in [
        ("redis", "address: 'redis:6379'"),
        ("prometheus-query", "query: up"),
        ("endpoint-scrape", "url: 'http://a/metrics', metric: own"),
    ] {
        let run = run(&gated(kind, params), [request(0, 1, 100)]);
        assert_eq!(served(&run), [true], "{kind}");
        assert!(run.notes[0].contains(&format!("gate {kind} reads a source that is not")));
    }
}

#[test]
fn a_token_quota_refuses_until_its_window_has_passed() {
    for store in ["", ", address: 'redis:6379'"] {
        let params = format!("limit: 2500, window: 10s, gating_mode: blocking{store}");
        let requests = [0, 1, 2, 12].map(|second| request(1000 * second, second, 1000));
        let run = run(&gated("token-quota", &params), requests);
        assert_eq!(served(&run), [true, true, false, true], "{store}");
    }
}

#[test]
fn proxies_share_a_quota_in_redis_and_not_one_in_memory() {
    let admitted = |store: &str| {
        let params = format!("limit: 2500, window: 60s, gating_mode: blocking{store}");
        let requests = (0..20).map(|id| request(100 * id, id, 1000));
        let run = run_with(&gated("token-quota", &params), requests, |simulation| {
            simulation.proxies = 2;
        });
        20 - run.report().failed()
    };
    assert_eq!([admitted(", address: 'redis:6379'"), admitted("")], [2, 4]);
}

#[test]
fn a_long_prompt_is_prefilled_on_one_replica_and_decoded_on_another() {
    let document = "non_cached_tokens: 1000\nreplicas:\n\
        - {url: 'http://a', role: prefill}\n- {url: 'http://b', role: decode}";
    let run = run(document, [request(0, 1, 5000), request(5000, 2, 100)]);
    assert_eq!(run.replicas, [Some(1); 2]);
    assert_eq!(run.prefillers, [Some(0), None]);
    // About half a second of prefill, which the decoding replica does not repeat.
    assert!((0.45..0.6).contains(&run.prefilled[0]), "{run:?}");
}

#[test]
fn copies_of_a_replica_join_its_bucket() {
    for large in ["large", "'http://b'"] {
        let document = format!(
            "policy: round-robin\n\
             replicas: [{{id: small, url: 'http://a'}}, {{id: large, url: 'http://b'}}]\nbuckets:\n\
             - {{id: short, max_input_tokens: 500, plain: {{engines: [small]}}}}\n\
             - {{id: long, min_input_tokens: 501, plain: {{engines: [{large}]}}}}"
        );
        for (tokens, expected) in [(100, [0, 2]), (1000, [1, 3])] {
            let requests = (0..8).map(|id| request(1000 * id, id, tokens));
            let mut run = run_with(&document, requests, |simulation| {
                simulation.engines = vec![EngineConfig::default(); 4];
            });
            run.replicas.sort();
            run.replicas.dedup();
            assert_eq!(run.replicas, expected.map(Some), "{large}");
        }
    }
}

#[test]
fn each_rank_is_an_engine_and_a_discovered_pool_has_eight() {
    let document = "pools:\n- {name: a, replicas: [http://a, http://b], data_parallel_size: 3}\n\
        - {name: b, discovery: api}";
    assert_eq!(fleet_size(&Config::parse(document.as_bytes()).unwrap()), 14);
}

#[test]
fn a_request_goes_to_the_pool_of_its_model_or_route() {
    let document = "pools:\n- {name: a, replicas: [http://a], models: [small]}\n\
        - {name: b, replicas: [http://b], models: [large]}\n\
        - {name: c, replicas: [http://c], routes: [/paid/]}";
    let requests = || [(0, 1), (1, 2), (2, 1)].map(|(second, id)| request(1000 * second, id, 100));
    let by_model = run_with(document, requests(), |simulation| {
        simulation.models = vec!["large".into(), "small".into()];
    });
    assert_eq!(by_model.replicas, [1, 0, 1].map(Some));
    assert_eq!(by_model.notes.len(), 1);
    assert!(by_model.notes[0].starts_with("pool c: no request"));

    let by_route = run_with(document, requests(), |simulation| {
        simulation.routes = vec!["/paid/v1/completions".into()];
    });
    assert_eq!(by_route.replicas, [Some(2); 3]);
}

#[test]
fn an_indexer_finds_a_prefix_that_another_proxy_placed() {
    let hits = |params: &str| {
        let document = format!("discovery: api\npolicy: cache-aware\npolicy_params: {{{params}}}");
        let requests = (0..12).map(|second| request(1000 * second, 1, 4001));
        let run = run_with(&document, requests, |simulation| simulation.proxies = 8);
        (0..12).filter(|index| cached(&run, *index) > 0).count()
    };
    assert_eq!(hits("indexer: {endpoint: 'http://indexer:1'}"), 11);
    assert!(hits("") < 11);
}
