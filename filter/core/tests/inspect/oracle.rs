//! Computes a request's expected size from `serde_json`'s tree, independently of the inspector.

use serde_json::{Map, Value};
use warmpath_core::inspect::MAX_MODEL_BYTES;
use warmpath_core::model::{Api, Size};

pub fn model(body: &Value) -> Option<String> {
    let mut name = body["model"].as_str()?.to_owned();
    while name.len() > MAX_MODEL_BYTES {
        name.pop();
    }
    Some(name).filter(|name| !name.is_empty())
}

pub fn stream(body: &Value) -> bool {
    match &body["stream"] {
        Value::String(text) => {
            ["1", "on", "t", "true", "y", "yes"].contains(&&*text.to_lowercase())
        }
        value => value == true || value.as_f64() == Some(1.0),
    }
}

/// For a body whose only limit is `max_tokens`.
pub fn max_tokens(api: Api, body: &Value) -> Option<u32> {
    let number = match (api, &body["max_tokens"]) {
        (Api::Embeddings, _) => 0.0,
        (Api::Responses | Api::Generate | Api::Other, _) => return None,
        (_, Value::Bool(flag)) => f64::from(*flag),
        (_, Value::String(text)) => text.trim().replace('_', "").parse().ok()?,
        (_, value) => value.as_f64()?,
    };
    (number >= 0.0 && number.fract() == 0.0).then_some(number as u32)
}

pub fn size(api: Api, body: &Value) -> Size {
    let mut tally = Tally::default();
    tally
        .request(api, body)
        .map_or(Size::default(), |()| tally.0)
}

/// Each method gives `None` for a value of an unexpected type.
#[derive(Default)]
struct Tally(Size);

impl Tally {
    fn request(&mut self, api: Api, body: &Value) -> Option<()> {
        let (system, messages) = match api {
            Api::Chat => (&Value::Null, &body["messages"]),
            Api::Messages => (&body["system"], &body["messages"]),
            Api::Responses => (&body["instructions"], &body["input"]),
            Api::Completions => return self.batch(&body["prompt"]),
            Api::Embeddings => return self.batch(&body["input"]),
            Api::Generate => {
                return self
                    .batch(&body["text"])
                    .and(self.batch(&body["input_ids"]));
            }
            _ => return Some(()),
        };
        for tool in objects(&body["tools"])? {
            self.0.text_bytes += length(tool, false);
        }
        self.content(system)?;
        objects(messages)?
            .iter()
            .try_for_each(|message| self.content(message))
    }

    fn batch(&mut self, batch: &Value) -> Option<()> {
        match batch {
            Value::Null => {}
            Value::String(text) => self.0.text_bytes += text.len() as u32,
            Value::Array(ids) if ids.iter().all(Value::is_u64) => {
                self.0.token_ids += ids.len() as u32
            }
            Value::Array(prompts) => prompts.iter().try_for_each(|prompt| self.batch(prompt))?,
            _ => return None,
        }
        Some(())
    }

    fn content(&mut self, content: &Value) -> Option<()> {
        match content {
            Value::Null => {}
            Value::String(text) => self.0.text_bytes += text.len() as u32,
            Value::Array(parts) => parts.iter().try_for_each(|part| self.content(part))?,
            Value::Object(fields) => self.item(fields)?,
            _ => return None,
        }
        Some(())
    }

    fn item(&mut self, fields: &Map<String, Value>) -> Option<()> {
        let mut is_media = false;
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            match (key.as_str(), value) {
                ("cache_control", _) | ("type", Value::String(_)) => {}
                ("content" | "text" | "output", _) => self.content(value)?,
                ("image_url" | "file_id", _) | ("source", Value::Object(_)) => is_media = true,
                _ => self.0.text_bytes += length(value, holds_data(key)),
            }
        }
        match fields.get("type").and_then(Value::as_str) {
            _ if is_media => self.0.media_items += 1,
            None | Some("text" | "message") => {}
            Some(kind) => self.0.text_bytes += kind.len() as u32,
        }
        Some(())
    }
}

fn objects(list: &Value) -> Option<&[Value]> {
    let elements = if list.is_null() {
        &[][..]
    } else {
        list.as_array()?
    };
    elements
        .iter()
        .all(|element| element.is_object() || element.is_null())
        .then_some(elements)
}

fn holds_data(key: &str) -> bool {
    ["parameters", "input_schema", "input", "arguments"].contains(&key)
}

fn length(value: &Value, is_data: bool) -> u32 {
    match value {
        Value::String(text) => text.len() as u32,
        Value::Array(elements) => elements
            .iter()
            .map(|element| length(element, is_data))
            .sum(),
        Value::Object(members) => members
            .iter()
            .filter(|(key, value)| is_data || !(*key == "cache_control" || value.is_null()))
            .map(|(key, value)| key.len() as u32 + length(value, is_data || holds_data(key)))
            .sum(),
        literal => literal.to_string().len() as u32,
    }
}
