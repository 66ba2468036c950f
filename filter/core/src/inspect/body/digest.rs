//! Reduces a JSON value to a [`Digest`], for things that match whole or not at all: a role, a tool
//! definition, a tool call, an image.
//!
//! An object's hash is the sum of its members' hashes, so the order of keys does not matter.

use super::hash::Digest;
use super::json::{Kind, Reader, Result};

// These tags distinguish `1` from `"1"`, and `[]` from `{}`.
const LITERAL: u64 = 1;
const ARRAY: u64 = 2;
const OBJECT: u64 = 3;

/// Who chose a value's keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    /// The API defines the keys. Nulls and cache markers never reach the model.
    Protocol,
    /// The user chose the keys, as in a schema or a tool's arguments. The model sees every member.
    Data,
}

impl Keys {
    /// Who chose the keys inside the protocol field `name`. `None` if the model never sees it.
    pub fn inside(name: &[u8]) -> Option<Self> {
        match name {
            b"cache_control" => None,
            b"parameters" | b"input_schema" | b"input" | b"arguments" => Some(Self::Data),
            _ => Some(Self::Protocol),
        }
    }
}

impl Digest {
    /// Consumes the value of a field. Null counts as absent.
    pub fn of_field(json: &mut Reader, keys: Keys) -> Result<Self> {
        match json.peek()? {
            Kind::Null => json.skip().map(|()| Self::default()),
            _ => Self::of_value(json, keys),
        }
    }

    /// Consumes any value.
    fn of_value(json: &mut Reader, keys: Keys) -> Result<Self> {
        match json.peek()? {
            Kind::String => Ok(json.word()?.digest),
            Kind::Array => Self::of_array(json, keys),
            Kind::Object => Self::of_object(json, keys),
            Kind::Null | Kind::True | Kind::False | Kind::Number => {
                Ok(Self::of_bytes(json.literal()?).under(LITERAL))
            }
        }
    }

    fn of_array(json: &mut Reader, keys: Keys) -> Result<Self> {
        let mut elements = Self::default();
        json.enter()?;
        while json.next_element()? {
            elements = elements.then(Self::of_value(json, keys)?);
        }
        Ok(elements.under(ARRAY))
    }

    fn of_object(json: &mut Reader, keys: Keys) -> Result<Self> {
        let mut members = Self::default();
        json.enter()?;
        while let Some(key) = json.next_key()? {
            let name = key.digest;
            let inside = match keys {
                Keys::Protocol => Keys::inside(key.name),
                Keys::Data => Some(Keys::Data),
            };
            match inside {
                Some(inside) if keys == Keys::Data || json.peek()? != Kind::Null => {
                    members.include(name.then(Self::of_value(json, inside)?));
                }
                _ => json.skip()?,
            }
        }
        Ok(members.under(OBJECT))
    }
}
