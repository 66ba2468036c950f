//! Workloads of LLM requests, and their replay against an OpenAI-style server.
//!
//! A [`Workload`] says when each request arrives and what it shares with the others, but holds no
//! text, so a simulation can use it as it is. [`replay`] writes the text, sends each request on
//! time whatever the server does, and returns a [`Report`].
//!
//! In a [`ClosedLoop`], users replay [`Conversations`] instead, and each waits for an answer before
//! sending the next turn.
//!
//! ```no_run
//! use warmpath_loadgen::{Length, ReplayOptions, Shape, Table, Workload, replay};
//!
//! # async fn example() -> anyhow::Result<()> {
//! let workload = Workload::generate(Shape::Chat, 10.0, Length::Requests(500), 1)?;
//! let report = replay(&workload, &ReplayOptions::new("http://127.0.0.1:8000")).await?;
//! print!("{}", Table::new([("chat", &report)]));
//! # Ok(()) }
//! ```

pub mod cli;
mod closed_loop;
mod error;
mod replay;
mod report;
mod workload;

pub use closed_loop::{AgentId, Attempt, ClosedLoop, HEADERS_TIMEOUT, Users};
pub use error::Error;
pub use replay::{ReplayOptions, replay, replay_among, replay_each, replay_users};
pub use report::{
    Failure, Failures, Latency, PromptSize, Report, Retry, Sample, Table, Tokens, TurnSample, Turns,
};
pub use workload::{
    Conversations, Length, MOONCAKE_BLOCK_SIZE, Message, Request, Role, Segment, Shape, Workload,
};
