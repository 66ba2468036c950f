//! The words that the filter and the shim share.

pub(crate) mod attempt;
pub mod fleet;
pub mod messages;
pub mod prompt;
pub(crate) mod refusal;
pub(crate) mod request;
pub(crate) mod time;
