//! Policy classes sort requests into queues, each with its own order, weight and limits.
//!
//! The format is that of NVIDIA Dynamo's policy file, with a few more keys. A request's model
//! selects a [`Profile`]. Within the profile, the request's hint names either a [`Class`] or a
//! family of classes, which has one class for each range of uncached prompt lengths.

mod class;
mod profile;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

pub use self::class::{Class, Order, QueueLimits};
pub use self::profile::{MAX_CLASSES, Profile};
use super::dynamo::{RequestClassifier, Router, Sections, WorkerSelection};
use crate::model::ClassId;

/// The most models that may have a profile of their own.
pub const MAX_MODEL_PROFILES: usize = 256;

/// A validated policy file. The default has one class, with late binding.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "RawPolicyFile")]
#[cfg_attr(
    feature = "schema",
    schemars(with = "RawPolicyFile", description = "A policy file.")
)]
pub struct Classes {
    profiles: Vec<Profile>,
    /// The parts of the file that are not about queues.
    pub(super) sections: Sections,
}

impl Default for Classes {
    fn default() -> Self {
        Self {
            profiles: vec![Profile::built_in()],
            sections: Sections::default(),
        }
    }
}

impl Classes {
    /// The root or built-in profile, followed by the models' profiles, sorted by name.
    pub fn profiles(&self) -> &[Profile] {
        &self.profiles
    }

    /// The classes of all profiles.
    pub(super) fn all(&self) -> impl Iterator<Item = &Class> {
        self.profiles.iter().flat_map(|profile| &profile.classes)
    }

    /// Whether any class comes from a policy file.
    pub(super) fn are_declared(&self) -> bool {
        let built_in = Class::built_in();
        self.all()
            .any(|class| !class.is_added && *class != built_in)
    }

    /// Whether a class from a policy file sets `late_binding`.
    pub(super) fn declares_late_binding(&self) -> bool {
        let mut profiles = self.profiles.iter();
        profiles.any(|profile| {
            *profile != Profile::built_in()
                && profile.classes.iter().any(|class| class.late_binding)
        })
    }

    /// The class of a request that has `uncached` tokens to prefill. An unknown hint is ignored.
    pub fn classify(&self, model: Option<&str>, hint: Option<&str>, uncached: u32) -> ClassId {
        let index = self.profile_of(model);
        let profile = self.profiles.get(index);
        ClassId {
            profile: index as u16,
            class: profile.map_or(0, |profile| profile.classify(hint, uncached)),
        }
    }

    /// The class of batch work: the one that `hint` names if that is for batch work, or else the first that is.
    pub fn classify_batch(&self, model: Option<&str>, hint: Option<&str>) -> ClassId {
        let named = self.classify(model, hint, 0);
        let profile = self.profiles.get(usize::from(named.profile));
        let first = profile.and_then(|profile| profile.classes.iter().position(|it| it.is_batch));
        match first.filter(|_| !self.is_batch(named)) {
            Some(class) => ClassId {
                class: class as u16,
                ..named
            },
            None => named,
        }
    }

    /// Whether the class that `id` names runs on spare capacity.
    pub(crate) fn is_batch(&self, id: ClassId) -> bool {
        self.class(id).is_some_and(|class| class.is_batch)
    }

    /// Gives each profile a class for batch work, with this `deadline`, unless it has one.
    pub(super) fn add_batch_classes(&mut self, deadline: Duration) {
        for Profile { classes, .. } in &mut self.profiles {
            if !classes.iter().any(|class| class.is_batch) {
                let mut name = String::from("batch");
                while classes.iter().any(|class| class.name == name) {
                    name.insert_str(0, "spare-");
                }
                classes.push(Class::for_batch_work(name, deadline));
            }
        }
    }

    /// The class that `id` names, if there is one.
    pub fn class(&self, id: ClassId) -> Option<&Class> {
        let profile = self.profiles.get(usize::from(id.profile))?;
        profile.classes.get(usize::from(id.class))
    }

    /// Whether the profile of `model` refuses a request that gives `hint`, instead of ignoring it.
    pub(crate) fn rejects(&self, model: Option<&str>, hint: &str) -> bool {
        let profile = self.profiles.get(self.profile_of(model));
        profile.is_some_and(|profile| profile.rejects(hint))
    }

    fn profile_of(&self, model: Option<&str>) -> usize {
        self.profiles
            .binary_search_by_key(&model, |profile| profile.model.as_deref())
            .unwrap_or(0)
    }
}

/// The root profile's keys are repeated here, because `serde(flatten)` would accept misspelt keys.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of policy settings")]
struct RawPolicyFile {
    /// In a profile without families, the class of a request that names none. A single class needs
    /// no default.
    default_policy_class: Option<String>,
    /// The family of a request that names no valid class or family.
    default_policy_family: Option<String>,
    /// 1 to 64 named ranges of uncached prompt tokens, which select a class within a family.
    uncached_isl_buckets: Option<Vec<profile::UncachedBucket>>,
    /// 1 to 64 classes, in the order in which the scheduler visits them.
    policy_classes: Option<Vec<Class>>,
    /// Up to 256 model names, each with its own profile of classes.
    models: Option<BTreeMap<String, Profile>>,
    /// Dynamo's choice of a policy for each stage. It applies unless the pool sets `policy`.
    worker_selection: Option<WorkerSelection>,
    /// Dynamo's settings for tracking caches and load.
    router: Option<Router>,
    /// Dynamo's plugin that holds and classifies requests.
    request_classifier: Option<RequestClassifier>,
}

impl TryFrom<RawPolicyFile> for Classes {
    type Error = String;

    fn try_from(raw: RawPolicyFile) -> Result<Self, String> {
        let models = raw.models.unwrap_or_default();
        let sections = Sections {
            router: raw.router,
            worker_selection: raw.worker_selection,
            request_classifier: raw.request_classifier,
        };
        if models.len() > MAX_MODEL_PROFILES {
            let count = models.len();
            return Err(format!(
                "models: {count} given; keep at most {MAX_MODEL_PROFILES}"
            ));
        }
        if models.contains_key("") {
            return Err("models: a name is empty; use the name that requests give".into());
        }

        let root = match raw.policy_classes {
            Some(policy_classes) => Profile::try_from(profile::RawProfile {
                default_policy_class: raw.default_policy_class,
                default_policy_family: raw.default_policy_family,
                uncached_isl_buckets: raw.uncached_isl_buckets,
                policy_classes,
            })?,
            None if raw.default_policy_family.is_some() || raw.uncached_isl_buckets.is_some() => {
                return Err(profile::FAMILY_KEYS_GO_TOGETHER.into());
            }
            None if raw.default_policy_class.is_some() => {
                return Err("default_policy_class: needs policy_classes".into());
            }
            None if models.is_empty() && sections == Sections::default() => {
                return Err("no profile given; set policy_classes, or models".into());
            }
            None => Profile::built_in(),
        };
        let mut profiles = vec![root];
        for (model, mut profile) in models {
            profile.model = Some(model);
            profiles.push(profile);
        }
        Ok(Self { profiles, sections })
    }
}
