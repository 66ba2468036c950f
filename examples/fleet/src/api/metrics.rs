//! `/metrics`, spelled as the engines' Python client spells it.

use std::fmt::Write;

use axum::{
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};

use super::Shared;
use crate::{MetricNames, engine::EngineStats, process::Process};

pub(super) async fn scrape(State(process): Shared) -> Response {
    let write_engine_metrics = match process.config.metrics {
        MetricNames::Vllm => vllm,
        MetricNames::Sglang => sglang,
        MetricNames::None => return StatusCode::NOT_FOUND.into_response(),
    };
    let mut page = Page::default();
    page.gauge(
        "process_start_time_seconds",
        "",
        process.started.as_secs_f64(),
    );
    write_engine_metrics(&mut page, &process, process.driver.stats());
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        page.0,
    )
        .into_response()
}

fn vllm(page: &mut Page, process: &Process, stats: EngineStats) {
    let model = model_label(process);
    let labels = &format!(r#"{{engine="0",{model}}}"#);
    page.gauge("vllm:num_requests_running", labels, stats.running as f64);
    page.gauge("vllm:num_requests_waiting", labels, stats.waiting as f64);
    page.gauge(
        "vllm:kv_cache_usage_perc",
        labels,
        process.cache_usage(stats.pinned_blocks),
    );
    page.counter(
        "vllm:prefix_cache_queries_total",
        labels,
        stats.prompt_tokens,
    );
    page.counter("vllm:prefix_cache_hits_total", labels, stats.cached_tokens);
    page.counter("vllm:prompt_tokens_total", labels, stats.prompt_tokens);
    page.counter(
        "vllm:generation_tokens_total",
        labels,
        stats.generated_tokens,
    );

    page.declare("vllm:request_success_total", "counter");
    for (reason, count) in [
        ("stop", 0),
        ("length", stats.completed),
        ("abort", stats.aborted),
    ] {
        let labels = format!(r#"{{engine="0",finished_reason="{reason}",{model}}}"#);
        page.sample("vllm:request_success_total", &labels, count as f64);
    }
    let all = format!(r#"{{engine="0",le="+Inf",{model}}}"#);
    page.first_token_histogram("vllm", labels, &all, stats);

    let engine = &process.config.engine;
    let cache = format!(
        concat!(
            r#"{{block_size="{}",enable_prefix_caching="True",engine="0","#,
            r#"kv_cache_size_tokens="{}",num_gpu_blocks="{}"}}"#,
        ),
        engine.block_size,
        engine.usable_cache_tokens(),
        engine.cache_blocks(),
    );
    page.gauge("vllm:cache_config_info", &cache, 1.0);
}

fn sglang(page: &mut Page, process: &Process, stats: EngineStats) {
    let model = model_label(process);
    let labels = &format!("{{{model}}}");
    page.gauge("sglang:num_running_reqs", labels, stats.running as f64);
    page.gauge("sglang:num_queue_reqs", labels, stats.waiting as f64);
    page.gauge(
        "sglang:token_usage",
        labels,
        process.cache_usage(stats.pinned_blocks),
    );
    page.counter("sglang:prompt_tokens_total", labels, stats.prompt_tokens);
    page.counter("sglang:cached_tokens_total", labels, stats.cached_tokens);
    page.counter(
        "sglang:generation_tokens_total",
        labels,
        stats.generated_tokens,
    );
    page.counter("sglang:num_requests_total", labels, stats.completed);
    page.first_token_histogram(
        "sglang",
        labels,
        &format!(r#"{{le="+Inf",{model}}}"#),
        stats,
    );

    let engine = &process.config.engine;
    let (pages, page_size) = (engine.cache_blocks(), engine.block_size);
    let cache = format!(r#"{{num_pages="{pages}",page_size="{page_size}"}}"#);
    page.gauge("sglang:cache_config_info", &cache, 1.0);
}

fn model_label(process: &Process) -> String {
    let escaped = process
        .config
        .model
        .replace('\\', r"\\")
        .replace('"', "\\\"");
    format!(r#"model_name="{}""#, escaped.replace('\n', r"\n"))
}

/// Prometheus text. Writing to a string cannot fail, so results are ignored.
#[derive(Default)]
struct Page(String);

impl Page {
    fn gauge(&mut self, name: &str, labels: &str, value: f64) {
        self.declare(name, "gauge");
        self.sample(name, labels, value);
    }

    fn counter(&mut self, name: &str, labels: &str, value: u64) {
        self.declare(name, "counter");
        self.sample(name, labels, value as f64);
    }

    /// A histogram with the one bucket that every histogram must have.
    fn first_token_histogram(&mut self, engine: &str, labels: &str, all: &str, stats: EngineStats) {
        let name = format!("{engine}:time_to_first_token_seconds");
        self.declare(&name, "histogram");
        self.sample(&format!("{name}_bucket"), all, stats.first_tokens as f64);
        self.sample(&format!("{name}_count"), labels, stats.first_tokens as f64);
        self.sample(
            &format!("{name}_sum"),
            labels,
            stats.first_token_time.as_secs_f64(),
        );
    }

    fn declare(&mut self, name: &str, kind: &str) {
        let _ = writeln!(self.0, "# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: f64) {
        let _ = writeln!(self.0, "{name}{labels} {value:?}");
    }
}
