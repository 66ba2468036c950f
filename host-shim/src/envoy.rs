//! Envoy: finding it, configuring it, running it, and checking a user's own configuration.

mod binary;
mod bootstrap;
mod lint;
mod process;

pub use self::binary::locate;
pub use self::bootstrap::{Bootstrap, tls_ip};
pub use self::lint::{is_bootstrap, lint};
pub use self::process::Process;

/// The filter, as the build script compiled it.
pub const MODULE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/warmpath.wasm"));
