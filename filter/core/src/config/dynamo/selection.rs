//! The section `worker_selection`: which of Dynamo's policies picks the worker in each role.

use serde::Deserialize;
use serde_json::{Value, json};

use super::busy::BusyThreshold;
use crate::model::Stage;
use crate::model::settings::{ConfigError, Settings, require, within};
use crate::policy::PolicyChoice;

/// The name and the type of Dynamo's built-in selector.
const DEFAULT: &str = "default";

/// Dynamo's choice of a policy for each stage.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(in crate::config) struct WorkerSelection {
    /// The policy for replicas that run whole requests: a type, an instance's name, or a map.
    aggregated: Option<Selection>,
    /// The policy for prefill replicas.
    prefill: Option<Selection>,
    /// The policy for decode replicas.
    decode: Option<Selection>,
    /// Ignored with a warning, because Warmpath has no encode stage.
    encode: Option<Selection>,
    /// The policy for the stages that are left out. By default, `kv-cost`.
    default: Option<Selection>,
    /// Policies that a stage may select by name.
    instances: Vec<Instance>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "write a policy's type, or {type, parameters, busy_threshold: {active_decode_blocks, active_prefill_tokens_frac}}"
)]
enum Selection {
    Named(String),
    Tuned {
        /// One of Dynamo's types of policy, or the name of one of Warmpath's.
        #[serde(rename = "type")]
        kind: String,
        /// The policy's parameters.
        #[serde(default)]
        parameters: Settings,
        /// The load beyond which a replica gets no more requests, whatever the policy.
        #[serde(default)]
        busy_threshold: BusyThreshold,
    },
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of name, type and parameters")]
struct Instance {
    /// The name by which a stage selects it.
    name: String,
    /// One of Dynamo's types of policy, or the name of one of Warmpath's.
    #[serde(rename = "type")]
    kind: String,
    /// The policy's parameters.
    #[serde(default)]
    parameters: Settings,
}

/// What the section says of one stage.
pub(in crate::config) struct StageSettings {
    pub stage: Stage,
    /// `None` leaves the stage to the pool's policy.
    pub policy: Option<PolicyChoice>,
    pub busy: BusyThreshold,
}

impl WorkerSelection {
    /// `is_overridden` says that the pool names its own policy. `weights` are defaults for `kv-cost`.
    pub(super) fn stages(
        &self,
        is_overridden: bool,
        weights: &Settings,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<StageSettings>, ConfigError> {
        let roles = [
            ("aggregated", Stage::Plain, &self.aggregated),
            ("prefill", Stage::Prefill, &self.prefill),
            ("decode", Stage::Decode, &self.decode),
        ];
        if self.default.is_none() && roles.iter().all(|(.., selection)| selection.is_none()) {
            warnings.push("worker_selection is ignored: it selects no policy for aggregated, prefill or decode".into());
            return Ok(Vec::new());
        }
        if is_overridden {
            warnings.push("worker_selection's policies are ignored: the pool sets `policy` or `policy_params`".into());
        }
        if self.encode.is_some() {
            warnings
                .push("worker_selection.encode is ignored: Warmpath has no encode stage".into());
        }

        let read = |(role, stage, own): (&str, Stage, &Option<Selection>)| {
            let (kind, parameters, busy) = self.resolve(own.as_ref().or(self.default.as_ref()))?;
            let mut warn = |warning| warnings.push(format!("worker_selection.{role}: {warning}"));
            let policy = match is_overridden {
                true => None,
                false => within(role, translate(kind, parameters, weights, &mut warn))?,
            };
            let busy = within(&format!("{role}.busy_threshold"), busy.validate())?;
            Ok(StageSettings {
                stage,
                policy,
                busy,
            })
        };
        roles.into_iter().map(read).collect()
    }

    /// A selection's type, parameters and threshold.
    fn resolve<'a>(
        &'a self,
        selection: Option<&'a Selection>,
    ) -> Result<(&'a str, Settings, BusyThreshold), ConfigError> {
        let name = match selection {
            Some(Selection::Tuned {
                kind,
                parameters,
                busy_threshold,
            }) => {
                return Ok((kind, parameters.clone(), *busy_threshold));
            }
            Some(Selection::Named(name)) => name,
            None => DEFAULT,
        };
        let mut named = self
            .instances
            .iter()
            .filter(|instance| instance.name == name);
        let (kind, parameters) = match named.next() {
            Some(instance) => (&*instance.kind, instance.parameters.clone()),
            None => (name, Settings::new()),
        };
        let taken = format!("two are named {name:?}; rename one");
        require(named.next().is_none(), "instances", &taken)?;
        Ok((kind, parameters, BusyThreshold::default()))
    }
}

/// The policy that does the work of Dynamo's `kind`, if there is one.
fn translate(
    kind: &str,
    mut parameters: Settings,
    weights: &Settings,
    warn: &mut dyn FnMut(String),
) -> Result<Option<PolicyChoice>, ConfigError> {
    parameters.retain(|_, value| !value.is_null());
    let mut params = Settings::new();
    let name = match kind {
        DEFAULT | "dynamo-default-cost-fn" | "kvcr" | "kv-cost" => {
            if parameters
                .get("shared_cache_multiplier")
                .and_then(Value::as_f64)
                > Some(0.0)
            {
                warn("shared_cache_multiplier is ignored: `kv-cost` gives no credit for shared caches or for other replicas' caches".into());
            }
            params.clone_from(weights);
            "kv-cost"
        }
        "dynamo-two-tier-cost-fn" => "two-tier",
        "dynamo-sticky-min-load" => {
            if parameters.remove("eviction_interval_secs").is_some() {
                warn("eviction_interval_secs is ignored: an idle session expires on time".into());
            }
            let idle = parameters.remove("max_idle_secs").unwrap_or(json!(14_400));
            params.insert("session_idle_secs".into(), idle);
            params.insert("session_id_header".into(), "x-dynamo-session-id".into());
            params.insert("new_session_policy".into(), "least-request".into());
            "session-aware"
        }
        "thunderagent" => {
            warn("the policy `eta` takes the place of thunderagent".into());
            parameters.clear();
            "eta"
        }
        own if PolicyChoice::exists(own) => own,
        _ => {
            warn(format!(
                "{kind:?} is ignored: Warmpath has no such policy, so `eta` picks; set `policy` to choose another"
            ));
            return Ok(None);
        }
    };
    params.extend(parameters);
    let policy = PolicyChoice::new(name, params).map_err(|error| match error {
        ConfigError::Setting { path, cause } => {
            let path = path.replacen("policy_params", "parameters", 1);
            ConfigError::at(path.replace("session_idle_secs", "max_idle_secs"), cause)
        }
        other => other,
    });
    policy.map(Some)
}
