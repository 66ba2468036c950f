//! The scheduling hints that clients of NVIDIA Dynamo put under `nvext.agent_hints`.
//!
//! A hint is only advice, so one of the wrong type or range counts as absent.

use super::Result;
use super::json::{Kind, Reader};
use super::values::{field, integer};

#[derive(Default)]
pub(super) struct Hints {
    pub priority: Option<i32>,
    pub strict_priority: Option<u32>,
}

impl Hints {
    /// Reads the value of `nvext`.
    pub fn read(json: &mut Reader) -> Result<Self> {
        field(json, b"agent_hints", Self::read_agent_hints)
    }

    fn read_agent_hints(json: &mut Reader) -> Result<Self> {
        let mut hints = Self::default();
        if json.peek()? != Kind::Object {
            return json.skip().map(|()| hints);
        }
        json.enter()?;
        while let Some(key) = json.next_key()? {
            match key.name {
                b"priority" => hints.priority = in_range(json)?,
                b"strict_priority" => hints.strict_priority = in_range(json)?,
                _ => json.skip()?,
            }
        }
        Ok(hints)
    }
}

fn in_range<T: TryFrom<i64>>(json: &mut Reader) -> Result<Option<T>> {
    Ok(integer(json)?.and_then(|number| number.try_into().ok()))
}
