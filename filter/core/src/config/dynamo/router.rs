//! The section `router`: how Dynamo tracks caches and load.

use serde::Deserialize;
use serde_json::Value;

use crate::model::settings::{ConfigError, Settings, deserialize, require, unknown};
use crate::policy::KvCost;

/// What becomes of a key.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// It is a parameter of `kv-cost`.
    Weight,
    /// It stands for `kv_events`.
    Events,
    /// If true, it asks for what `peers` does.
    Peers,
    /// None. If there is a value that says what Warmpath does anyway, this is it, in JSON.
    Ignored(Option<&'static str>),
}

const EVICTS: &str = "the prefix index forgets as the engines do";
const OWN_INDEX: &str = "each proxy keeps its own prefix index";
const OWN_HASHES: &str = "proxies hash what they share with `peers.key`";

/// Each key, its type in JSON, its effect, and why it is ignored when it is.
#[rustfmt::skip]
const KEYS: [(&str, &str, Effect, &str); 20] = {
    use Effect::*;
    const NO_KV_COST: &str = "only the policy `kv-cost` has this parameter";
    [
        ("host_cache_hit_weight", "number", Weight, NO_KV_COST),
        ("disk_cache_hit_weight", "number", Weight, NO_KV_COST),
        ("router_track_prefill_tokens", "boolean", Weight, NO_KV_COST),
        ("use_kv_events", "boolean", Events, "the pool sets `kv_events`"),
        ("router_replica_sync", "boolean", Peers, "proxies share their load only if the pool sets `peers`"),
        ("router_track_active_blocks", "boolean", Ignored(Some("true")), "running requests always count"),
        ("router_track_output_blocks", "boolean", Ignored(Some("false")), "a running request counts with its prompt only"),
        ("router_assume_kv_reuse", "boolean", Ignored(Some("true")), "running requests always share a popular prefix"),
        ("router_prefill_load_model", "string", Ignored(Some(r#""none""#)), "Warmpath measures each replica's speed"),
        ("router_ttl_secs", "number", Ignored(None), EVICTS),
        ("router_predicted_ttl_secs", "number", Ignored(None), EVICTS),
        ("router_approximate_cache_policy", "string", Ignored(Some(r#""lru""#)), EVICTS),
        ("router_event_threads", "number", Ignored(None), "cache events need no threads of their own"),
        ("use_remote_indexer", "boolean", Ignored(Some("false")), OWN_INDEX),
        ("serve_indexer", "boolean", Ignored(Some("false")), OWN_INDEX),
        ("enable_session_prefix_index", "boolean", Ignored(Some("false")), "prefixes are indexed by their content only"),
        ("shared_cache_type", "string", Ignored(Some(r#""none""#)), "shared caches are not tracked"),
        ("router_tracking_hash", "string", Ignored(None), OWN_HASHES),
        ("router_tracking_key_file", "string", Ignored(None), OWN_HASHES),
        ("router_tracking_key_id", "string", Ignored(None), OWN_HASHES),
    ]
};

/// Known keys with values of the right types, and no nulls.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Settings")]
pub(in crate::config) struct Router(Settings);

impl TryFrom<Settings> for Router {
    type Error = ConfigError;

    fn try_from(mut written: Settings) -> Result<Self, ConfigError> {
        for (key, value) in &written {
            let Some((_, kind, ..)) = KEYS.iter().find(|(known, ..)| known == key) else {
                let known = KEYS.map(|(key, ..)| key);
                return Err(ConfigError::Syntax(unknown("key", key, &known)));
            };
            let is_valid = matches!(
                (*kind, value),
                ("number", Value::Number(_))
                    | ("boolean", Value::Bool(_))
                    | ("string", Value::String(_))
                    | (_, Value::Null)
            );
            require(is_valid, key, &format!("must be a {kind}"))?;
        }
        written.retain(|_, value| !value.is_null());
        let router = Self(written);
        deserialize::<KvCost>(&router.weights(), &[]).map(|_| router)
    }
}

impl Router {
    /// The parameters that it gives to `kv-cost`.
    pub(super) fn weights(&self) -> Settings {
        let weights = KEYS
            .iter()
            .filter(|(_, _, effect, _)| *effect == Effect::Weight);
        weights
            .filter_map(|(key, ..)| Some(((*key).into(), self.0.get(*key)?.clone())))
            .collect()
    }

    /// Fills in the settings that `pool` leaves out. Returns a warning for each key that is ignored.
    pub(super) fn apply(&self, pool: &mut Settings, selects_kv_cost: bool) -> Vec<String> {
        let names_kv_cost = pool.get("policy").is_some_and(|policy| policy == "kv-cost");
        if names_kv_cost
            && let Value::Object(params) = pool
                .entry("policy_params")
                .or_insert(Settings::new().into())
        {
            for (key, weight) in self.weights() {
                params.entry(key).or_insert(weight);
            }
        }
        if let Some(follows) = self.0.get("use_kv_events") {
            pool.entry("kv_events").or_insert_with(|| follows.clone());
        }

        let warnings = KEYS.iter().filter_map(|(key, _, effect, reason)| {
            let value = self.0.get(*key)?;
            let holds = match effect {
                Effect::Weight => names_kv_cost || selects_kv_cost,
                Effect::Events => *value == pool.get("kv_events").is_some_and(|own| own != false),
                Effect::Peers => value == false || pool.contains_key("peers"),
                Effect::Ignored(harmless) => *harmless == Some(&*value.to_string()),
            };
            (!holds).then(|| format!("router.{key} is ignored: {reason}"))
        });
        warnings.collect()
    }
}

#[cfg(feature = "schema")]
crate::model::settings::schema::define!(Router as "Router", |_| {
    let keys = KEYS.iter().map(|(key, kind, effect, reason)| {
        let description = match effect {
            Effect::Weight => "The default for this parameter of the policy `kv-cost`.".into(),
            Effect::Events => "The default for `kv_events`.".into(),
            Effect::Peers => "`true` gives a warning unless the pool sets `peers`.".into(),
            Effect::Ignored(Some(harmless)) => {
                format!("Any value but `{harmless}` is ignored with a warning, because {reason}.")
            }
            Effect::Ignored(None) => format!("Ignored with a warning, because {reason}."),
        };
        let schema = serde_json::json!({"description": description, "type": [kind, "null"]});
        (String::from(*key), schema)
    });
    schemars::json_schema!({
        "type": "object",
        "properties": (Settings::from_iter(keys)),
        "additionalProperties": false,
    })
});
