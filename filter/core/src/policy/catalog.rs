//! The policies that a configuration can name: the built-in ones, and those that a program
//! registers.

use std::sync::{PoisonError, RwLock};

use serde::de::DeserializeOwned;

use super::basic::{LeastRequest, PowerOfTwo, Random, RoundRobin};
use super::eta::Eta;
use super::prefix_aware::PrefixAware;
use super::two_tier::TwoTier;
use super::{CacheAware, KvCost, Policy, Sessions};
use crate::model::settings::{self, ConfigError, Settings};

type Entry = (
    &'static str,
    fn(&Settings) -> Result<Box<dyn Policy>, ConfigError>,
);

/// One list gives both the constructors and the schemas, so that no policy lacks either.
macro_rules! built_in {
    ($($name:literal => $policy:ty,)*) => {
        const BUILT_IN: &[Entry] = &[$(($name, build::<$policy>)),*];

        #[cfg(feature = "schema")]
        impl PolicyChoice {
            /// Each built-in policy's name, and the schema of its `policy_params`.
            pub(crate) const SCHEMAS: &[(&str, settings::schema::Generate)] =
                &[$(($name, <$policy as schemars::JsonSchema>::json_schema)),*];
        }
    };
}

built_in! {
    "eta" => Eta,
    "power-of-two" => PowerOfTwo,
    "least-request" => LeastRequest,
    "round-robin" => RoundRobin,
    "random" => Random,
    "kv-cost" => KvCost,
    "two-tier" => TwoTier,
    "prefix-aware" => PrefixAware,
    "cache-aware" => CacheAware,
    "session-aware" => Sessions,
}

static REGISTERED: RwLock<Vec<Entry>> = RwLock::new(Vec::new());

/// Lets a configuration say `policy: name`. `P` is deserialised from the map `policy_params`.
///
/// Call this at the start of both the module and the shim.
pub fn register<P: Policy + DeserializeOwned + 'static>(name: &'static str) {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    registered.push((name, build::<P>));
}

fn build<P: Policy + DeserializeOwned + 'static>(
    params: &Settings,
) -> Result<Box<dyn Policy>, ConfigError> {
    Ok(Box::new(settings::deserialize::<P>(params, &[])?))
}

/// A policy's name with validated parameters.
#[derive(Clone, Debug)]
pub struct PolicyChoice {
    entry: Entry,
    params: Settings,
}

impl PolicyChoice {
    pub(crate) fn new(name: &str, params: Settings) -> Result<Self, ConfigError> {
        let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
        let known = || BUILT_IN.iter().chain(&*registered);
        let Some(&entry) = known().rfind(|(other, _)| *other == name) else {
            let names: Vec<&str> = known().map(|(name, _)| *name).collect();
            return Err(ConfigError::at(
                "policy",
                settings::unknown("value", name, &names),
            ));
        };
        entry.1(&params).map_err(|error| error.under("policy_params"))?;
        Ok(Self { entry, params })
    }

    /// Whether a configuration can say `policy: name`.
    pub(crate) fn exists(name: &str) -> bool {
        let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
        BUILT_IN
            .iter()
            .chain(&*registered)
            .any(|(other, _)| *other == name)
    }

    /// The policy's name in a configuration.
    pub fn name(&self) -> &'static str {
        self.entry.0
    }

    /// Makes a new instance of the policy.
    pub fn build(&self) -> Box<dyn Policy> {
        // The parameters were accepted once, so this fails only if `Deserialize` is not
        // deterministic.
        self.entry.1(&self.params).unwrap_or_else(|_| Box::new(Eta {}))
    }
}

impl Default for PolicyChoice {
    fn default() -> Self {
        Self {
            entry: ("eta", build::<Eta>),
            params: Settings::new(),
        }
    }
}

impl PartialEq for PolicyChoice {
    fn eq(&self, other: &Self) -> bool {
        (self.name(), &self.params) == (other.name(), &other.params)
    }
}
