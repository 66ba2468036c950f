//! What a pool should be: its document, and what its source and its operator have said since.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use warmpath_core::Time;
use warmpath_core::config::{
    ConfigError, Discovery, PoolConfig, ReplicaConfig, ReplicaUrl, Targets,
};
use warmpath_core::model::messages::Membership;

use crate::board::Board;
use crate::discovery::{Update, config_key, targets_key};

/// The most skipped targets that are named.
const MAX_NAMED: usize = 20;

/// A pool's targets and settings.
#[derive(Debug)]
pub struct Deployment {
    document: PoolConfig,
    /// The last good targets. Until there are any, the document's replicas stand.
    targets: Option<Targets>,
    settings: Option<Value>,
    /// The source's objectives, once it has said. They reach the filters in `settings`.
    objectives: Option<BTreeMap<String, i32>>,
    /// The URLs of the replicas that an operator has drained.
    pub(crate) drained: BTreeSet<String>,
    /// When the requests of some of those replicas move, in nanoseconds.
    pub(crate) deadlines: BTreeMap<String, u64>,
    /// How many updates were malformed, and how often the source failed.
    pub(crate) errors: u64,
    /// Whether the pool has yet to follow a change.
    pub(crate) is_changed: bool,
    /// What is wrong now, by [`Part`].
    problems: [Vec<String>; 5],
    /// The keys whose last change in the document has had no effect.
    hidden_edits: BTreeSet<String>,
}

/// Whether a replica is out of service by an operator's wish.
#[derive(Clone, Copy, Debug)]
pub enum Drain {
    /// It takes requests.
    No,
    /// It takes none, and finishes those that it has.
    Yes,
    /// The same, but at this time its requests move to other replicas.
    Until(Time),
}

#[derive(Clone, Copy)]
enum Part {
    Source,
    Targets,
    Settings,
    Rewrites,
    Overrides,
}

/// What the filters keep for a shim that restarts.
#[derive(Default, Deserialize, Serialize)]
struct SavedState {
    targets: Option<Value>,
    drained: BTreeSet<String>,
    #[serde(default)]
    deadlines: BTreeMap<String, u64>,
}

impl Deployment {
    pub(crate) fn inherit(document: PoolConfig, membership: &Membership) -> Self {
        let saved: SavedState = serde_json::from_str(&membership.saved_state).unwrap_or_default();
        let mut deployment = Self {
            document,
            targets: saved
                .targets
                .and_then(|targets| Some(Targets::read(&targets).ok()?.0)),
            settings: serde_json::from_str(&membership.settings).ok(),
            objectives: None,
            drained: saved.drained,
            deadlines: saved.deadlines,
            errors: 0,
            is_changed: false,
            problems: Default::default(),
            hidden_edits: BTreeSet::new(),
        };
        deployment.changed();
        deployment
    }

    pub(crate) fn saved_state(&self) -> String {
        let targets = self.targets.as_ref().map(|targets| json!(targets));
        json!(SavedState {
            targets,
            drained: self.drained.clone(),
            deadlines: self.deadlines.clone(),
        })
        .to_string()
    }

    /// The document with the live settings, unless they do not fit it.
    pub(crate) fn config(&self) -> PoolConfig {
        let live = self
            .settings
            .as_ref()
            .and_then(|live| self.document.with_settings(live).ok());
        live.unwrap_or_else(|| self.document.clone())
    }

    /// The settings that override the document's.
    pub fn settings(&self) -> Option<&Value> {
        self.settings.as_ref()
    }

    /// The replicas that the pool should have.
    pub fn replicas(&self) -> &[ReplicaConfig] {
        self.targets
            .as_ref()
            .map_or(&self.document.replicas, |targets| &targets.replicas)
    }

    pub(crate) fn is_available(&self) -> bool {
        self.targets
            .as_ref()
            .is_none_or(|targets| targets.is_available)
    }

    /// Whether replicas come and go, so that having none is no fault.
    pub(crate) fn is_live(&self) -> bool {
        self.targets.is_some() || self.document.discovery.is_some()
    }

    /// Whether an empty list would be the truth, and not just the silence of a source.
    pub(crate) fn is_known(&self) -> bool {
        self.targets.is_some() || !self.document.replicas.is_empty() || self.is_set_by_api()
    }

    /// Whether the admin API may set the targets and settings.
    pub fn is_set_by_api(&self) -> bool {
        matches!(self.document.discovery, None | Some(Discovery::Api))
    }

    pub(crate) fn problems(&self) -> Vec<String> {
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

    /// Posts the targets and settings for followers, and returns whether they are new. Followers
    /// keep what they have until this shim has heard from its own source.
    pub(crate) fn post(&self, board: &mut Board) -> bool {
        let name = &self.document.name;
        let is_sure = self.targets.is_some() || self.document.discovery.is_none();
        let settings = self.settings.clone().or(is_sure.then(|| json!({})));
        let settings_changed =
            settings.is_some_and(|settings| board.post(config_key(name), settings));
        (is_sure && board.post(targets_key(name), self.served_targets())) || settings_changed
    }

    /// Takes a new document. Live targets stay until a new source names others.
    pub(crate) fn set_document(&mut self, document: PoolConfig) {
        let is_new_source = document.discovery != self.document.discovery;
        if is_new_source {
            (self.settings, self.objectives, self.problems) = Default::default();
        }
        if document.discovery.is_none()
            && (is_new_source || document.replicas != self.document.replicas)
        {
            self.targets = None;
        }
        let live = self.live_keys();
        let edited = live.filter(|key| document.written(key) != self.document.written(key));
        let mut edited = BTreeSet::from_iter(edited.cloned());
        edited.extend((document.replicas != self.document.replicas).then(|| "replicas".into()));
        self.hidden_edits.append(&mut edited);
        self.document = document;
        self.merge_objectives();
        self.review_hidden_edits();
        self.changed();
    }

    /// Takes over what the admin API set on `earlier` before any filter had brought the document.
    pub(crate) fn take_over(&mut self, earlier: Self) {
        if self.is_set_by_api() {
            self.targets = earlier.targets.or(self.targets.take());
            self.settings = earlier.settings.or(self.settings.take());
            self.changed();
        }
    }

    /// Takes a source's update. After a malformed update, the last good one stands.
    pub(crate) fn update(&mut self, update: Update) {
        let (part, error) = match update {
            Update::Trouble(cause) => {
                return self.set_problems(Part::Source, Vec::from_iter(cause));
            }
            Update::Objectives(objectives) => {
                self.objectives = Some(objectives);
                return self.merge_objectives();
            }
            Update::Targets(targets) => (Part::Targets, self.set_targets(&targets).err()),
            Update::Settings(settings) => (Part::Settings, self.set_settings(settings).err()),
        };
        if let Some(error) = error {
            self.set_problems(part, vec![format!("an update is ignored: {error}")]);
        }
    }

    /// Replaces the replicas, and returns why some targets were skipped.
    pub fn set_targets(&mut self, snapshot: &Value) -> Result<Vec<String>, ConfigError> {
        let (targets, skipped) = Targets::read(snapshot)?;
        let skipped = skipped.iter().take(MAX_NAMED);
        let skipped = Vec::from_iter(skipped.map(|error| format!("a target is skipped: {error}")));
        self.set_problems(Part::Targets, skipped.clone());
        if self.targets.as_ref() != Some(&targets) {
            let (pool, count) = (&self.document.name, targets.replicas.len());
            match (self.is_available(), targets.is_available) {
                (true, false) => tracing::warn!("pool {pool} is unavailable, as its targets say"),
                (false, true) => tracing::info!("pool {pool} is available again"),
                _ => {}
            }
            tracing::info!("pool {pool} has {count} targets");
            self.targets = Some(targets);
            self.review_hidden_edits();
            self.changed();
        }
        Ok(skipped)
    }

    /// Replaces the settings that override the document's.
    pub fn set_settings(&mut self, settings: Value) -> Result<(), ConfigError> {
        self.document.with_settings(&settings)?;
        self.set_problems(Part::Settings, Vec::new());
        if self.settings.as_ref() != Some(&settings) {
            let pool = &self.document.name;
            tracing::info!("pool {pool} has these live settings over its file's: {settings}");
            (self.settings, self.is_changed) = (Some(settings), true);
            self.review_hidden_edits();
        }
        Ok(())
    }

    /// The keys that a controller or the admin API overrides.
    fn live_keys(&self) -> impl Iterator<Item = &String> {
        // A source's objectives only add to the document's.
        let live = self.settings.as_ref().filter(|_| self.objectives.is_none());
        live.and_then(Value::as_object)
            .into_iter()
            .flat_map(|it| it.keys())
    }

    fn review_hidden_edits(&mut self) {
        let mut edits = std::mem::take(&mut self.hidden_edits);
        let live = self.settings.clone().unwrap_or_default();
        edits.retain(|key| match &**key {
            "replicas" => self.is_set_by_api() && self.replicas() != self.document.replicas,
            _ => live
                .get(key)
                .is_some_and(|it| Some(it) != self.document.written(key)),
        });
        let pool = &self.document.name;
        let problem = |key: &String| {
            let (source, route) = match &**key {
                "replicas" => ("targets that the admin API has set", "targets"),
                _ => ("live settings", "config"),
            };
            format!(
                "the file's change to `{key}` has no effect, because {source} override it; see /v1/pools/{pool}/{route}"
            )
        };
        let problems = edits.iter().map(problem).collect();
        self.hidden_edits = edits;
        self.set_problems(Part::Overrides, problems);
    }

    /// Makes live settings of the source's objectives and the document's, which win. A source that
    /// has objectives has no other settings.
    fn merge_objectives(&mut self) {
        let Some(mut priorities) = self.objectives.clone() else {
            return;
        };
        let admission = &self.document.admission;
        let settings = (!priorities.is_empty()).then(|| {
            let own = admission.objectives.iter();
            priorities.extend(own.map(|(name, objective)| (name.clone(), objective.priority)));
            let entry = |(name, priority)| (name, json!({"priority": priority}));
            json!({"objectives": BTreeMap::from_iter(priorities.into_iter().map(entry))})
        });
        if settings.is_some() && self.settings.is_none() && !admission.trust_objectives {
            tracing::warn!(
                "pool {}: its InferenceObjectives are ignored; set trust_objectives: true if clients may choose them",
                self.document.name
            );
        }
        self.is_changed |= self.settings != settings;
        self.settings = settings;
    }

    pub(crate) fn set_rewrite_problems(&mut self, problems: Vec<String>) {
        self.set_problems(Part::Rewrites, problems);
    }

    pub(crate) fn set_drained(&mut self, url: &ReplicaUrl, drain: Drain) {
        let url = url.to_string();
        if let Drain::Until(deadline) = drain {
            // A caller repeats its call to see what is left, and that must not put the deadline off.
            let known = self.deadlines.entry(url.clone()).or_insert(u64::MAX);
            *known = deadline.as_nanos().min(*known);
        }
        match drain {
            Drain::No if self.drained.remove(&url) => tracing::info!("{url} is resumed"),
            Drain::Yes | Drain::Until(_) if self.drained.insert(url.clone()) => {
                tracing::info!("{url} is drained, and gets no new requests until it is resumed")
            }
            _ => {}
        }
        self.changed();
    }

    /// A replica that has left is no longer drained, or its address's next owner would be.
    fn changed(&mut self) {
        if !self.drained.is_empty() {
            let urls =
                BTreeSet::from_iter(self.replicas().iter().map(|target| target.url.to_string()));
            self.drained.retain(|url| urls.contains(url));
        }
        self.deadlines.retain(|url, _| self.drained.contains(url));
        self.is_changed = true;
    }

    fn set_problems(&mut self, part: Part, problems: Vec<String>) {
        self.errors += u64::from(!problems.is_empty() && !matches!(part, Part::Overrides));
        let known = &mut self.problems[part as usize];
        for problem in problems.iter().filter(|problem| !known.contains(problem)) {
            tracing::warn!("pool {}: {problem}", self.document.name);
        }
        *known = problems;
    }
}
