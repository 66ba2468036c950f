//! The fields that are not text of the prompt, but change how an engine starts it.

use super::digest::{Digest, Keys};
use super::json::Reader;
use super::values::field;
use super::{Result, hash};

/// A field, the member of it that counts if not all do, and the values that equal its absence.
type Setting = (&'static str, Option<&'static str>, &'static [&'static str]);

const SETTINGS: [Setting; 15] = [
    ("reasoning_effort", None, &[]),
    ("reasoning", Some("effort"), &[]),
    ("output_config", Some("effort"), &[]),
    ("thinking", Some("type"), &[]),
    ("think", None, &[]),
    ("chat_template_kwargs", None, &[]),
    ("chat_template", None, &[]),
    ("template", None, &[]),
    ("raw", None, &["false"]),
    ("tool_choice", None, &[r#""auto""#, r#"{"type":"auto"}"#]),
    ("parallel_tool_calls", None, &["true"]),
    ("response_format", None, &[r#"{"type":"text"}"#]),
    ("add_special_tokens", None, &[]),
    ("truncate_prompt_tokens", None, &[]),
    ("truncation_side", None, &[]),
];

/// The index of the setting called `name`.
pub fn named(name: &[u8]) -> Option<usize> {
    SETTINGS.iter().position(|(key, ..)| key.as_bytes() == name)
}

/// For each setting, the hash of its value, or 0.
#[derive(Default)]
pub struct Template([u64; SETTINGS.len()]);

impl Template {
    /// Consumes the value of a setting.
    pub fn read(&mut self, index: usize, json: &mut Reader) -> Result<()> {
        let (Some((_, member, defaults)), Some(hash)) =
            (SETTINGS.get(index), self.0.get_mut(index))
        else {
            return json.skip();
        };
        let digest = |json: &mut Reader| Digest::of_field(json, Keys::Protocol);
        let (value, text) = json.with_text(|json| match member {
            Some(member) => field(json, member.as_bytes(), digest),
            None => digest(json),
        })?;
        let compact = || {
            text.iter()
                .copied()
                .filter(|byte| !byte.is_ascii_whitespace())
        };
        let is_default = defaults.iter().any(|default| compact().eq(default.bytes()));
        *hash = if value.is_blank() || is_default {
            0
        } else {
            value.hash
        };
        Ok(())
    }

    /// `seed` with these settings in it, which is `seed` itself if there are none.
    pub fn seed(&self, seed: u64) -> u64 {
        let set = (0..).zip(self.0).filter(|(_, value)| *value != 0);
        set.fold(seed, |seed, (index, value)| {
            hash::chain(hash::chain(seed, index), value)
        })
    }
}
