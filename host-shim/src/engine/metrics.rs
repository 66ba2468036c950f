//! The few figures that routing needs from an engine's metrics, under each engine's names.

use std::collections::BTreeMap;

use warmpath_control::engine::Metrics;
use warmpath_core::model::messages::Engine;

use crate::engine::exposition::{self, Sample};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Figure {
    Running,
    Waiting,
    CacheUsage,
    CacheConfig,
    CacheTokens,
    FirstTokens,
    FinishedRequests,
    PromptTokens,
    QueriedTokens,
    CachedTokens,
    Started,
    Pulse,
    Finished,
    Awake,
    Blocks,
    BlockTokens,
    Adapters,
}

fn figure(name: &str) -> Option<Figure> {
    Some(match name {
        "vllm:num_requests_running"
        | "sglang:num_running_reqs"
        | "llamacpp:requests_processing"
        | "trtllm_num_requests_running" => Figure::Running,
        "vllm:num_requests_waiting"
        | "sglang:num_queue_reqs"
        | "llamacpp:requests_deferred"
        | "trtllm_num_requests_waiting" => Figure::Waiting,
        "vllm:kv_cache_usage_perc"
        | "vllm:gpu_cache_usage_perc"
        | "sglang:token_usage"
        | "trtllm_kv_cache_utilization" => Figure::CacheUsage,
        "trtllm_kv_cache_max_blocks" => Figure::Blocks,
        "trtllm_kv_cache_tokens_per_block" => Figure::BlockTokens,
        "trtllm_request_success_total" => Figure::Finished,
        "vllm:engine_sleep_state" => Figure::Awake,
        "vllm:cache_config_info" | "sglang:cache_config_info" => Figure::CacheConfig,
        "sglang:max_total_num_tokens" => Figure::CacheTokens,
        "vllm:time_to_first_token_seconds_count" | "sglang:time_to_first_token_seconds_count" => {
            Figure::FirstTokens
        }
        "sglang:num_requests_total" => Figure::FinishedRequests,
        "vllm:prompt_tokens_total" | "sglang:prompt_tokens_total" => Figure::PromptTokens,
        "vllm:prefix_cache_queries_total" => Figure::QueriedTokens,
        "vllm:prefix_cache_hits_total" | "sglang:cached_tokens_total" => Figure::CachedTokens,
        "vllm:generation_tokens_total"
        | "vllm:iteration_tokens_total_count"
        | "sglang:gen_throughput"
        | "sglang:generation_tokens_total"
        | "sglang:realtime_tokens_total"
        | "llamacpp:n_decode_total"
        | "llamacpp:prompt_tokens_total"
        | "llamacpp:tokens_predicted_total" => Figure::Pulse,
        "vllm:lora_requests_info" => Figure::Adapters,
        "process_start_time_seconds" => Figure::Started,
        _ => return None,
    })
}

fn engine_of(name: &str) -> Option<Engine> {
    Some(match name.split([':', '_']).next()? {
        "vllm" => Engine::Vllm,
        "sglang" => Engine::Sglang,
        "llamacpp" => Engine::LlamaCpp,
        "trtllm" => Engine::TensorRtLlm,
        _ => return None,
    })
}

/// Reads a Prometheus text. `None` if it holds no engine's figures.
pub fn parse(text: &str) -> Option<Metrics> {
    let mut series = Series::default();
    let mut lora = Lora::default();
    let mut engine = None;
    for sample in exposition::samples(text, |name| figure(name).is_some()).flatten() {
        engine = engine.or_else(|| engine_of(&sample.name));
        match figure(&sample.name) {
            Some(Figure::Adapters) => lora.add(&sample),
            Some(figure) => series.add(figure, &sample),
            None => {}
        }
    }
    if series.0.is_empty() {
        return None;
    }
    let labels = series
        .0
        .get(&Figure::Running)
        .into_iter()
        .flat_map(BTreeMap::keys);
    let ranks = super::profile::several(labels.filter_map(|rank| rank.parse().ok())).into_iter();
    let ranks = ranks.map(|rank| (rank, summarise(&series.of_rank(&rank.to_string()), &lora)));
    Some(Metrics {
        engine: engine.unwrap_or_default(),
        ranks: ranks.collect(),
        ..summarise(&series, &lora)
    })
}

fn summarise(series: &Series, lora: &Lora) -> Metrics {
    let count = |figure| series.sum(figure).unwrap_or(0.0) as u64;
    let cache_tokens = series
        .sum(Figure::CacheConfig)
        .or(series.sum(Figure::CacheTokens))
        .or_else(|| Some(series.sum(Figure::Blocks)? * series.mean(Figure::BlockTokens)?));
    // SGLang counts a prompt's tokens when its request finishes, vLLM at its first token.
    let prompts = series
        .sum(Figure::FinishedRequests)
        .or(series.sum(Figure::FirstTokens));
    Metrics {
        running: count(Figure::Running),
        waiting: count(Figure::Waiting),
        cache_usage: series.mean(Figure::CacheUsage).unwrap_or(0.0).min(1.0),
        cache_tokens: cache_tokens
            .map(|tokens| tokens as u64)
            .filter(|tokens| *tokens > 0),
        prompts: prompts.unwrap_or(0.0) as u64,
        prompt_tokens: count(Figure::PromptTokens),
        // SGLang looks every prompt up, and does not count that apart.
        queried_tokens: series
            .sum(Figure::QueriedTokens)
            .map_or(count(Figure::PromptTokens), |tokens| tokens as u64),
        cached_tokens: count(Figure::CachedTokens),
        started: series.mean(Figure::Started),
        pulse: series.sum(Figure::Pulse),
        finished: count(Figure::Finished),
        is_asleep: series.mean(Figure::Awake).is_some_and(|awake| awake < 1.0),
        adapters: lora.adapters.clone(),
        max_lora: lora.limit,
        ..Metrics::default()
    }
}

/// vLLM keeps a series for every set of adapters that it has run, with the time as its value.
#[derive(Default)]
struct Lora {
    as_of: f64,
    adapters: Vec<String>,
    limit: Option<u32>,
}

impl Lora {
    fn add(&mut self, sample: &Sample) {
        if sample.value >= self.as_of {
            let lists = ["running_lora_adapters", "waiting_lora_adapters"];
            let names = lists
                .into_iter()
                .filter_map(|list| sample.label(list))
                .flat_map(|list| list.split(','));
            *self = Self {
                as_of: sample.value,
                adapters: names
                    .map(str::trim)
                    .filter(|name| !name.is_empty())
                    .map(Into::into)
                    .collect(),
                limit: sample
                    .label("max_lora")
                    .and_then(|limit| limit.parse().ok())
                    .filter(|limit| *limit > 0),
            };
        }
    }
}

/// Each figure's value on each data-parallel rank.
#[derive(Default)]
struct Series(BTreeMap<Figure, BTreeMap<String, f64>>);

impl Series {
    fn add(&mut self, figure: Figure, sample: &Sample) {
        let label = |name| sample.label(name);
        let number = |name| label(name)?.parse::<f64>().ok();
        let value = match figure {
            Figure::CacheConfig => number("kv_cache_size_tokens")
                .or_else(|| Some(number("block_size")? * number("num_gpu_blocks")?))
                .or_else(|| Some(number("page_size")? * number("num_pages")?)),
            Figure::Awake if label("sleep_state") != Some("awake") => None,
            _ => Some(sample.value),
        };
        let Some(value) = value.filter(|value| value.is_finite() && *value >= 0.0) else {
            return;
        };
        let rank = label("engine").or(label("dp_rank")).unwrap_or_default();
        let known = self
            .0
            .entry(figure)
            .or_default()
            .entry(rank.into())
            .or_default();
        *known = match figure {
            Figure::FirstTokens
            | Figure::FinishedRequests
            | Figure::PromptTokens
            | Figure::QueriedTokens
            | Figure::CachedTokens
            | Figure::Finished
            | Figure::Pulse => *known + value,
            // Tensor-parallel ranks each repeat their group's gauges.
            _ => known.max(value),
        };
    }

    /// A figure that names no rank is taken to be each one's.
    fn of_rank(&self, rank: &str) -> Self {
        let figures = self.0.iter().filter_map(|(figure, ranks)| {
            let value = ranks.get(rank).or(ranks.get(""))?;
            Some((*figure, BTreeMap::from([(String::new(), *value)])))
        });
        Self(figures.collect())
    }

    fn sum(&self, figure: Figure) -> Option<f64> {
        self.0.get(&figure).map(|ranks| ranks.values().sum())
    }

    fn mean(&self, figure: Figure) -> Option<f64> {
        Some(self.sum(figure)? / self.0.get(&figure)?.len() as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_series_names_the_adapters() {
        let text = r#"vllm:num_requests_running 2
vllm:lora_requests_info{max_lora="2",running_lora_adapters="a,b",waiting_lora_adapters="c"} 1.7e9
vllm:lora_requests_info{max_lora="2",running_lora_adapters="old",waiting_lora_adapters=""} 1.6e9
"#;
        let metrics = parse(text).unwrap();
        assert_eq!(
            (metrics.adapters.concat(), metrics.max_lora),
            ("abc".into(), Some(2))
        );
    }

    #[test]
    fn reads_a_recorded_vllm_scrape() {
        let expected = Metrics {
            engine: Engine::Vllm,
            cache_tokens: Some(2560),
            prompts: 27,
            prompt_tokens: 14678,
            queried_tokens: 14678,
            cached_tokens: 5856,
            started: Some(1_798_184_603.23),
            pulse: Some(520.0),
            ..Metrics::default()
        };
        assert_eq!(
            parse(include_str!(
                "../../../tests/fixtures/vllm-metrics-idle.txt"
            )),
            Some(expected)
        );
    }

    #[test]
    fn waiting_by_reason_is_not_counted_again() {
        let metrics = parse(include_str!(
            "../../../tests/fixtures/vllm-metrics-busy.txt"
        ))
        .unwrap();
        assert_eq!((metrics.running, metrics.waiting), (2, 2));
        assert!((metrics.cache_usage - 0.734).abs() < 0.001);
    }

    #[test]
    fn data_parallel_ranks_add_up_and_tensor_parallel_ranks_do_not() {
        let text = r#"sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 3.0
sglang:num_running_reqs{dp_rank="0",tp_rank="1"} 3.0
sglang:num_running_reqs{dp_rank="1",tp_rank="2"} 4.0
sglang:token_usage{dp_rank="0"} 0.25
sglang:token_usage{dp_rank="1"} 0.75
sglang:max_total_num_tokens{dp_rank="0"} 1e+05
sglang:max_total_num_tokens{dp_rank="1"} 1e+05"#;
        let metrics = parse(text).unwrap();
        assert_eq!(
            (metrics.running, metrics.cache_usage, metrics.cache_tokens),
            (7, 0.5, Some(200_000))
        );
    }

    #[test]
    fn capacity_falls_back_to_blocks_or_pages() {
        for line in [
            r#"vllm:cache_config_info{block_size="16",kv_cache_size_tokens="None",skip="['a', 'b']",num_gpu_blocks="100"} 1.0"#,
            "sglang:cache_config_info{num_pages=\"25\",page_size=\"64\"} 1\r\n",
        ] {
            assert_eq!(parse(line).unwrap().cache_tokens, Some(1600), "{line}");
        }
    }

    #[test]
    fn each_rank_sleeps_by_itself() {
        let text = r#"vllm:num_requests_running{engine="0"} 0
vllm:num_requests_running{engine="1"} 0
vllm:engine_sleep_state{engine="0",sleep_state="awake"} 1.0
vllm:engine_sleep_state{engine="0",sleep_state="discard_all"} 0.0
vllm:engine_sleep_state{engine="1",sleep_state="awake"} 0.0
vllm:engine_sleep_state{engine="1",sleep_state="weights_offloaded"} 1.0"#;
        let ranks = parse(text).unwrap().ranks;
        assert_eq!((ranks[&0].is_asleep, ranks[&1].is_asleep), (false, true));
    }

    #[test]
    fn any_valid_spelling_is_read() {
        let text = "  vllm:num_requests_running {a=\"1\", b=\"2\",}\t3 1700000000000";
        assert_eq!(parse(text).unwrap().running, 3);
    }

    #[test]
    fn nonsense_is_no_reading() {
        for text in [
            "",
            "<html>",
            "vllm:num_requests_running NaN",
            "vllm:num_requests_running{ 1",
            "vllm:num_requests_waiting -1",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
