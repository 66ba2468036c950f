//! A filter's end of its stream to the shim.

pub mod session;
