//! What an engine says of its own set-up: vLLM at `/kv_event_sources`, and SGLang at `/server_info`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::Value;
use warmpath_control::engine::{EventSource, MAX_RANKS, Profile};

/// `host` is the engine's address.
pub fn of_vllm(sources: &Value, host: IpAddr) -> Option<Profile> {
    let sources = sources.as_object()?.iter().take(MAX_RANKS);
    let events = sources
        .filter(|(_, source)| source["enable_kv_cache_events"] != false)
        .filter_map(|(rank, source)| {
            let source = EventSource {
                endpoint: reachable(source["endpoint"].as_str()?, host)?,
                replay_endpoint: source["replay_endpoint"]
                    .as_str()
                    .and_then(|bound| reachable(bound, host)),
                topic: source["topic"].as_str().unwrap_or_default().into(),
            };
            Some((rank.parse().ok()?, source))
        });
    let events = Vec::from_iter(events);
    Some(Profile {
        ranks: several(events.iter().map(|(rank, _)| *rank)),
        events,
        ..Profile::default()
    })
}

/// vLLM has a `/server_info` too, but without these keys.
pub fn of_sglang(info: &Value, host: IpAddr) -> Option<Profile> {
    ["kv_events", "disaggregation_mode", "page_size"]
        .iter()
        .find_map(|key| info.get(key))?;
    let advertised = &info["kv_events"];
    let either = |key, other| advertised[key].as_u64().or(info[other].as_u64());
    // Ranks are whole copies of the model, or copies of its attention alone.
    let size = |key| info[key].as_u64().unwrap_or(1).max(1);
    let count = advertised["dp_size"].as_u64();
    let count = count.unwrap_or(size("dp_size").max(size("attn_dp_size")));
    let ranks = 0..count.min(MAX_RANKS as u64) as u32;
    // Older releases only repeat their flag.
    let flag: Value = serde_json::from_str(info["kv_events_config"].as_str().unwrap_or_default())
        .unwrap_or_default();
    let port_of = |key| flag[key].as_str()?.rsplit_once(':')?.1.parse().ok();
    let port = port(&advertised["endpoint_port_base"])
        .or_else(|| port_of("endpoint").filter(|_| flag["publisher"] == "zmq"));
    let topic = advertised["topic"]
        .as_str()
        .or(flag["topic"].as_str())
        .unwrap_or_default();
    let events = ranks.clone().filter_map(|rank| {
        Some((
            rank,
            EventSource::at(host, rank, port?, port_of("replay_endpoint"), topic),
        ))
    });
    Some(Profile {
        is_sglang: true,
        events: events.collect(),
        ranks: several(ranks),
        prefills: info["disaggregation_mode"] == "prefill",
        decodes: info["disaggregation_mode"] == "decode",
        bootstrap_port: self::port(&info["disaggregation_bootstrap_port"]),
        page_size: either("block_size", "page_size")
            .filter(|size| *size > 0)
            .map(|size| size as usize),
        hashes_pairs: info["speculative_algorithm"]
            .as_str()
            .is_some_and(|name| name.to_uppercase().starts_with("EAGLE")),
        has_lora: info["enable_lora"] == true,
    })
}

/// In order, since a rank's place is what vLLM takes for it in a request.
pub(super) fn several(ranks: impl Iterator<Item = u32>) -> Vec<u32> {
    Some(Vec::from_iter(BTreeSet::from_iter(ranks.take(MAX_RANKS))))
        .filter(|ranks| ranks.len() > 1)
        .unwrap_or_default()
}

fn port(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}

/// An engine names the address that it binds, which may be a wildcard or its own loopback.
fn reachable(bound: &str, engine: IpAddr) -> Option<String> {
    let (host, port) = bound.strip_prefix("tcp://")?.rsplit_once(':')?;
    let is_own = |ip: IpAddr| ip.is_unspecified() || ip.is_loopback();
    match matches!(host, "*" | "localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(is_own)
    {
        true => Some(format!(
            "tcp://{}",
            SocketAddr::new(engine, port.parse().ok()?)
        )),
        false => Some(bound.into()),
    }
}
