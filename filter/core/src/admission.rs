//! Whether a request goes, waits or is refused.

pub mod upload;
