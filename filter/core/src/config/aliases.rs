//! Aliases: the names that clients ask for, and the models and pools that serve them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::pool::PoolConfig;
#[cfg(feature = "schema")]
use crate::model::settings::schema;
use crate::model::settings::{self, ConfigError, require, within};

/// The most names from one source: the document, the admin API or a pool's rewrites.
pub const MAX_ALIASES: usize = 1024;
/// Ends a pattern. Alone, it matches every name.
pub const WILDCARD: &str = "*";
const MAX_TARGETS: usize = 16;
const MAX_FALLBACKS: usize = 8;
const MAX_NAME_BYTES: usize = 256;
const MAX_WEIGHT: u32 = 1_000_000;
const MAX_WAIT: Duration = Duration::from_secs(20 * 60);

/// Where the requests for one name go.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Alias {
    /// Up to 16 targets, which share new conversations by their weights. By default, the model that
    /// was asked for.
    #[serde(deserialize_with = "list")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<ModelOrMap<AliasTarget>>"))]
    pub targets: Vec<AliasTarget>,
    /// Up to 8 more, which are tried in order if a request's target has no replica, is overloaded or
    /// has too short a context.
    #[serde(deserialize_with = "list")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<ModelOrMap<AliasTarget>>"))]
    pub fallbacks: Vec<AliasTarget>,
    /// How long a request may wait for a target before it falls back, up to `20m`. By default, until
    /// it would be refused.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>"))]
    pub max_wait: Option<Duration>,
}

/// A model, and the pool that serves it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AliasTarget {
    /// The model as its engines name it. By default, the name that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The pool. By default it is found as for any request, by route or else by model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// Under `targets`, its share of new conversations, from 0 to 1,000,000. By default, 1. At 0 it
    /// also loses the conversations that it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<u32>,
    /// The most tokens in a prompt and its output. By default, as the engines list it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_model_len: Option<NonZeroU32>,
}

/// The aliases that are not in the document.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct LiveAliases {
    /// Those that the admin API has set. Each replaces the document's alias of its name.
    pub overrides: BTreeMap<String, Alias>,
    /// By pool, the rules of its `InferenceModelRewrite` resources.
    pub rewrites: BTreeMap<String, Rewrites>,
}

/// One pool's rules. Their names are never patterns.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Rewrites {
    /// By name.
    pub exact: BTreeMap<String, Alias>,
    /// For every other name.
    pub catch_all: Option<Alias>,
}

impl Alias {
    /// Reads and validates the alias of this name or pattern: a model's name, or a map.
    pub fn read(name: &str, written: &Value, pools: &[PoolConfig]) -> Result<Self, ConfigError> {
        let ModelOrMap(alias) = settings::deserialize_value::<ModelOrMap<Self>>(written, &[])?;
        alias.validate(name, pools).map(|()| alias)
    }

    /// An alias for these models of one pool, each with its weight.
    pub fn of_rewrite(pool: &PoolConfig, models: &[(String, u32)]) -> Result<Self, ConfigError> {
        // A rule may name a model twice.
        let mut weights = BTreeMap::<_, u32>::new();
        for (model, weight) in models {
            let sum = weights.entry(model).or_default();
            *sum = sum.saturating_add(*weight);
        }
        let target = |(model, weight): (&String, u32)| AliasTarget {
            pool: Some(pool.name.clone()),
            weight: Some(weight),
            ..model.clone().into()
        };
        let alias = Self {
            targets: weights.into_iter().map(target).collect(),
            ..Self::default()
        };
        let checked = alias.validate(WILDCARD, std::slice::from_ref(pool));
        checked.map(|()| alias)
    }

    /// Checks the name of a model or an alias, which ends up in headers and metrics.
    pub fn check_name(name: &str) -> Result<(), ConfigError> {
        let message = "give a name of 1 to 256 bytes, without control characters";
        let is_valid =
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        is_valid
            .then_some(())
            .ok_or_else(|| ConfigError::Syntax(message.into()))
    }

    /// The targets, followed by the fallbacks.
    pub fn all(&self) -> impl Iterator<Item = &AliasTarget> {
        self.targets.iter().chain(&self.fallbacks)
    }

    pub(super) fn validate(&self, name: &str, pools: &[PoolConfig]) -> Result<(), ConfigError> {
        Self::check_name(name)?;
        if name
            .strip_suffix(WILDCARD)
            .unwrap_or(name)
            .contains(WILDCARD)
        {
            let message = "a `*` may only end the name, as in `claude-*`";
            return Err(ConfigError::Syntax(message.into()));
        }
        let message = "give 1 to 16 targets, and at least one a weight above 0";
        let has_weight = self.targets.iter().any(|target| target.weight() > 0);
        let is_valid = has_weight && self.targets.len() <= MAX_TARGETS;
        require(is_valid, "targets", message)?;
        let is_valid = self.fallbacks.len() <= MAX_FALLBACKS;
        require(is_valid, "fallbacks", "must be at most 8")?;
        if let Some(max_wait) = self.max_wait {
            require(max_wait <= MAX_WAIT, "max_wait", "must be at most 20m")?;
            let message = "has no effect without `fallbacks`; to refuse sooner, set queue_timeout";
            require(!self.fallbacks.is_empty(), "max_wait", message)?;
        }
        for (key, targets) in [("targets", &self.targets), ("fallbacks", &self.fallbacks)] {
            let mut labels = BTreeSet::new();
            for (index, target) in targets.iter().enumerate() {
                let place = format!("{key}[{index}]");
                within(&place, target.validate(pools))?;
                let is_new = labels.insert(target.label(name));
                require(is_new, &place, "is listed twice")?;
                let message = "fallbacks are tried in order, and take no weight";
                require(key == "targets" || target.weight.is_none(), &place, message)?;
            }
        }
        Ok(())
    }
}

impl AliasTarget {
    /// Its weight among an alias's targets.
    pub fn weight(&self) -> u32 {
        self.weight.unwrap_or(1)
    }

    /// Its name in metrics: `model` or `model@pool`. The alias stands in for a model that is not given.
    pub fn label(&self, alias: &str) -> String {
        let model = self.model.as_deref().unwrap_or(alias);
        match &self.pool {
            Some(pool) => format!("{model}@{pool}"),
            None => model.into(),
        }
    }

    fn validate(&self, pools: &[PoolConfig]) -> Result<(), ConfigError> {
        if let Some(model) = &self.model {
            within("model", Alias::check_name(model))?;
        }
        let names = Vec::from_iter(pools.iter().map(|pool| &*pool.name));
        if let Some(pool) = self.pool.as_deref().filter(|pool| !names.contains(pool)) {
            let cause = settings::unknown("pool", pool, &names);
            return Err(ConfigError::at("pool", cause));
        }
        let is_valid = self.weight() <= MAX_WEIGHT;
        require(is_valid, "weight", "must be at most 1000000")
    }
}

impl From<String> for AliasTarget {
    fn from(model: String) -> Self {
        Self {
            model: Some(model),
            ..Self::default()
        }
    }
}

/// A setting that is a map, or for short the name of a model.
pub(super) struct ModelOrMap<T>(T);

trait Shorthand: Sized {
    fn of_model(model: String) -> Self;

    /// Fills in the defaults of a map.
    fn complete(self) -> Self {
        self
    }
}

impl Shorthand for AliasTarget {
    fn of_model(model: String) -> Self {
        model.into()
    }
}

impl Shorthand for Alias {
    fn of_model(model: String) -> Self {
        Self {
            targets: vec![model.into()],
            ..Self::default()
        }
    }

    fn complete(mut self) -> Self {
        if self.targets.is_empty() && !self.fallbacks.is_empty() {
            self.targets.push(AliasTarget::default());
        }
        self
    }
}

impl<'de, T: Shorthand + Deserialize<'de>> Deserialize<'de> for ModelOrMap<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ModelOrMapVisitor(PhantomData))
    }
}

struct ModelOrMapVisitor<T>(PhantomData<T>);

impl<'de, T: Shorthand + Deserialize<'de>> Visitor<'de> for ModelOrMapVisitor<T> {
    type Value = ModelOrMap<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the name of a model, or a map")
    }

    fn visit_str<E: de::Error>(self, model: &str) -> Result<Self::Value, E> {
        Ok(ModelOrMap(T::of_model(model.into())))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        let written = T::deserialize(de::value::MapAccessDeserializer::new(map))?;
        Ok(ModelOrMap(written.complete()))
    }
}

fn list<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<AliasTarget>, D::Error> {
    let targets = Vec::<ModelOrMap<AliasTarget>>::deserialize(list)?;
    Ok(targets.into_iter().map(|target| target.0).collect())
}

pub(super) fn by_name<'de, D: Deserializer<'de>>(
    map: D,
) -> Result<BTreeMap<String, Alias>, D::Error> {
    let aliases = BTreeMap::<String, ModelOrMap<Alias>>::deserialize(map)?.into_iter();
    Ok(aliases.map(|(name, alias)| (name, alias.0)).collect())
}
