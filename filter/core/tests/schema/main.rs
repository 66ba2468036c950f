//! Checks the JSON Schema against the parser and the docs.

#![cfg(all(feature = "schema", not(target_arch = "wasm32")))]

mod agreement;
mod defaults;
mod docs;
mod rig;
