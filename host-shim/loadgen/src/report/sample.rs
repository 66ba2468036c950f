//! The outcome of one request, in a replay or in a simulation.

use std::time::Duration;

const MAX_DETAIL_CHARS: usize = 200;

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

/// One turn of a closed loop, with all of its tries. Times are in seconds on the fleet's clock.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TurnSample {
    /// Who sent it.
    pub user: usize,
    /// The prompt's length in the workload, which is known whatever became of the turn.
    pub prompt_tokens: u32,
    /// When its first try was due, from the start of the run.
    pub arrival: f64,
    /// How late its tries were sent, together.
    pub lateness: f64,
    /// The tries that were refused and tried again.
    pub retries: u32,
    /// From `arrival` until the first content.
    pub first_token: Option<f64>,
    /// From `arrival` until the turn ended, or the run did.
    pub elapsed: f64,
    /// `None` if the run ended first.
    pub result: Option<Result<Tokens, Failure>>,
}

impl TurnSample {
    /// From `arrival` until the first content, or for as long as the turn waited in vain.
    pub fn wait(&self) -> f64 {
        self.first_token.unwrap_or(self.elapsed)
    }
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
    /// What an agent does about it. An open loop never retries.
    pub retry: Retry,
}

/// Whether an agent tries a failed request again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// The turn has failed.
    Never,
    /// After a wait that grows with each try.
    WithBackOff,
    /// After the wait that the server asked for.
    After(Duration),
}

impl Failure {
    /// A failure that is not retried.
    pub fn new(cause: impl Into<String>, detail: impl AsRef<str>) -> Self {
        let detail = String::from_iter(detail.as_ref().trim().chars().take(MAX_DETAIL_CHARS));
        Self {
            cause: cause.into(),
            detail: detail.replace(char::is_control, " "),
            retry: Retry::Never,
        }
    }

    /// A reply with an error status. Only a 5xx is retried, as Codex does not retry a 429.
    pub fn http(status: u16, detail: impl AsRef<str>, retry_after: Option<Duration>) -> Self {
        let retry = match status {
            500.. => retry_after.map_or(Retry::WithBackOff, Retry::After),
            _ => Retry::Never,
        };
        Self {
            retry,
            ..Self::new(format!("HTTP {status}"), detail)
        }
    }

    /// The client gave up when no headers had come after `waited`.
    pub fn no_headers(waited: Duration) -> Self {
        Self::new("timeout", format!("no headers after {waited:?}"))
    }
}
