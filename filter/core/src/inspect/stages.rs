//! The fields that ask for what only the replica that prefills has, or only the one that decodes.

use super::Result;
use super::json::Reader;
use super::values::{any, flag, is_set, number};
use crate::model::Api;

#[derive(Clone, Copy)]
pub enum Field {
    ReturnLogprob,
    LogprobStart,
    Echo,
    Logprobs,
    PromptLogprobs,
    RoutedExperts,
    HiddenStates,
    Session,
}

impl Field {
    pub fn named(api: Api, name: &[u8]) -> Option<Self> {
        use Api::{Chat, Completions, Generate};
        Some(match (api, name) {
            (Generate, b"return_logprob") => Self::ReturnLogprob,
            (Generate, b"logprob_start_len") => Self::LogprobStart,
            (Completions, b"echo") => Self::Echo,
            (Completions, b"logprobs") => Self::Logprobs,
            (Chat | Completions, b"prompt_logprobs") => Self::PromptLogprobs,
            (Chat | Completions | Generate, b"return_routed_experts") => Self::RoutedExperts,
            (Chat | Completions | Generate, b"return_hidden_states") => Self::HiddenStates,
            (Chat | Completions | Generate, b"session_params") => Self::Session,
            _ => return None,
        })
    }
}

/// A bit for each [`Field`] that is in effect.
#[derive(Default)]
pub struct Stages(u8);

impl Stages {
    pub fn read(&mut self, field: Field, json: &mut Reader) -> Result<()> {
        let is_on = match field {
            Field::ReturnLogprob | Field::Echo | Field::RoutedExperts | Field::HiddenStates => {
                any(json, |json| Ok(flag(json)? == Some(true)))?
            }
            Field::LogprobStart => any(json, |json| Ok(number(json)? >= Some(0.0)))?,
            Field::Logprobs | Field::PromptLogprobs | Field::Session => is_set(json)?,
        };
        self.0 = self.0 & !(1 << field as u8) | u8::from(is_on) << field as u8;
        Ok(())
    }

    /// The field that needs both stages on one replica.
    pub fn unsplittable(&self) -> Option<&'static str> {
        let has = |field: Field| self.0 & 1 << field as u8 != 0;
        let needs = [
            (
                has(Field::ReturnLogprob) && has(Field::LogprobStart),
                "logprob_start_len",
            ),
            (has(Field::Echo) && has(Field::Logprobs), "echo"),
            (has(Field::PromptLogprobs), "prompt_logprobs"),
            (has(Field::RoutedExperts), "return_routed_experts"),
            (has(Field::HiddenStates), "return_hidden_states"),
            (has(Field::Session), "session_params"),
        ];
        needs
            .into_iter()
            .find_map(|(is_needed, name)| is_needed.then_some(name))
    }
}
