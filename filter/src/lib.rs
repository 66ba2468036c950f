//! The proxy-wasm adapter: turns Envoy's callbacks into calls on the core's [`Router`].
//!
//! [`Router`]: warmpath_core::Router

#![cfg(target_arch = "wasm32")]
// A panic strands every request that this VM has paused.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]
#![allow(missing_docs, reason = "the SDK's macro exports an entry point")]

mod annotations;
mod exchange;
mod failures;
mod headers;
mod host;
mod legs;
mod root;
mod worker;

pub use self::host::SharedData;

/// Installs the filter. A module's entry point calls this, after it has registered its policies.
pub fn start() {
    proxy_wasm::set_log_level(proxy_wasm::types::LogLevel::Info);
    proxy_wasm::set_root_context(|id| Box::new(root::Root::new(id)));
}

#[cfg(feature = "entry-point")]
proxy_wasm::main! {{ start() }}
