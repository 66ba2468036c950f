//! The sections of Dynamo's policy file that are not about queues, and what they become here.
//!
//! A pool's own settings win over them. Whatever has no effect, or another than in Dynamo, gives a
//! warning.

mod busy;
mod router;
mod selection;

use serde::Deserialize;

pub(super) use self::busy::{BusyThreshold, tokens_in_batches};
pub(super) use self::router::Router;
pub(super) use self::selection::{StageSettings, WorkerSelection};
use crate::model::settings::{ConfigError, Settings, require, within};

/// The sections as they are written.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Sections {
    pub router: Option<Router>,
    pub worker_selection: Option<WorkerSelection>,
    pub request_classifier: Option<RequestClassifier>,
}

/// What the sections mean for one pool, beyond the settings that they fill in.
#[derive(Default)]
pub(super) struct Imported {
    pub stages: Vec<StageSettings>,
    pub warnings: Vec<String>,
}

/// Dynamo's plugin that holds and classifies requests.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of type and parameters")]
pub(super) struct RequestClassifier {
    /// Only `thunderagent` is accepted. Warmpath's `conversation_admission` takes its place.
    #[serde(rename = "type")]
    kind: String,
    /// Ignored, with a warning.
    #[serde(default)]
    parameters: Settings,
}

impl Sections {
    /// Fills in the settings that `pool` leaves out.
    pub fn apply(&self, pool: &mut Settings) -> Result<Imported, ConfigError> {
        let Imported {
            mut stages,
            mut warnings,
        } = Imported::default();
        let weights = self
            .router
            .as_ref()
            .map(Router::weights)
            .unwrap_or_default();
        if let Some(selection) = &self.worker_selection {
            let is_overridden = pool.contains_key("policy") || pool.contains_key("policy_params");
            let read = selection.stages(is_overridden, &weights, &mut warnings);
            stages = within("worker_selection", read)?;
        }
        if let Some(router) = &self.router {
            let mut selected = stages.iter().filter_map(|stage| stage.policy.as_ref());
            let selects_kv_cost = selected.any(|policy| policy.name() == "kv-cost");
            warnings.extend(router.apply(pool, selects_kv_cost));
        }
        if let Some(classifier) = &self.request_classifier {
            warnings.push(classifier.warning()?);
        }
        Ok(Imported { stages, warnings })
    }
}

impl RequestClassifier {
    /// Any other plugin may choose classes or refuse requests, so it cannot be passed over.
    fn warning(&self) -> Result<String, ConfigError> {
        let unknown = format!(
            "Warmpath cannot run Dynamo's plugin {:?}; remove it, and have a gateway set x-dynamo-meta-policy-class",
            self.kind
        );
        require(
            self.kind == "thunderagent",
            "request_classifier.type",
            &unknown,
        )?;
        let parameters = match self.parameters.is_empty() {
            true => "",
            false => ", and its parameters are ignored",
        };
        Ok(format!(
            "request_classifier: conversation_admission takes the place of thunderagent wherever late_binding is on{parameters}"
        ))
    }
}
