//! The filter, compiled to wasm.
//!
//! This is a crate of its own to shorten a first build. Most of the module's build uses one core,
//! and Cargo starts first whatever has the most steps waiting for it. Built by the `warmpath`
//! package's own script, the module would start last, with the other cores idle.

/// The module that the `warmpath` binary embeds.
pub static WASM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/warmpath.wasm"));
