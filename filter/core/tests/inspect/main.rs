//! Tests of body inspection, run natively and as wasm.

mod bodies;
mod examples;
mod form;
mod hints;
mod limits;
mod oracle;
mod properties;
mod spelling;
mod splice;

use serde_json::Value;
use warmpath_core::inspect::{Api, Inspection, Inspector, Unreadable};
use warmpath_core::prompt::Prompt;

fn inspect(api: Api, body: impl AsRef<[u8]>) -> Result<Inspection, Unreadable> {
    Inspector::default().inspect(api, body.as_ref())
}

fn prompt(api: Api, body: &Value) -> Prompt {
    inspect(api, body.to_string()).unwrap().prompt
}

fn shared_blocks(a: &Prompt, b: &Prompt) -> usize {
    a.blocks
        .iter()
        .zip(&b.blocks)
        .take_while(|(a, b)| a == b)
        .count()
}

fn ends(prompt: &Prompt) -> Vec<u32> {
    prompt.blocks.iter().map(|block| block.end).collect()
}
