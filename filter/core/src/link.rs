//! A filter's end of its stream to the shim: reports go up, and commands come down.

pub(crate) mod commands;
pub mod session;
pub(crate) mod status;
