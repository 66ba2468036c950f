//! Writes a JSON value in one of its many spellings: any key order, escapes and whitespace.

use std::fmt::Write;

use proptest::prelude::*;
use proptest::test_runner::TestRng;
use serde_json::Value;

/// The seed of a spelling.
#[derive(Clone, Debug)]
pub struct Spelling(TestRng);

pub fn spelling() -> impl Strategy<Value = Spelling> {
    Just(()).prop_perturb(|(), rng| Spelling(rng))
}

impl Spelling {
    pub fn of(mut self, value: &Value) -> String {
        let mut out = String::new();
        self.value(value, &mut out);
        out
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }

    fn space(&mut self, out: &mut String) {
        out.push_str(["", "", "", " ", " ", "\r\n\t "][self.below(6)]);
    }

    fn value(&mut self, value: &Value, out: &mut String) {
        self.space(out);
        match value {
            Value::String(text) => self.string(text, out),
            Value::Array(elements) => {
                out.push('[');
                self.space(out);
                for (index, element) in elements.iter().enumerate() {
                    out.push_str(if index == 0 { "" } else { "," });
                    self.value(element, out);
                }
                out.push(']');
            }
            Value::Object(members) => {
                let mut members: Vec<_> = members.iter().collect();
                out.push('{');
                self.space(out);
                while !members.is_empty() {
                    let (key, value) = members.swap_remove(self.below(members.len()));
                    self.value(&key.as_str().into(), out);
                    out.push(':');
                    self.value(value, out);
                    out.push_str(if members.is_empty() { "" } else { "," });
                }
                out.push('}');
            }
            literal => out.push_str(&literal.to_string()),
        }
        self.space(out);
    }

    fn string(&mut self, text: &str, out: &mut String) {
        let escape_one_in = [1, 3, 100, usize::MAX][self.below(4)];
        out.push('"');
        for char in text.chars() {
            if self.below(escape_one_in) == 0 {
                for unit in char.encode_utf16(&mut [0; 2]) {
                    match self.below(2) {
                        0 => write!(out, "\\u{unit:04x}").unwrap(),
                        _ => write!(out, "\\u{unit:04X}").unwrap(),
                    }
                }
            } else if char == '/' && self.below(2) == 0 {
                out.push_str("\\/");
            } else if matches!(char, '"' | '\\' | ..' ') {
                let quoted = serde_json::to_string(&char).unwrap();
                out.push_str(&quoted[1..quoted.len() - 1]);
            } else {
                out.push(char);
            }
        }
        out.push('"');
    }
}
