//! The settings of a closed loop.

use std::time::Duration;

use crate::{Conversations, Error, Report, TurnSample};

const MAX_USERS: usize = 10_000;
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);

/// A number of users who replay conversations for some time. Times are on the fleet's clock.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClosedLoop {
    /// What the users replay. When all have been used, they repeat with fresh text.
    pub conversations: Conversations,
    /// From 1 to 10,000.
    pub users: usize,
    /// The length of the run, with its warm-up. At most a week.
    pub duration: Duration,
    /// The start of the run, which the report leaves out. Default: a quarter of it.
    pub warm_up: Duration,
    /// A longer pause between turns is cut to this. Default 60 s.
    pub max_pause: Duration,
    /// The model's context in tokens. A conversation ends before its first turn that would not fit.
    pub context: u32,
    /// Decides the order of the conversations. Different seeds share no text. Default 1.
    pub seed: u64,
    /// Whether to send Claude Code's session and agent headers. Default false.
    pub session_headers: bool,
    /// A header in which each agent and subagent sends a session id of its own, as OpenCode does in
    /// `x-session-id`. Default: none.
    pub agent_header: Option<&'static str>,
}

impl ClosedLoop {
    /// The default of [`Self::context`].
    pub const DEFAULT_CONTEXT: u32 = 262_144;

    /// The defaults, for `users` who replay `conversations`.
    pub fn new(conversations: Conversations, users: usize, duration: Duration) -> Self {
        Self {
            conversations,
            users,
            duration,
            warm_up: duration / 4,
            max_pause: Duration::from_secs(60),
            context: Self::DEFAULT_CONTEXT,
            seed: 1,
            session_headers: false,
            agent_header: None,
        }
    }

    /// Summarizes the turns of a run whose real times were multiplied by `time_scale`.
    pub fn report(&self, turns: &[TurnSample], time_scale: f64) -> Report {
        let measured = self.duration.saturating_sub(self.warm_up);
        Report::of_turns(turns, self.users, measured, time_scale)
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let (duration, warm_up) = (self.duration.as_secs_f64(), self.warm_up.as_secs_f64());
        let problem = if !(1..=MAX_USERS).contains(&self.users) {
            format!("there must be from 1 to {MAX_USERS} users")
        } else if self.duration > MAX_DURATION {
            format!("the duration is {duration} s; it must be at most a week")
        } else if warm_up >= duration {
            format!("the warm-up is {warm_up} s; it must be shorter than the run of {duration} s")
        } else {
            return Ok(());
        };
        Err(Error::InvalidSetting(problem))
    }
}
