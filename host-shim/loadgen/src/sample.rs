//! What became of one request. A replay and a simulation both yield these.

/// Times are in seconds on the fleet's clock.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// When it was due, from the start of the run.
    pub arrival: f64,
    /// From then until it was sent.
    pub lateness: f64,
    /// From then until its first content, if it was streamed.
    pub first_token: Option<f64>,
    /// From then until the end of its reply, or its failure.
    pub end_to_end: f64,
    /// What the server counted, or why it failed.
    pub result: Result<Tokens, Failure>,
}

/// The usage of a reply. What a server does not report is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// Those of the prompt.
    pub prompt: u32,
    /// The part of those that was cached, if the server says.
    pub cached: Option<u32>,
    /// Those that were generated.
    pub output: u32,
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The heading that it is counted under.
    pub cause: String,
    /// One line of detail.
    pub detail: String,
}
