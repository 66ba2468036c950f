//! What Warmpath could not learn from a pool's engines, and assumes instead.

use std::collections::BTreeMap;

use warmpath_core::inspect::tokens::BYTES_PER_TOKEN;

use crate::pool::Pool;
use crate::replica::Replica;

/// So many prompts should have been enough to learn the size of a model's tokens.
const ENOUGH_PROMPTS: u64 = 100;
/// The most replicas that one line names.
const MAX_NAMED: usize = 3;

/// The keys of a replica's entry in `/state` whose values are assumed.
pub fn of_replica(replica: &Replica) -> Vec<&'static str> {
    let figures = [
        ("cache_tokens", is_cache_known(replica)),
        ("prefill_tokens_per_second", replica.booked.is_rate_measured),
    ];
    let unknown = figures.into_iter().filter(|(_, is_known)| !is_known);
    unknown.map(|(key, _)| key).collect()
}

fn is_cache_known(replica: &Replica) -> bool {
    replica.config.cache_tokens.is_some()
        || (replica.known_cache_tokens().is_some() && !replica.profile.may_cache_more)
}

/// One line for each thing that is unknown, with what to do about it.
pub fn of_pool(pool: &Pool) -> Vec<String> {
    let mut unknown = BTreeMap::<String, Vec<&Replica>>::new();
    let mut prompts = BTreeMap::<&String, u64>::new();
    for replica in pool.replicas.present().filter(|it| it.is_reachable()) {
        let mut add = |line| unknown.entry(line).or_default().push(replica);
        if !is_cache_known(replica) {
            let assumed = replica.cache_tokens();
            add(format!(
                "the size of the cache is unknown, so {assumed} tokens are assumed; set cache_tokens"
            ));
        }
        replica.unread.iter().cloned().for_each(add);
        for model in replica.models().unwrap_or_default().iter().take(1) {
            *prompts.entry(model).or_default() += replica.traffic().requests;
        }
    }
    prompts
        .retain(|model, count| *count >= ENOUGH_PROMPTS && pool.bytes_per_token(model).is_none());
    let of_models = prompts.into_keys().map(|model| {
        format!("the size of a token of {model} is unknown, so {BYTES_PER_TOKEN} bytes are assumed; no reply to a long prompt has reported its usage")
    });
    let of_replicas = unknown.into_iter();
    let of_replicas = of_replicas.map(|(line, replicas)| format!("{}: {line}", names(&replicas)));
    of_replicas.chain(of_models).collect()
}

/// As in `a, b, c and 7 more`.
pub fn names(replicas: &[&Replica]) -> String {
    let named = replicas.iter().take(MAX_NAMED).map(|it| it.name());
    let named = Vec::from_iter(named).join(", ");
    match replicas.len().saturating_sub(MAX_NAMED) {
        0 => named,
        rest => format!("{named} and {rest} more"),
    }
}
