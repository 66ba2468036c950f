//! Each `gate_type`, and the checks that its parameters make.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::check::{Check, Limit, MAX_CHECKS};
use super::leased_rate::LeasedRate;
use super::meter::{Meter, Reduce, Scrape, Source};
use super::params::{Params, Result, missing};
use super::promql::InferencePool;
use super::quota::{LEASE, Quota, RedisAddress, Unit};
use crate::config::checks::require_name;
use crate::model::settings::{ConfigError, require, unknown, within};

const MAX_DEPTH: usize = 8;
const MAX_WINDOW: Duration = Duration::from_secs(366 * 24 * 3600);
const MIN_LEASE: Duration = Duration::from_secs(1);

pub(super) const GATE_KEYS: &[&str] = &["gate_type", "gate_params", "name"];
#[rustfmt::skip]
const REQUEST_QUOTA_KEYS: &[&str] = &["address", "limit", "attribute", "mode", "window", "prefix", "gating_mode", "fallback"];

#[derive(Clone, Copy)]
pub(super) enum Reader {
    Meter(fn(&Params) -> Result<Meter>),
    Quota(fn(&Params) -> Result<Quota>),
    Concurrency,
    /// A gate that is made of other gates. The second argument is their depth of nesting.
    Tree(fn(&Params, usize) -> Result<Vec<Check>>),
}

/// Each type's name, reader and keys.
#[rustfmt::skip]
pub(super) const TYPES: &[(&str, Reader, &[&str])] = &[
    ("constant", Reader::Tree(|_, _| Ok(Vec::new())), &[]),
    ("saturation", Reader::Meter(saturation), &["threshold", "queue_depth_threshold", "kv_cache_util_threshold", "fallback", "max_concurrency"]),
    ("prometheus-saturation", Reader::Meter(prometheus_saturation), &["pool", "namespace", "threshold", "fallback", "max_concurrency"]),
    ("prometheus-budget", Reader::Meter(prometheus_budget), &["pool", "namespace", "baseline", "fallback", "max_concurrency"]),
    ("prometheus-query", Reader::Meter(prometheus_query), &["query", "pool", "reduce", "fallback", "max_concurrency"]),
    ("prometheus-binary", Reader::Meter(prometheus_binary), &["model_name", "namespace", "fallback", "max_concurrency"]),
    ("inference-pool-ready", Reader::Meter(inference_pool_ready), &["pool", "namespace", "min_ready_endpoints", "fail_open", "max_concurrency"]),
    ("endpoint-scrape", Reader::Meter(endpoint_scrape), &["url", "metric", "value_type", "labels", "reduce", "max_count_per_pod", "baseline", "pods_url", "pods_metric", "pods_labels", "fallback", "max_concurrency"]),
    ("redis", Reader::Meter(redis), &["address", "budget_key", "fallback", "max_concurrency"]),
    ("redis-leased-rate", Reader::Quota(leased_rate), &["address", "control_key", "state_key", "pool_id", "burst_seconds"]),
    ("redis-quota", Reader::Quota(quota), REQUEST_QUOTA_KEYS),
    ("sql-quota", Reader::Quota(quota), REQUEST_QUOTA_KEYS),
    ("token-quota", Reader::Quota(quota), &["address", "limit", "attribute", "default_max_tokens", "window", "prefix", "gating_mode", "fallback"]),
    ("local-max-concurrency", Reader::Concurrency, &["limit", "gating_mode"]),
    ("composite", Reader::Tree(composite), &["gates"]),
    ("wait-on-refuse", Reader::Tree(wait_on_refuse), &["gate"]),
    ("tier-priority-admission", Reader::Tree(tiered), &["saturation_gate", "saturation_gate_params", "tier_label"]),
];

/// The gate of one pool or class.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Gate(pub(super) Vec<Check>);

impl TryFrom<Value> for Gate {
    type Error = ConfigError;

    fn try_from(raw: Value) -> Result<Self> {
        let mut checks: Vec<Check> = Vec::new();
        for mut check in read(&raw, 0)? {
            // Checks with the same name are numbered from 2.
            let (stem, mut number) = (check.name.clone(), 1);
            while checks.iter().any(|other| other.name == check.name) {
                number += 1;
                check.name = format!("{stem}-{number}");
            }
            checks.push(check);
        }
        Ok(Self(checks))
    }
}

fn read(raw: &Value, depth: usize) -> Result<Vec<Check>> {
    let gate = Params::new(raw, "", GATE_KEYS)?;
    let mut checks = read_typed(&gate, "gate_type", "gate_params", depth)?;
    if let Some(name) = gate.optional("name") {
        require_name("name", &name)?;
        let unnamed = checks.iter_mut().filter(|check| check.name == check.kind);
        unnamed.for_each(|check| check.name.clone_from(&name));
    }
    Ok(checks)
}

fn read_typed(gate: &Params, type_key: &str, params_key: &str, depth: usize) -> Result<Vec<Check>> {
    require(depth < MAX_DEPTH, type_key, "gates may nest 8 deep")?;
    let name = gate.text(type_key);
    let Some(&(kind, reader, keys)) = TYPES.iter().find(|(kind, ..)| *kind == name) else {
        let kinds = Vec::from_iter(TYPES.iter().map(|(kind, ..)| *kind));
        let cause = unknown("gate type", &name, &kinds);
        return Err(ConfigError::at(type_key, cause));
    };
    let checks = Params::new(gate.get(params_key), kind, keys).and_then(|params| {
        let limit = match reader {
            Reader::Tree(read) => return read(&params, depth + 1),
            Reader::Meter(read) => Limit::Meter(read(&params)?.into()),
            Reader::Quota(read) => Limit::Quota(read(&params)?),
            Reader::Concurrency => Limit::Concurrency(params.number("limit") as u64),
        };
        Ok(vec![Check {
            id: 0,
            name,
            kind,
            class: None,
            takes_unclassed: false,
            waits: matches!(reader, Reader::Concurrency) && params.get("gating_mode") == "blocking",
            limit,
            tier_header: None,
        }])
    });
    within(params_key, checks)
}

fn composite(params: &Params, depth: usize) -> Result<Vec<Check>> {
    let Value::Array(gates) = params.get("gates") else {
        return Err(ConfigError::at("gates", "give a list of gates"));
    };
    let mut checks = Vec::new();
    for (index, gate) in gates.iter().enumerate() {
        checks.extend(within(&format!("gates[{index}]"), read(gate, depth))?);
        require(checks.len() <= MAX_CHECKS, "gates", "must be at most 256")?;
    }
    Ok(checks)
}

fn wait_on_refuse(params: &Params, depth: usize) -> Result<Vec<Check>> {
    let mut checks = within("gate", read(params.get("gate"), depth))?;
    checks.iter_mut().for_each(|check| check.waits = true);
    Ok(checks)
}

fn tiered(params: &Params, depth: usize) -> Result<Vec<Check>> {
    let mut checks = read_typed(params, "saturation_gate", "saturation_gate_params", depth)?;
    for check in &mut checks {
        // The tier decides who waits, even if the inner gate would make every request wait.
        (check.waits, check.tier_header) = (false, params.optional("tier_label"));
    }
    Ok(checks)
}

/// A meter that closes when the spare capacity falls to the `baseline`, if its type has that key.
fn meter(params: &Params, source: Source, closes_at: String) -> Meter {
    Meter {
        source,
        threshold: params.number("baseline"),
        inference_pool: params.optional("pool"),
        fallback: params.number("fallback").clamp(0.0, 1.0),
        max_concurrency: params.number("max_concurrency"),
        closes_at,
    }
}

/// A meter whose `threshold` and `fallback` are given as saturations, not as spare capacity.
fn saturation_meter(params: &Params, source: Source) -> Meter {
    let threshold = params.number("threshold");
    let meter = meter(params, source, format!("a saturation of {threshold}"));
    Meter {
        threshold: 1.0 - threshold,
        fallback: 1.0 - meter.fallback,
        ..meter
    }
}

fn saturation(params: &Params) -> Result<Meter> {
    let source = Source::Saturation {
        queue_depth: params.number("queue_depth_threshold"),
        cache_usage: params.number("kv_cache_util_threshold"),
    };
    Ok(saturation_meter(params, source))
}

fn prometheus_saturation(params: &Params) -> Result<Meter> {
    let queries = vec![inference_pool(params, "pool").saturation()];
    Ok(saturation_meter(params, prometheus(params, queries)))
}

fn prometheus_budget(params: &Params) -> Result<Meter> {
    let full = params.number("max_concurrency");
    let queries = inference_pool(params, "pool").cascade(full);
    let closes_at = format!("{} requests for each pod", at_baseline(params, full));
    Ok(meter(params, prometheus(params, queries), closes_at))
}

fn prometheus_query(params: &Params) -> Result<Meter> {
    let source = prometheus(params, vec![params.text("query")]);
    Ok(meter(params, source, "a result of 0".into()))
}

fn prometheus_binary(params: &Params) -> Result<Meter> {
    let source = Source::Binary(inference_pool(params, "model_name").average_queue());
    Ok(meter(params, source, "any queue".into()))
}

fn inference_pool_ready(params: &Params) -> Result<Meter> {
    let least = params.number("min_ready_endpoints");
    let source = prometheus(params, vec![inference_pool(params, "pool").is_ready(least)]);
    let closes_at = match least {
        1.0 => "no ready endpoint".into(),
        _ => format!("fewer than {least} ready endpoints"),
    };
    Ok(Meter {
        fallback: u8::from(params.get("fail_open") == true).into(),
        ..meter(params, source, closes_at)
    })
}

fn endpoint_scrape(params: &Params) -> Result<Meter> {
    let scrape = |url, metric, labels| -> Result<Scrape> {
        Ok(Scrape {
            url: params.optional(url).ok_or_else(|| missing(url))?,
            metric: params.optional(metric).ok_or_else(|| missing(metric))?,
            labels: params.labels(labels),
        })
    };
    let pods = params
        .optional("pods_url")
        .or(params.optional("pods_metric"));
    let pods = pods.map(|_| scrape("pods_url", "pods_metric", "pods_labels"));
    let max_count_per_pod = params.number("max_count_per_pod");
    let is_budget = params.get("value_type") == "budget";
    let closing_value = |full| match is_budget {
        true => rounded(full * params.number("baseline")),
        false => at_baseline(params, full),
    };
    let closes_at = match max_count_per_pod {
        0.0 => format!("a value of {}", closing_value(1.0)),
        full => format!("a value of {} for each pod", closing_value(full)),
    };
    let source = Source::Scrape {
        load: scrape("url", "metric", "labels")?,
        reduce: reduce(params, if is_budget { Reduce::Min } else { Reduce::Max }),
        is_budget,
        max_count_per_pod,
        pods: pods.transpose()?,
    };
    Ok(meter(params, source, closes_at))
}

fn redis(params: &Params) -> Result<Meter> {
    let source = Source::Redis {
        address: address(params.text("address"))?,
        key: params.text("budget_key"),
    };
    Ok(meter(params, source, "a value of 0".into()))
}

fn quota(params: &Params) -> Result<Quota> {
    let unit = match params.get("mode").as_str() {
        Some("concurrency") => Unit::Concurrency,
        Some(_) => Unit::Requests,
        // Only `token-quota` has no mode.
        None => Unit::Tokens {
            default_max_tokens: params.number("default_max_tokens") as u32,
        },
    };
    let window = match (unit, params.duration("window")) {
        (Unit::Concurrency, Duration::ZERO) => LEASE,
        (Unit::Concurrency, window) => window.clamp(MIN_LEASE, LEASE),
        (_, window) => window,
    };
    let is_valid = (Duration::from_millis(1)..=MAX_WINDOW).contains(&window);
    require(is_valid, "window", "must be from 1ms to 366 days")?;
    Ok(Quota {
        attribute: params.optional("attribute"),
        leased_rate: None,
        unit,
        limit: params.number("limit") as u64,
        tenant_limits: None,
        window,
        address: params.optional("address").map(address).transpose()?,
        is_blocking: params.get("gating_mode") == "blocking",
        fails_open: params.number("fallback") == 1.0,
        prefix: params.text("prefix"),
    })
}

fn leased_rate(params: &Params) -> Result<Quota> {
    let control_key = params.text("control_key");
    let state_key = params.optional("state_key");
    let state_key = state_key.unwrap_or_else(|| format!("{control_key}:state"));
    require(
        state_key != control_key,
        "state_key",
        "must differ from control_key",
    )?;
    let rate = LeasedRate {
        control_key,
        state_key,
        pool_id: params.text("pool_id"),
        burst_seconds: params.number("burst_seconds"),
    };
    Ok(Quota {
        attribute: None,
        leased_rate: Some(rate.into()),
        // A request takes one token, which never expires.
        unit: Unit::Requests,
        limit: 1,
        tenant_limits: None,
        window: MAX_WINDOW,
        address: Some(address(params.text("address"))?),
        is_blocking: true,
        fails_open: false,
        prefix: String::new(),
    })
}

fn prometheus(params: &Params, queries: Vec<String>) -> Source {
    let reduce = reduce(params, Reduce::Min);
    Source::Prometheus { queries, reduce }
}

fn reduce(params: &Params, default: Reduce) -> Reduce {
    params.text("reduce").parse().unwrap_or(default)
}

fn inference_pool(params: &Params, key: &str) -> InferencePool {
    InferencePool {
        name: params.text(key),
        namespace: params.optional("namespace"),
    }
}

fn address(text: String) -> Result<RedisAddress> {
    RedisAddress::try_from(text).map_err(|advice| ConfigError::at("address", advice))
}

/// The load that leaves only the `baseline` of `full` spare, rounded for display.
fn at_baseline(params: &Params, full: f64) -> f64 {
    rounded(full * (1.0 - params.number("baseline")))
}

fn rounded(number: f64) -> f64 {
    (number * 1e6).round() / 1e6
}
