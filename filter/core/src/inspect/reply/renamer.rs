//! Replaces the model's name in a reply as it passes, in chunks that may end anywhere.
//!
//! Every API names its model at the top of a reply or an event, or one level down under `message` or
//! `response`. Any other `model`, as in a tool's arguments, is the user's data. No byte is held back.

use memchr::memchr3;

/// Longer than any key of interest.
const KEPT_BYTES: usize = 9;

/// Renames the model in one reply, which is JSON, lines of JSON or server-sent events.
pub struct Renamer {
    /// The new name as a JSON string.
    name: Vec<u8>,
    is_event_stream: bool,
    state: State,
    /// How many objects are open.
    depth: u32,
    /// The start of the last string.
    word: Vec<u8>,
    /// Whether the next value is the model.
    is_at_model: bool,
    /// Whether the last key at the top was `message` or `response`.
    is_in_wrapper: bool,
}

#[derive(Clone, Copy)]
enum State {
    Between,
    String { is_model: bool, is_escaped: bool },
}

impl Renamer {
    /// For a reply of this content type. `None` if that is not JSON.
    pub fn new(name: &str, content_type: &str) -> Option<Self> {
        let is_event_stream = content_type.starts_with("text/event-stream");
        (is_event_stream || content_type.contains("json")).then(|| Self {
            name: serde_json::Value::from(name).to_string().into(),
            is_event_stream,
            state: State::Between,
            depth: 0,
            word: Vec::new(),
            is_at_model: false,
            is_in_wrapper: false,
        })
    }

    /// Takes the next chunk, and returns what replaces it, unless that is the same.
    pub fn rename(&mut self, chunk: &[u8]) -> Option<Vec<u8>> {
        let mut renamed: Option<Vec<u8>> = None;
        // The bytes before `settled` have been copied or dropped.
        let (mut at, mut settled) = (0, 0);
        while let Some(rest @ [byte, ..]) = chunk.get(at..) {
            let State::String {
                is_model,
                is_escaped,
            } = self.state
            else {
                if *byte == b'"' && self.is_at_model {
                    let renamed = renamed.get_or_insert_with(|| Vec::with_capacity(chunk.len()));
                    renamed.extend(chunk.get(settled..at).unwrap_or_default());
                    renamed.extend(&self.name);
                    settled = at + 1;
                }
                self.read_syntax(*byte);
                at += 1;
                continue;
            };
            at += self.read_string(rest, is_model, is_escaped);
            if is_model {
                renamed.get_or_insert_default();
                settled = at;
            }
        }
        let mut renamed = renamed?;
        renamed.extend(chunk.get(settled..).unwrap_or_default());
        Some(renamed)
    }

    fn read_syntax(&mut self, byte: u8) {
        match byte {
            b'"' => {
                self.word.clear();
                self.state = State::String {
                    is_model: self.is_at_model,
                    is_escaped: false,
                };
            }
            b':' => {
                if self.depth == 1 {
                    self.is_in_wrapper = matches!(&*self.word, b"message" | b"response");
                }
                let is_in_reach = self.depth == 1 || (self.depth == 2 && self.is_in_wrapper);
                self.is_at_model = is_in_reach && self.word == b"model";
                return;
            }
            b'{' => self.depth = self.depth.saturating_add(1),
            b'}' => self.depth = self.depth.saturating_sub(1),
            // An event that was cut short must not affect the next.
            b'\n' if self.is_event_stream => self.depth = 0,
            b' ' | b'\t' | b'\r' | b'\n' => return,
            _ => {}
        }
        self.is_at_model = false;
    }

    /// Reads on in a string, as far as its end or its next escape. Returns how many bytes that took.
    fn read_string(&mut self, rest: &[u8], is_model: bool, is_escaped: bool) -> usize {
        let end = match is_escaped {
            true => 1,
            false => memchr3(b'"', b'\\', b'\n', rest).unwrap_or(rest.len()),
        };
        let room = KEPT_BYTES.saturating_sub(self.word.len());
        self.word.extend(rest.iter().take(end.min(room)));
        let stop = rest.get(end).filter(|_| !is_escaped);
        self.state = match stop {
            Some(b'"' | b'\n') => State::Between,
            _ => State::String {
                is_model,
                is_escaped: stop.is_some(),
            },
        };
        // No string holds a line break, so that belongs to what follows.
        end + usize::from(matches!(stop, Some(b'"' | b'\\')))
    }
}
