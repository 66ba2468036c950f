//! Envoy: finding it, configuring it, running it, and checking a user's own configuration.

mod binary;
mod bootstrap;
mod filter;
mod lint;
mod node;
mod process;
mod watched;

pub use self::binary::locate;
pub use self::bootstrap::{Bootstrap, MAX_WAIT, longest_wait, tls_ips};
pub use self::filter::Filter;
pub use self::lint::{is_bootstrap, is_picker_gateway, lint, lint_picker_gateway};
pub use self::node::Node;
pub use self::process::Process;
pub use self::watched::inline;
