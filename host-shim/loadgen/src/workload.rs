//! Workloads: when each request arrives and what it shares with the others, without its text.

mod generate;
mod request;
mod text;
mod trace;

pub use self::generate::{Length, Shape};
pub use self::request::{Message, Request, Role, Segment, Workload};
pub use self::trace::MOONCAKE_BLOCK_SIZE;
