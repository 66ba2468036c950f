//! SGLang's `/v1/loads`, which says more of its queue than its metrics do.

use serde::Deserialize;
use warmpath_core::model::messages::FullLoad;

/// One rank's entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct RankLoad {
    /// The data-parallel rank.
    #[serde(default)]
    pub dp_rank: u32,
    /// Requests in prefill or decoding.
    pub num_running_reqs: u64,
    /// Requests that have not started.
    pub num_waiting_reqs: u64,
    num_waiting_uncached_tokens: Option<u64>,
    num_used_tokens: Option<u64>,
    num_total_tokens: Option<u64>,
    max_total_num_tokens: Option<u64>,
    max_running_requests: Option<u64>,
    total_prefill_uncached_tokens: Option<u64>,
    total_prefill_busy_us: Option<u64>,
}

/// `None` if `text` is no list of loads.
pub fn parse(text: &str) -> Option<Vec<RankLoad>> {
    #[derive(Deserialize)]
    struct Answer {
        loads: Vec<RankLoad>,
    }
    serde_json::from_str(text)
        .ok()
        .map(|answer: Answer| answer.loads)
}

/// A figure that changes with each step of `ranks`, if they give one.
pub fn pulse(ranks: &[RankLoad]) -> Option<f64> {
    let of_rank = |rank: &RankLoad| {
        let prefilled = rank.total_prefill_uncached_tokens.unwrap_or(0);
        Some(rank.num_used_tokens? as f64 + prefilled as f64)
    };
    ranks
        .iter()
        .map(of_rank)
        .reduce(|sum, rank| Some(sum? + rank?))?
}

/// The sum over `ranks`, if each gives all of it. Their speeds are those since `before`.
pub fn full(ranks: &[RankLoad], before: &[RankLoad]) -> Option<FullLoad> {
    let sum = |figure: fn(&RankLoad) -> Option<u64>| {
        ranks
            .iter()
            .try_fold(0_u64, |sum, rank| Some(sum.saturating_add(figure(rank)?)))
    };
    let has_capacity = |rank: &RankLoad| {
        rank.max_running_requests > Some(0) && rank.max_total_num_tokens > Some(0)
    };
    let waiting_uncached_tokens = sum(|rank| rank.num_waiting_uncached_tokens)?;
    let speed = |rank: &RankLoad| {
        let before = before
            .iter()
            .find(|before| before.dp_rank == rank.dp_rank)?;
        let growth = |figure: fn(&RankLoad) -> Option<u64>| {
            figure(rank)?
                .checked_sub(figure(before)?)
                .filter(|growth| *growth > 0)
        };
        Some(
            growth(|load| load.total_prefill_uncached_tokens)? as f64
                / growth(|load| load.total_prefill_busy_us)? as f64,
        )
    };
    let tokens_per_micro: Option<f64> = ranks.iter().map(speed).sum();
    (!ranks.is_empty() && ranks.iter().all(has_capacity)).then_some(FullLoad {
        waiting_uncached_tokens,
        used_tokens: sum(|rank| rank.num_used_tokens)?,
        total_tokens: sum(|rank| rank.num_total_tokens)?,
        capacity_tokens: sum(|rank| rank.max_total_num_tokens)?,
        queue_millis: tokens_per_micro.map(|speed| waiting_uncached_tokens as f64 / speed / 1000.0),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn ranks(prefilled: [u64; 2], capacity: u64) -> Vec<RankLoad> {
        let rank = |rank: usize| {
            json!({
                "dp_rank": rank, "num_running_reqs": 1, "num_waiting_reqs": 2, "num_waiting_uncached_tokens": 1500,
                "num_used_tokens": 10, "num_total_tokens": 20, "max_total_num_tokens": capacity, "max_running_requests": 8,
                "total_prefill_uncached_tokens": prefilled[rank], "total_prefill_busy_us": 100 * prefilled[rank],
            })
        };
        parse(&json!({"loads": [rank(0), rank(1)]}).to_string()).unwrap()
    }

    #[test]
    fn queue_time_needs_both_counters_to_grow_on_every_rank() {
        let before = ranks([100, 100], 50);
        let queue = |now| full(&ranks(now, 50), &before).unwrap().queue_millis;
        assert_eq!(
            [queue([200, 900]), queue([200, 100]), queue([200, 0])],
            [Some(150.0), None, None]
        );
        assert_eq!(full(&ranks([200, 900], 0), &before), None);
    }
}
