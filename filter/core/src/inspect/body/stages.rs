//! The fields that prevent a request from being split between a prefill and a decode engine.

use super::json::{Reader, Result};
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
        use Field::*;
        let has = |field: Field| self.0 & 1 << field as u8 != 0;
        Some(match () {
            _ if has(ReturnLogprob) && has(LogprobStart) => "logprob_start_len",
            _ if has(Echo) && has(Logprobs) => "echo",
            _ if has(PromptLogprobs) => "prompt_logprobs",
            _ if has(RoutedExperts) => "return_routed_experts",
            _ if has(HiddenStates) => "return_hidden_states",
            _ if has(Session) => "session_params",
            _ => return None,
        })
    }
}
