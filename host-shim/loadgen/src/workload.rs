//! Workloads: when each request arrives and what it shares with the others, without its text.

mod agent_trace;
mod coding_agents;
mod conversation;
mod files;
mod generate;
mod import;
mod link;
mod request;
mod text;
mod trace;

pub use self::conversation::Conversations;
pub(crate) use self::conversation::{Conversation, Turn};
pub use self::generate::{Length, Shape};
pub use self::request::{Message, Request, Role, Segment, Workload};
pub use self::trace::MOONCAKE_BLOCK_SIZE;
