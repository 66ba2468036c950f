//! The models that a replica lists, and the other names that its engine takes for them.

use std::collections::BTreeMap;

use warmpath_core::model::messages::{Engine, Member, Membership};
use warmpath_core::model::{ANY_NAME, ANY_TAGGED_NAME};

use crate::engine::{Listing, Model, ProbeTarget, Profile};

/// What SGLang's own examples and tools call its model.
const DEFAULT_NAME: &str = "default";

/// Whether an engine takes `alias` only because it does not check names.
pub fn is_unchecked(alias: &str) -> bool {
    alias == DEFAULT_NAME || is_wildcard(alias)
}

pub fn is_wildcard(alias: &str) -> bool {
    [ANY_NAME, ANY_TAGGED_NAME].contains(&alias)
}

#[derive(Debug, Default)]
pub struct Names {
    pub listed: Listed,
    /// The model of each other name that the engine takes. The pool decides which are safe to use.
    pub aliases: BTreeMap<String, String>,
    /// Whether the engine loads models on demand, as llama.cpp's router does.
    pub loads_on_demand: bool,
    /// The first base model that is loaded.
    loaded: Option<String>,
}

/// What `/v1/models` has said.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Listed {
    #[default]
    NeverAnswered,
    Nothing,
    Models(Vec<String>),
}

impl Names {
    pub fn inherit(member: &Member, membership: &Membership) -> Self {
        let model_of =
            |alias: &String| Some((alias.clone(), membership.aliases.get(alias)?.clone()));
        Self {
            listed: match &member.models[..] {
                [] if member.serves_any_model && member.reachable => Listed::Nothing,
                [] => Listed::NeverAnswered,
                models => Listed::Models(models.to_vec()),
            },
            aliases: member.aliases.iter().filter_map(model_of).collect(),
            ..Self::default()
        }
    }

    pub fn lists_exactly(&self, models: &[Model]) -> bool {
        matches!(&self.listed, Listed::Models(ids) if ids.iter().eq(models.iter().map(|model| &model.id)))
    }

    pub fn update(&mut self, listing: Listing, engine: Engine, profile: &Profile) {
        let has_listed = matches!(self.listed, Listed::Models(_));
        let models = match listing {
            // A server of unknown kind may keep an empty list only to have the route.
            Listing::Models(models)
                if !models.is_empty() || has_listed || engine != Engine::Unknown =>
            {
                models
            }
            _ if has_listed => return,
            _ => return self.listed = Listed::Nothing,
        };
        let bases = Vec::from_iter(models.iter().filter(|model| model.parent.is_none()));
        self.loads_on_demand = bases.iter().any(|model| model.is_loaded.is_some());
        let loaded = bases.iter().find(|model| model.is_loaded != Some(false));
        self.loaded = loaded.map(|model| model.id.clone());

        self.aliases.clear();
        for model in &models {
            let untagged = model.id.strip_suffix(":latest");
            let own = model.aliases.iter().map(String::as_str);
            let aliases = own
                .filter(|_| engine == Engine::LlamaCpp)
                .chain(untagged.filter(|_| engine == Engine::Ollama));
            self.aliases
                .extend(aliases.map(|alias| (alias.into(), model.id.clone())));
        }
        let unchecked: &[&str] = match engine {
            // Any other name may be that of an adapter which has just been loaded or dropped.
            Engine::Sglang if profile.has_lora => &[DEFAULT_NAME],
            Engine::Sglang => &[DEFAULT_NAME, ANY_NAME],
            Engine::LlamaCpp | Engine::TensorRtLlm if !self.loads_on_demand => {
                &[DEFAULT_NAME, ANY_NAME, ANY_TAGGED_NAME]
            }
            _ => &[],
        };
        if let [only] = bases[..] {
            let aliases = unchecked.iter().map(|&name| (name.into(), only.id.clone()));
            self.aliases.extend(aliases);
        }
        self.listed = Listed::Models(models.into_iter().map(|model| model.id).collect());
    }

    /// A model that can be probed without having the engine load it.
    pub fn probe_target(&self, configured: Option<&String>) -> ProbeTarget {
        match &self.loaded {
            None if self.loads_on_demand => ProbeTarget::Nothing,
            loaded => ProbeTarget::Model(loaded.as_ref().or(configured).cloned()),
        }
    }
}
