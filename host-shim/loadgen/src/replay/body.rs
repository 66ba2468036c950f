//! Writes request bodies. An agent resends its whole conversation every turn, so each segment's text
//! is made and escaped once, and then only copied.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{Request, Segment};

/// The texts of one conversation's segments, each as a JSON string.
#[derive(Default)]
pub(super) struct Texts(HashMap<Segment, String>);

impl Texts {
    /// Makes `segment` stand for what a server has really said, so that later prompts quote that.
    pub fn set(&mut self, segment: Segment, text: &str) {
        self.0.insert(segment, json!(text).to_string());
    }

    /// The object `fields`, which must not be empty, with the request's `messages` added.
    pub fn body(&mut self, fields: &Value, request: &Request) -> Vec<u8> {
        let mut body = fields.to_string();
        body.reserve(request.prompt_tokens() as usize * 5);
        body.pop();
        body.push_str(r#","messages":["#);
        for (index, message) in request.messages.iter().enumerate() {
            let (comma, role) = (if index > 0 { "," } else { "" }, json!(message.role));
            body.push_str(&format!(r#"{comma}{{"role":{role},"content":""#));
            for segment in &message.segments {
                let quoted = self.0.entry(*segment).or_insert_with(|| {
                    let mut text = String::new();
                    segment.write_text(&mut text);
                    Value::String(text).to_string()
                });
                body.push_str(&quoted[1..quoted.len() - 1]);
            }
            body.push_str(r#""}"#);
        }
        body.push_str("]}");
        body.into_bytes()
    }
}
