//! The settings of a replay, which are also the flags of `warmpath bench`.

use std::time::Duration;

use clap::ArgAction::SetFalse;

/// Where and how to replay a workload.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ReplayOptions {
    /// The base URL of the OpenAI-style server, with or without /v1.
    #[arg(long)]
    pub url: String,
    /// The model to ask for [default: the first that the server lists at /v1/models]
    #[arg(long)]
    pub model: Option<String>,
    /// The server's API key, which is sent as a bearer token.
    #[arg(
        long,
        value_name = "KEY",
        env = "WARMPATH_API_KEY",
        hide_env_values = true
    )]
    pub api_key: Option<String>,
    /// A header to send with every request, such as a tenant's name. Can be repeated.
    #[arg(long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    pub headers: Vec<(String, String)>,
    /// Whether to stream replies.
    #[arg(long = "no-stream", action = SetFalse)]
    #[arg(help = "Ask for unstreamed replies. The report then has no first-token times")]
    pub stream: bool,
    /// Whether to send `ignore_eos`, which makes replies reach their full length.
    #[arg(long = "no-ignore-eos", action = SetFalse)]
    #[arg(help = "Leave ignore_eos out of requests, for servers that reject it")]
    pub ignore_eos: bool,
    /// Multiply the rate at which requests arrive by this factor.
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    pub speed: f64,
    /// The --time-scale of the simulated fleet under test. Requests are sent this many times
    /// faster, and the report gives times on the fleet's clock.
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    pub time_scale: f64,
    /// Count a request as failed if it has not ended after this many seconds of real time. With
    /// --users, the time counts from the reply's headers.
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "600")]
    pub timeout: Duration,
    /// Whether to show progress on standard error.
    #[arg(long = "quiet", short = 'q', action = SetFalse, help = "Do not show progress")]
    pub progress: bool,
}

impl ReplayOptions {
    /// The flags' defaults for a server at `url`, except that no progress is shown.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            model: None,
            api_key: None,
            headers: Vec::new(),
            stream: true,
            ignore_eos: true,
            speed: 1.0,
            time_scale: 1.0,
            timeout: Duration::from_secs(600),
            progress: false,
        }
    }
}

pub(crate) fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_time(text).ok().filter(|duration| !duration.is_zero());
    duration.ok_or("expected a number of seconds above zero")
}

pub(crate) fn parse_time(text: &str) -> Result<Duration, &'static str> {
    Duration::try_from_secs_f64(text.parse().unwrap_or(f64::NAN))
        .map_err(|_| "expected a number of seconds, 0 or more")
}

/// Parses `NAME: VALUE`.
pub fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once(':').ok_or("write it as NAME: VALUE")?;
    Ok((name.trim().into(), value.trim().into()))
}
