//! The kinds of engine that may get a request. They read some fields differently.

use crate::model::messages::Engine;

const KINDS: [Engine; 6] = [
    Engine::Unknown,
    Engine::Vllm,
    Engine::Sglang,
    Engine::LlamaCpp,
    Engine::Ollama,
    Engine::TensorRtLlm,
];

/// A set of kinds of engine. An empty one stands for an unknown engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Engines(u8);

impl Engines {
    /// Those of both sets.
    pub fn and(self, others: Self) -> Self {
        Self(self.0 | others.0)
    }

    /// Whether there are several kinds.
    pub fn are_mixed(self) -> bool {
        self.0.count_ones() > 1
    }

    /// At least one.
    pub(super) fn each(self) -> impl Iterator<Item = Engine> {
        let bits = if self.0 == 0 {
            bit(Engine::Unknown)
        } else {
            self.0
        };
        KINDS.into_iter().filter(move |kind| bits & bit(*kind) != 0)
    }

    pub(super) fn are_all(self, kinds: &[Engine]) -> bool {
        self.each().all(|kind| kinds.contains(&kind))
    }

    pub(super) fn are_none(self, kinds: &[Engine]) -> bool {
        !self.each().any(|kind| kinds.contains(&kind))
    }
}

impl FromIterator<Engine> for Engines {
    fn from_iter<I: IntoIterator<Item = Engine>>(kinds: I) -> Self {
        Self(kinds.into_iter().fold(0, |bits, kind| bits | bit(kind)))
    }
}

fn bit(kind: Engine) -> u8 {
    1 << kind as u8
}
