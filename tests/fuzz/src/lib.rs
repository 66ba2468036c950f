//! Two workers and the shim's control on virtual time, which a fuzzer's input drives as a script.
//!
//! The first byte picks the settings. Each step is a letter and its arguments, a byte each.

mod proxy;
mod script;
mod setup;
mod tickets;

pub use self::proxy::Proxy;
pub use self::script::Script;
pub use self::setup::POOL;
