//! Policy files, queues and waiters in few words.

use std::time::Duration;

use serde::de::DeserializeOwned;
use warmpath_core::Time;
use warmpath_core::config::classes::Classes;
use warmpath_core::config::parse_document;

pub type Queue<K = char> = warmpath_control::queue::Queue<K, u8>;
pub type Waiter = warmpath_control::queue::Waiter<u8>;

pub const FILE: &str = "
default_policy_family: chat
uncached_isl_buckets: [{min_tokens: 0, bucket: warm}, {min_tokens: 2000, bucket: cold}]
policy_classes:
  - {name: chat-warm, policy_family: chat, cache_bucket: warm, quantum: 3000,
     queue_policy: wspt, prefill_busy_threshold_frac: 2.0}
  - {name: chat-cold, policy_family: chat, cache_bucket: cold, quantum: 1000,
     prefill_busy_threshold: 6000, prefill_busy_threshold_frac: 1.5,
     uncached_token_queue_limit_per_worker: 5000}
  - {name: probe, quantum: 1, prefill_busy_threshold: 0, request_queue_limit_per_worker: 0}
models:
  tiny:
    default_policy_family: any
    uncached_isl_buckets: [{min_tokens: 0, bucket: all}]
    policy_classes: [{name: tiny-all, policy_family: any, cache_bucket: all, quantum: 1}]
";

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let document = parse_document(text.as_bytes()).unwrap();
    serde_path_to_error::deserialize(document).map_err(|error| error.to_string())
}

/// A file with one class for each of `settings`.
pub fn file(settings: &[impl AsRef<str>]) -> String {
    let classes = settings.iter().enumerate().map(|(index, settings)| {
        let settings = settings.as_ref();
        format!("\n- {{name: c{index}, policy_family: f{index}, cache_bucket: b, {settings}}}")
    });
    format!(
        "default_policy_family: f0\n\
         uncached_isl_buckets: [{{min_tokens: 0, bucket: b}}]\n\
         policy_classes:{}",
        classes.collect::<String>()
    )
}

pub fn queue<K: Copy + Ord + std::hash::Hash>(settings: &[impl AsRef<str>]) -> Queue<K> {
    Queue::new(&parse::<Classes>(&file(settings)).unwrap().profiles()[0])
}

pub fn at(seconds: u64) -> Time {
    Time::after_origin(Duration::from_secs(seconds))
}

pub fn waiter(class: u16, raw: u32, cached: u32) -> Waiter {
    Waiter {
        class,
        raw,
        cached,
        ..Waiter::default()
    }
}

/// The keys of all waiters, as they are popped at `now`.
pub fn drain(queue: &mut Queue, now: Time) -> String {
    std::iter::from_fn(|| queue.pop(now, |_, _, _| true))
        .map(|(key, _)| key)
        .collect()
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
