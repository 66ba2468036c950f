//! The fields with which a client could steer an engine, or have it dial a host.

use super::digest::Keys;
use super::hash::Digest;
use super::json::{Kind, Reader, Result};
use super::values::{flag, is_set, number};

/// Fields that change what is asked for. An untrusted request with one is refused, since dropping
/// the field would give a misleading answer.
const REFUSED: [&str; 23] = [
    "priority",
    // vLLM.
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
    // SGLang.
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "decode_tp_size",
    "routed_dp_rank",
    "data_parallel_rank",
    "disagg_prefill_dp_rank",
    "encoder_urls",
    "encoder_handoff",
    "need_wait_for_mm_inputs",
    "num_items_assigned",
    "http_worker_ipc",
    "kv_hints",
    "lora_id",
    // llama.cpp.
    "id_slot",
    "lora",
    // TensorRT-LLM.
    "disaggregated_params",
    "lora_request",
];

/// Fields that ordinary clients send, and that can be dropped without changing the answer.
pub const DROPPED: [&str; 6] = [
    "rid",
    "request_id",
    "session_id",
    "routing_key",
    "cache_prompt",
    "keep_alive",
];

/// The entry of `REFUSED` or `DROPPED` that equals `name`.
pub fn named(name: &[u8]) -> Option<&'static str> {
    let mut fields = REFUSED.iter().chain(&DROPPED);
    fields.find(|field| field.as_bytes() == name).copied()
}

/// The steering fields in a body. Any occurrence of a repeated key counts, since parsers differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Steering {
    /// The first field for which an untrusted request is refused.
    pub refused: Option<&'static str>,
    /// The first field that is [taken out](super::Inspector::without_hints) of an untrusted request.
    pub dropped: Option<&'static str>,
}

impl Steering {
    /// Consumes the value of the field `name`.
    pub(super) fn read(&mut self, name: &'static str, json: &mut Reader) -> Result<()> {
        let is_dropped = DROPPED.contains(&name);
        let is_harmless = match name {
            _ if json.peek()? == Kind::Null => json.skip().map(|()| true)?,
            "priority" => number(json)? == Some(0.0),
            "id_slot" => number(json)? == Some(-1.0),
            "cache_prompt" => flag(json)? == Some(true),
            "need_wait_for_mm_inputs" => flag(json)? == Some(false),
            _ if is_dropped => !is_set(json)?,
            _ => Digest::of_field(json, Keys::Data)?.is_blank(),
        };
        match is_dropped {
            _ if is_harmless => {}
            true => self.dropped = self.dropped.or(Some(name)),
            false => self.refuse(name),
        }
        Ok(())
    }

    pub(super) fn refuse(&mut self, name: &'static str) {
        self.refused = self.refused.or(Some(name));
    }

    /// Adds the steering fields of an inner object. Those cannot be dropped, so all are refused.
    pub(super) fn add_nested(&mut self, inner: Self) {
        self.refused = self.refused.or(inner.refused).or(inner.dropped);
    }
}

/// Whether a value of Ollama's `keep_alive`, as written, is a zero such as `"0s"`.
pub fn is_zero_duration(text: &[u8]) -> bool {
    text.contains(&b'0') && !text.iter().any(|byte| matches!(byte, b'1'..=b'9'))
}
