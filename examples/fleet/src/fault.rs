//! Ways for a replica to misbehave on demand.

use serde::Deserialize;

/// What a replica does to new inference requests. Health, metrics and the like still answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Fault {
    /// Answers at once with this status. One outside 200 to 599 becomes 500.
    Status(u16),
    /// Sends nothing, not even headers, until the fault changes or the client leaves.
    Hang,
    /// Cuts the connection in the middle of the reply.
    Disconnect {
        /// Output tokens to produce first. With 0, the cut comes straight after the headers.
        after_tokens: u32,
    },
}
