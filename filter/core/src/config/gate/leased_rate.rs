//! A ceiling on requests a second, which a controller keeps renewing in Redis.

/// Where the controller's command and the token bucket are, in llm-d-async's formats.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LeasedRate {
    /// The hash that holds the command.
    pub control_key: String,
    /// The hash that holds the bucket.
    pub state_key: String,
    /// The command must be for this pool.
    pub pool_id: String,
    /// The bucket holds the tokens of so many seconds, and at least one.
    pub burst_seconds: f64,
}
