//! The results of a run: a sample for each request, their summary, and the summary as a table.

mod sample;
mod summary;
mod table;

pub use self::sample::{Failure, Retry, Sample, Tokens, TurnSample};
pub use self::summary::{Failures, Latency, PromptSize, Report, Turns};
pub use self::table::Table;
