//! What a pool should be: its document, and what its source and its operator have said since.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use warmpath_core::Time;
use warmpath_core::config::{ConfigError, Discovery, PoolConfig, ReplicaConfig, Targets};
use warmpath_core::model::messages::Membership;

use super::Pool;
use crate::discovery::{Update, protocol};
use crate::shim::board::Board;

/// The most skipped targets that are named.
const MAX_NAMED: usize = 20;

#[derive(Debug)]
pub struct Deployment {
    document: PoolConfig,
    /// The last good ones. Until there are any, the document's replicas stand.
    targets: Option<Targets>,
    pub settings: Option<Value>,
    /// The URLs of the replicas that an operator has drained.
    pub drained: BTreeSet<String>,
    /// How many updates were malformed, and how often the source failed.
    pub errors: u64,
    /// What is wrong now, by [`Part`].
    problems: [Vec<String>; 3],
}

#[derive(Clone, Copy)]
enum Part {
    Source,
    Targets,
    Settings,
}

/// What the filters keep for a shim that restarts.
#[derive(Default, Deserialize, Serialize)]
struct Memento {
    targets: Option<Value>,
    drained: BTreeSet<String>,
}

impl Deployment {
    pub(super) fn inherit(document: PoolConfig, membership: &Membership) -> Self {
        let memento: Memento = serde_json::from_str(&membership.saved_state).unwrap_or_default();
        Self {
            document,
            targets: memento
                .targets
                .and_then(|targets| Some(Targets::read(&targets).ok()?.0)),
            settings: serde_json::from_str(&membership.settings).ok(),
            drained: memento.drained,
            errors: 0,
            problems: Default::default(),
        }
    }

    pub(super) fn memento(&self) -> String {
        let targets = self.targets.as_ref().map(|targets| json!(targets));
        json!(Memento {
            targets,
            drained: self.drained.clone()
        })
        .to_string()
    }

    /// The document with the live settings, unless they do not fit it.
    pub(super) fn config(&self) -> PoolConfig {
        let live = self
            .settings
            .as_ref()
            .and_then(|live| self.document.with_settings(live).ok());
        live.unwrap_or_else(|| self.document.clone())
    }

    pub fn replicas(&self) -> &[ReplicaConfig] {
        self.targets
            .as_ref()
            .map_or(&self.document.replicas, |targets| &targets.replicas)
    }

    pub fn is_available(&self) -> bool {
        self.targets
            .as_ref()
            .is_none_or(|targets| targets.is_available)
    }

    /// Whether replicas come and go, so that having none is no fault.
    pub fn is_live(&self) -> bool {
        self.targets.is_some() || self.document.discovery.is_some()
    }

    /// Whether an empty list would be the truth, and not just the silence of a source.
    pub(super) fn is_known(&self) -> bool {
        self.targets.is_some() || !self.document.replicas.is_empty() || self.takes_calls()
    }

    /// Whether the admin address may set its targets and settings.
    pub fn takes_calls(&self) -> bool {
        matches!(self.document.discovery, None | Some(Discovery::Api))
    }

    pub fn problems(&self) -> Vec<String> {
        self.problems.concat()
    }

    /// The targets as followers get them.
    pub fn served_targets(&self) -> Value {
        let mut targets = Targets::of(self.replicas().to_vec());
        targets.is_available = self.is_available();
        targets
            .replicas
            .retain(|replica| !self.drained.contains(&replica.url.to_string()));
        json!(targets)
    }

    /// Tells whether that changed the board. Followers keep what they have until this shim is sure.
    pub fn post(&self, board: &mut Board) -> bool {
        let name = &self.document.name;
        let is_sure = self.targets.is_some() || self.document.discovery.is_none();
        let settings = self.settings.clone().or(is_sure.then(|| json!({})));
        let settings_changed =
            settings.is_some_and(|settings| board.post(protocol::config_key(name), settings));
        (is_sure && board.post(protocol::targets_key(name), self.served_targets()))
            || settings_changed
    }

    fn note(&mut self, part: Part, problems: Vec<String>) {
        self.errors += u64::from(!problems.is_empty());
        let known = &mut self.problems[part as usize];
        for problem in problems.iter().filter(|problem| !known.contains(problem)) {
            tracing::warn!("pool {}: {problem}", self.document.name);
        }
        *known = problems;
    }
}

impl Pool {
    /// Takes a new document. Live targets stay until a new source names others.
    pub fn configure(&mut self, document: PoolConfig, now: Time) {
        let deployment = &mut self.deployment;
        let is_new_source = document.discovery != deployment.document.discovery;
        if is_new_source {
            (deployment.settings, deployment.problems) = Default::default();
        }
        if document.discovery.is_none()
            && (is_new_source || document.replicas != deployment.document.replicas)
        {
            deployment.targets = None;
        }
        deployment.document = document;
        self.reconcile(now);
    }

    /// Takes over what was set on `earlier` while no filter had brought the document.
    pub fn succeed(&mut self, earlier: Self, now: Time) {
        let (own, earlier) = (&mut self.deployment, earlier.deployment);
        if own.takes_calls() {
            own.targets = earlier.targets.or(own.targets.take());
            own.settings = earlier.settings.or(own.settings.take());
            self.reconcile(now);
        }
    }

    /// Takes a source's word. After a malformed one, the last good one stands.
    pub fn update(&mut self, update: Update, now: Time) {
        let (part, error) = match update {
            Update::Trouble(cause) => {
                return self.deployment.note(Part::Source, Vec::from_iter(cause));
            }
            Update::Targets(targets) => (Part::Targets, self.set_targets(&targets, now).err()),
            Update::Settings(settings) => (Part::Settings, self.set_settings(settings, now).err()),
        };
        if let Some(error) = error {
            self.deployment
                .note(part, vec![format!("an update is ignored: {error}")]);
        }
    }

    /// Returns why some targets were skipped.
    pub fn set_targets(&mut self, snapshot: &Value, now: Time) -> Result<Vec<String>, ConfigError> {
        let (targets, skipped) = Targets::read(snapshot)?;
        let skipped: Vec<String> = skipped
            .iter()
            .take(MAX_NAMED)
            .map(|error| format!("a target is skipped: {error}"))
            .collect();
        self.deployment.note(Part::Targets, skipped.clone());
        if self.deployment.targets.as_ref() != Some(&targets) {
            tracing::info!(
                "pool {} has {} targets",
                self.config.name,
                targets.replicas.len()
            );
            self.deployment.targets = Some(targets);
            self.reconcile(now);
        }
        Ok(skipped)
    }

    pub fn set_settings(&mut self, settings: Value, now: Time) -> Result<(), ConfigError> {
        self.deployment.document.with_settings(&settings)?;
        self.deployment.note(Part::Settings, Vec::new());
        if self.deployment.settings.as_ref() != Some(&settings) {
            self.deployment.settings = Some(settings);
            self.reconcile(now);
        }
        Ok(())
    }

    pub fn set_drained(&mut self, url: String, is_drained: bool, now: Time) {
        let drained = &mut self.deployment.drained;
        if is_drained {
            drained.insert(url)
        } else {
            drained.remove(&url)
        };
        self.reconcile(now);
    }
}
