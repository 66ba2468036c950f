//! The outcome of one request, in a replay or in a simulation.

/// Times are in seconds on the fleet's clock.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// When the request was due, from the start of the run.
    pub arrival: f64,
    /// From `arrival` until the request was sent.
    pub lateness: f64,
    /// From `arrival` until the first content, if the reply was streamed.
    pub first_token: Option<f64>,
    /// From `arrival` until the reply ended or failed.
    pub end_to_end: f64,
    /// The tokens that the server counted, or why the request failed.
    pub result: Result<Tokens, Failure>,
}

/// The usage of a reply. What a server does not report is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// Prompt tokens.
    pub prompt: u32,
    /// Prompt tokens that were cached, if the server reports them.
    pub cached: Option<u32>,
    /// Generated tokens.
    pub output: u32,
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The row of the report that counts this failure.
    pub cause: String,
    /// One line of detail.
    pub detail: String,
}
