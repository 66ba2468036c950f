//! Each `gate_type` and its parameters.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use super::params::{Params, Result, missing};
use super::promql::InferencePool;
use super::{Check, Gate, Limit, Meter, Quota, RedisAddress, Reduce, Scrape, Source, Unit};
use crate::config::{ConfigError, require, require_name, unknown};

const MAX_DEPTH: usize = 8;
const MAX_WINDOW: Duration = Duration::from_secs(366 * 24 * 3600);
/// A crashed shim's slots are free again after this long, or after a shorter `window`.
const LEASE: Duration = Duration::from_secs(15);
const MIN_LEASE: Duration = Duration::from_secs(1);
const DEFAULT_MAX_TOKENS: u64 = 1024;

pub(super) const REDUCTIONS: &[(&str, Reduce)] = &[
    ("min", Reduce::Min),
    ("max", Reduce::Max),
    ("mean", Reduce::Mean),
    ("sum", Reduce::Sum),
];
pub(super) const QUOTA_MODES: &[(&str, Unit)] = &[
    ("rate-limit", Unit::Requests),
    ("concurrency", Unit::Concurrency),
];
pub(super) const QUOTA_GATING: &[(&str, bool)] = &[("blocking", true), ("classifying", false)];
pub(super) const LOCAL_GATING: &[(&str, bool)] = &[("classifying", false), ("blocking", true)];

pub(super) const GATE_KEYS: &[&str] = &["gate_type", "gate_params", "name"];

#[derive(Clone, Copy)]
pub(super) enum Reader {
    Meter(fn(&Params) -> Result<Meter>),
    Quota(fn(&Params) -> Result<Quota>),
    Concurrency,
    /// It is made of other gates, which stand at the given depth.
    Tree(fn(&Params, usize) -> Result<Vec<Check>>),
}

#[rustfmt::skip]
pub(super) const TYPES: &[(&str, Reader, &[&str])] = &[
    ("constant", Reader::Tree(|_, _| Ok(Vec::new())), &[]),
    ("saturation", Reader::Meter(saturation), &["threshold", "queue_depth_threshold", "kv_cache_util_threshold", "fallback", "max_concurrency"]),
    ("prometheus-saturation", Reader::Meter(prometheus_saturation), &["pool", "namespace", "threshold", "fallback", "max_concurrency"]),
    ("prometheus-budget", Reader::Meter(prometheus_budget), &["pool", "namespace", "baseline", "fallback", "max_concurrency"]),
    ("prometheus-query", Reader::Meter(prometheus_query), &["query", "pool", "reduce", "fallback", "max_concurrency"]),
    ("prometheus-binary", Reader::Meter(prometheus_binary), &["model_name", "namespace", "fallback", "max_concurrency"]),
    ("endpoint-scrape", Reader::Meter(endpoint_scrape), &["url", "metric", "labels", "reduce", "max_count_per_pod", "baseline", "pods_url", "pods_metric", "pods_labels", "fallback", "max_concurrency"]),
    ("redis", Reader::Meter(redis), &["address", "budget_key", "fallback", "max_concurrency"]),
    ("redis-quota", Reader::Quota(redis_quota), &["address", "limit", "attribute", "mode", "window", "prefix", "gating_mode", "fallback"]),
    ("token-quota", Reader::Quota(token_quota), &["address", "limit", "attribute", "default_max_tokens", "window", "prefix", "gating_mode", "fallback"]),
    ("local-max-concurrency", Reader::Concurrency, &["limit", "gating_mode"]),
    ("composite", Reader::Tree(composite), &["gates"]),
    ("wait-on-refuse", Reader::Tree(wait_on_refuse), &["gate"]),
    ("tier-priority-admission", Reader::Tree(tiered), &["saturation_gate", "saturation_gate_params", "tier_label"]),
];

impl TryFrom<Value> for Gate {
    type Error = ConfigError;

    fn try_from(written: Value) -> Result<Self> {
        let mut checks = read(&written, 0)?;
        let mut names = BTreeSet::new();
        for check in &mut checks {
            let stem = check.name.clone();
            let mut number = 1;
            while !names.insert(check.name.clone()) {
                number += 1;
                check.name = format!("{stem}-{number}");
            }
        }
        Ok(Self(checks))
    }
}

fn read(written: &Value, depth: usize) -> Result<Vec<Check>> {
    let gate = Params::new(written, GATE_KEYS)?;
    let mut checks = read_typed(&gate, "gate_type", "gate_params", depth)?;
    if let Some(name) = gate.text("name")? {
        require_name("name", &name)?;
        let unnamed = checks.iter_mut().filter(|check| check.name == check.kind);
        unnamed.for_each(|check| check.name.clone_from(&name));
    }
    Ok(checks)
}

fn read_typed(gate: &Params, type_key: &str, params_key: &str, depth: usize) -> Result<Vec<Check>> {
    require(depth < MAX_DEPTH, type_key, "gates may nest 8 deep")?;
    let written = gate.required(type_key)?;
    let Some(&(kind, reader, keys)) = TYPES.iter().find(|(kind, ..)| *kind == written) else {
        let kinds = Vec::from_iter(TYPES.iter().map(|(kind, ..)| *kind));
        return Err(ConfigError::at(
            type_key,
            unknown("gate type", &written, &kinds),
        ));
    };
    let checks = Params::new(gate.raw(params_key), keys).and_then(|params| {
        let (limit, waits) = match reader {
            Reader::Tree(read) => return read(&params, depth + 1),
            Reader::Meter(read) => (Limit::Meter(read(&params)?.into()), false),
            Reader::Quota(read) => (Limit::Quota(read(&params)?), false),
            Reader::Concurrency => (
                Limit::Concurrency(params.count("limit", None)?),
                params.choice("gating_mode", LOCAL_GATING)?,
            ),
        };
        Ok(vec![Check {
            id: 0,
            name: kind.into(),
            kind,
            class: None,
            takes_unclassed: false,
            limit,
            waits,
            tier_header: None,
        }])
    });
    checks.map_err(|error| error.under(params_key))
}

fn composite(params: &Params, depth: usize) -> Result<Vec<Check>> {
    let Value::Array(gates) = params.structure("gates")? else {
        return Err(ConfigError::at("gates", "give a list of gates"));
    };
    let mut checks = Vec::new();
    for (index, gate) in gates.iter().enumerate() {
        checks.extend(read(gate, depth).map_err(|error| error.under(&format!("gates[{index}]")))?);
        require(
            checks.len() <= super::MAX_CHECKS,
            "gates",
            "must be at most 256",
        )?;
    }
    Ok(checks)
}

fn wait_on_refuse(params: &Params, depth: usize) -> Result<Vec<Check>> {
    let mut checks = read(params.raw("gate"), depth).map_err(|error| error.under("gate"))?;
    checks.iter_mut().for_each(|check| check.waits = true);
    Ok(checks)
}

fn tiered(params: &Params, depth: usize) -> Result<Vec<Check>> {
    let header = params.header("tier_label", "tier")?;
    let mut checks = read_typed(params, "saturation_gate", "saturation_gate_params", depth)?;
    for check in &mut checks {
        // An inner gate that would wait is saturated too, and the tiers say what follows.
        (check.waits, check.tier_header) = (false, Some(header.clone()));
    }
    Ok(checks)
}

/// A meter that closes when nothing is spare, and in an outage.
fn meter(params: &Params, source: Source, closes_at: String) -> Result<Meter> {
    Ok(Meter {
        source,
        threshold: 0.0,
        inference_pool: params.text("pool")?,
        fallback: fallback(params, 0.0)?,
        max_concurrency: params.positive("max_concurrency", 100.0)?,
        closes_at,
    })
}

fn fallback(params: &Params, default: f64) -> Result<f64> {
    Ok(params
        .number("fallback", default, .., "from 0 to 1")?
        .clamp(0.0, 1.0))
}

fn baseline(params: &Params, default: f64) -> Result<f64> {
    params.number("baseline", default, 0.0..1.0, "from 0 to below 1")
}

fn reduce(params: &Params, default: Reduce) -> Result<Reduce> {
    params
        .text("reduce")?
        .map_or(Ok(default), |_| params.choice("reduce", REDUCTIONS))
}

fn inference_pool(params: &Params, key: &str) -> Result<InferencePool> {
    Ok(InferencePool {
        name: params.required(key)?,
        namespace: params.text("namespace")?,
    })
}

fn address(params: &Params) -> Result<Option<RedisAddress>> {
    let parse = |text: String| {
        text.parse()
            .map_err(|cure: &str| ConfigError::at("address", cure))
    };
    params.text("address")?.map(parse).transpose()
}

/// Its `threshold` and `fallback` are saturations, not budgets.
fn on_saturation(params: &Params, source: Source) -> Result<Meter> {
    let threshold = params.number("threshold", 0.8, 0.0.., "from 0")?;
    Ok(Meter {
        threshold: 1.0 - threshold,
        fallback: 1.0 - fallback(params, 0.0)?,
        ..meter(params, source, format!("a saturation of {threshold}"))?
    })
}

fn saturation(params: &Params) -> Result<Meter> {
    let source = Source::Saturation {
        queue_depth: params.positive("queue_depth_threshold", 5.0)?,
        cache_usage: params.number(
            "kv_cache_util_threshold",
            0.8,
            f64::MIN_POSITIVE..=1.0,
            "above 0 and at most 1",
        )?,
    };
    on_saturation(params, source)
}

fn prometheus_saturation(params: &Params) -> Result<Meter> {
    let queries = vec![inference_pool(params, "pool")?.saturation()];
    on_saturation(
        params,
        Source::Prometheus {
            queries,
            reduce: Reduce::Min,
        },
    )
}

fn prometheus_budget(params: &Params) -> Result<Meter> {
    let (full, threshold) = (
        params.positive("max_concurrency", 100.0)?,
        baseline(params, 0.05)?,
    );
    let queries = inference_pool(params, "pool")?.cascade(full);
    let source = Source::Prometheus {
        queries,
        reduce: Reduce::Min,
    };
    let closes_at = format!(
        "{} requests for each pod",
        rounded(full * (1.0 - threshold))
    );
    Ok(Meter {
        threshold,
        ..meter(params, source, closes_at)?
    })
}

fn prometheus_query(params: &Params) -> Result<Meter> {
    let source = Source::Prometheus {
        queries: vec![params.required("query")?],
        reduce: reduce(params, Reduce::Min)?,
    };
    meter(params, source, "a result of 0".into())
}

fn prometheus_binary(params: &Params) -> Result<Meter> {
    let source = Source::Binary(inference_pool(params, "model_name")?.average_queue());
    Ok(Meter {
        fallback: fallback(params, 1.0)?,
        ..meter(params, source, "any queue".into())?
    })
}

fn endpoint_scrape(params: &Params) -> Result<Meter> {
    let scrape = |url, metric, labels| -> Result<Scrape> {
        Ok(Scrape {
            url: params.url(url)?,
            metric: params.required(metric)?,
            labels: params.labels(labels)?,
        })
    };
    let has_pods = ["pods_url", "pods_metric"]
        .iter()
        .any(|key| !params.raw(key).is_null());
    let max_count_per_pod = params.number("max_count_per_pod", 0.0, 0.0.., "from 0")?;
    let threshold = baseline(params, 0.0)?;
    let closes_at = match max_count_per_pod {
        0.0 => format!("a value of {}", rounded(1.0 - threshold)),
        full => format!(
            "a value of {} for each pod",
            rounded(full * (1.0 - threshold))
        ),
    };
    let source = Source::Scrape {
        load: scrape("url", "metric", "labels")?,
        reduce: reduce(params, Reduce::Max)?,
        max_count_per_pod,
        pods: has_pods
            .then(|| scrape("pods_url", "pods_metric", "pods_labels"))
            .transpose()?,
    };
    Ok(Meter {
        threshold,
        ..meter(params, source, closes_at)?
    })
}

fn redis(params: &Params) -> Result<Meter> {
    let source = Source::Redis {
        address: address(params)?.ok_or_else(|| missing("address"))?,
        key: params
            .text("budget_key")?
            .unwrap_or_else(|| "dispatch-gate-budget".into()),
    };
    meter(params, source, "a value of 0".into())
}

fn redis_quota(params: &Params) -> Result<Quota> {
    address(params)?.ok_or_else(|| missing("address"))?;
    quota(params, params.choice("mode", QUOTA_MODES)?)
}

fn token_quota(params: &Params) -> Result<Quota> {
    let assumed = params.count("default_max_tokens", Some(DEFAULT_MAX_TOKENS))?;
    quota(
        params,
        Unit::Tokens {
            default_max_tokens: assumed.try_into().unwrap_or(u32::MAX),
        },
    )
}

fn quota(params: &Params, unit: Unit) -> Result<Quota> {
    let window = match (unit, params.duration("window", Duration::from_secs(60))?) {
        (Unit::Concurrency, Duration::ZERO) => LEASE,
        (Unit::Concurrency, window) => window.clamp(MIN_LEASE, LEASE),
        (_, window) => window,
    };
    let windows = Duration::from_millis(1)..=MAX_WINDOW;
    require(
        windows.contains(&window),
        "window",
        "must be from 1ms to 366 days",
    )?;
    let fallback = params.share("fallback", 0.0)?;
    require(
        fallback.fract() == 0.0,
        "fallback",
        "must be 0, for closed, or 1, for open",
    )?;
    Ok(Quota {
        attribute: params.header("attribute", "userid")?,
        unit,
        limit: params.count("limit", None)?,
        window,
        address: address(params)?,
        is_blocking: params.choice("gating_mode", QUOTA_GATING)?,
        fails_open: fallback == 1.0,
        prefix: params.text("prefix")?.unwrap_or_else(|| "quota:".into()),
    })
}

fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}
