//! Parses an engine's description of itself: vLLM's `/kv_event_sources`, SGLang's `/server_info`
//! and llama.cpp's `/props`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::Value;
use warmpath_control::engine::{EventSource, MAX_RANKS, Profile};

/// `host` is the engine's address.
pub fn of_vllm(sources: &Value, host: IpAddr) -> Option<Profile> {
    let sources = sources.as_object()?.iter().take(MAX_RANKS);
    let enabled = sources.filter(|(_, source)| source["enable_kv_cache_events"] != false);
    let events = Vec::from_iter(enabled.filter_map(|(rank, source)| {
        let endpoint = |key| connectable(source[key].as_str()?, host);
        let source = EventSource {
            endpoint: endpoint("endpoint")?,
            replay_endpoint: endpoint("replay_endpoint"),
            topic: source["topic"].as_str().unwrap_or_default().into(),
        };
        Some((rank.parse().ok()?, source))
    }));
    Some(Profile {
        ranks: distinct_ranks(events.iter().map(|(rank, _)| *rank)),
        events,
        ..Profile::default()
    })
}

/// `None` for vLLM's `/server_info`, which lacks SGLang's keys.
pub fn of_sglang(info: &Value, host: IpAddr) -> Option<Profile> {
    let keys = ["kv_events", "disaggregation_mode", "page_size"];
    keys.iter().find_map(|key| info.get(key))?;
    let advertised = &info["kv_events"];
    // A rank is a copy of the whole model, or of its attention layers only.
    let size = |key| info[key].as_u64().unwrap_or(1).max(1);
    let count = advertised["dp_size"].as_u64();
    let count = count.unwrap_or(size("dp_size").max(size("attn_dp_size")));
    let ranks = 0..count.min(MAX_RANKS as u64) as u32;

    // This repeats the flag `--kv-events-config`. It alone names the replay port.
    let flag = info["kv_events_config"].as_str().unwrap_or_default();
    let flag: Value = serde_json::from_str(flag).unwrap_or_default();
    let flag_port = |key| flag[key].as_str()?.rsplit_once(':')?.1.parse().ok();
    let port = |value: &Value| value.as_u64()?.try_into().ok();
    let base = port(&advertised["endpoint_port_base"])
        .or_else(|| flag_port("endpoint").filter(|_| flag["publisher"] == "zmq"));
    let topic = advertised["topic"].as_str().or(flag["topic"].as_str());
    let (replay, topic) = (flag_port("replay_endpoint"), topic.unwrap_or_default());
    let source = |rank| Some((rank, EventSource::at(host, rank, base?, replay, topic)));

    let page_size = advertised["block_size"]
        .as_u64()
        .or(info["page_size"].as_u64());
    let speculation = info["speculative_algorithm"].as_str().unwrap_or_default();
    Some(Profile {
        is_sglang: true,
        events: ranks.clone().filter_map(source).collect(),
        ranks: distinct_ranks(ranks),
        prefills: info["disaggregation_mode"] == "prefill",
        decodes: info["disaggregation_mode"] == "decode",
        bootstrap_port: port(&info["disaggregation_bootstrap_port"]),
        page_size: page_size.filter(|size| *size > 0).map(|size| size as usize),
        hashes_pairs: speculation.to_uppercase().starts_with("EAGLE"),
        has_lora: info["enable_lora"] == true,
        speaks_nixl: false,
        cache_tokens: info["max_total_num_tokens"].as_u64().filter(|it| *it > 0),
        may_cache_more: false,
    })
}

pub fn of_llama_cpp(props: &Value) -> Profile {
    let slot_tokens = props["default_generation_settings"]["n_ctx"].as_u64();
    Profile {
        cache_tokens: slot_tokens.filter(|it| *it > 0),
        // It does not say whether its slots share those tokens, or have so many each.
        may_cache_more: props["total_slots"].as_u64() > Some(1),
        ..Profile::default()
    }
}

/// Empty unless there are several. They are sorted, since a request to vLLM names a rank by its
/// position.
pub(super) fn distinct_ranks(ranks: impl Iterator<Item = u32>) -> Vec<u32> {
    let ranks = Vec::from_iter(BTreeSet::from_iter(ranks.take(MAX_RANKS)));
    if ranks.len() > 1 { ranks } else { Vec::new() }
}

/// An engine names the address that it binds. A wildcard or loopback there means the engine's own.
fn connectable(bound: &str, engine: IpAddr) -> Option<String> {
    let (host, port) = bound.strip_prefix("tcp://")?.rsplit_once(':')?;
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
    let is_own = ip.is_ok_and(|ip| ip.is_unspecified() || ip.is_loopback());
    Some(match is_own || matches!(host, "*" | "localhost") {
        true => format!("tcp://{}", SocketAddr::new(engine, port.parse().ok()?)),
        false => bound.into(),
    })
}
