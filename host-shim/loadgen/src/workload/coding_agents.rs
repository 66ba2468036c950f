//! Seeded conversations of a coding agent, with the proportions of kv-cache-tester's traces of
//! Claude Code.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;

use super::conversation::{Conversation, Conversations, Text};
use super::request::{Role, Segment};

const CONVERSATIONS: usize = 500;

/// A log-normal distribution that is cut off at `max`.
#[derive(Clone, Copy)]
struct LogNormal {
    median: f64,
    sigma: f64,
    max: f64,
}

const fn log_normal(median: f64, sigma: f64, max: f64) -> LogNormal {
    LogNormal { median, sigma, max }
}

/// The habits of one kind of agent.
struct Profile {
    opening: Segment,
    turns: LogNormal,
    /// What a turn adds to the previous reply, such as a tool's result.
    new_tokens: LogNormal,
    /// Seconds, on top of [`SHORTEST_PAUSE`].
    pause: LogNormal,
}

const MAIN: Profile = Profile {
    opening: Segment {
        id: 0,
        tokens: 13_000,
    },
    turns: log_normal(40.0, 1.1, 400.0),
    new_tokens: log_normal(340.0, 1.5, 30_000.0),
    pause: log_normal(7.0, 2.0, 36_000.0),
};
const SUBAGENT: Profile = Profile {
    opening: Segment {
        id: 1,
        tokens: 8_500,
    },
    turns: log_normal(10.0, 0.5, 30.0),
    new_tokens: log_normal(2_500.0, 1.0, 20_000.0),
    pause: log_normal(1.0, 1.5, 120.0),
};
/// A side task that goes on from the main agent's context.
const FORK: Profile = Profile {
    turns: log_normal(2.0, 0.7, 8.0),
    ..MAIN
};

const SHORTEST_PAUSE: f64 = 3.0;
const OUTPUT_TOKENS: LogNormal = log_normal(215.0, 1.0, 8_000.0);
/// The first request of a new conversation, and the history of one that is resumed.
const TASK_TOKENS: LogNormal = log_normal(6_000.0, 0.8, 40_000.0);
const HISTORY_TOKENS: LogNormal = log_normal(85_000.0, 0.5, 160_000.0);
const RESUMED_CHANCE: f64 = 0.5;
/// A context beyond the limit is replaced by a summary and the files in use.
const COMPACTION_LIMIT: LogNormal = log_normal(180_000.0, 0.15, 215_000.0);
const SUMMARY_TOKENS: LogNormal = log_normal(35_000.0, 0.4, 70_000.0);
/// The chances that a turn of the main agent starts one to three subagents, or a fork.
const SUBAGENT_CHANCE: f64 = 0.002;
const FORK_CHANCE: f64 = 0.005;

impl Conversations {
    /// Generates the conversations of a coding agent.
    pub fn coding_agents(seed: u64) -> Self {
        Self::small_coding_agents(seed, 1)
    }

    /// Like [`Self::coding_agents`], with each prompt and reply `divisor` times shorter.
    pub fn small_coding_agents(seed: u64, divisor: u32) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let generate = |_| {
            let mut generator = Generator {
                rng: &mut rng,
                divisor: divisor.max(1),
                conversation: Conversation::default(),
                agents: 0,
            };
            generator.main_agent();
            generator.conversation
        };
        Self((0..CONVERSATIONS).map(generate).collect())
    }
}

struct Generator<'a> {
    rng: &'a mut Xoshiro256PlusPlus,
    divisor: u32,
    conversation: Conversation,
    /// The subagents and forks so far.
    agents: u32,
}

impl Generator<'_> {
    fn main_agent(&mut self) {
        let opening = self.opening(&MAIN);
        let first_tokens = match self.rng.random_bool(RESUMED_CHANCE) {
            true => HISTORY_TOKENS,
            false => TASK_TOKENS,
        };
        let limit = self.tokens(COMPACTION_LIMIT);
        let mut turn = self.turn(&MAIN, 0, None, opening, first_tokens);
        for _ in 0..self.sample(MAIN.turns) as u32 {
            let context = self.conversation.turns[turn].answered;
            if self.rng.random_bool(SUBAGENT_CHANCE) {
                for _ in 0..self.rng.random_range(1..=3) {
                    let opening = self.opening(&SUBAGENT);
                    self.side_agent(&SUBAGENT, turn, opening);
                }
            }
            let is_full = self.conversation.tokens(context) > limit;
            if !is_full && self.rng.random_bool(FORK_CHANCE) {
                self.side_agent(&FORK, turn, context);
            }
            turn = match is_full {
                true => self.turn(&MAIN, 0, Some(turn), opening, SUMMARY_TOKENS),
                false => self.turn(&MAIN, 0, Some(turn), context, MAIN.new_tokens),
            };
        }
    }

    fn side_agent(&mut self, profile: &Profile, mut after: usize, mut context: Text) {
        self.agents += 1;
        for _ in 0..self.sample(profile.turns).ceil() as u32 {
            after = self.turn(
                profile,
                self.agents,
                Some(after),
                context,
                profile.new_tokens,
            );
            context = self.conversation.turns[after].answered;
        }
    }

    fn opening(&mut self, profile: &Profile) -> Text {
        let tokens = profile.opening.tokens.div_ceil(self.divisor);
        let segment = Segment {
            tokens,
            ..profile.opening
        };
        self.conversation.append(None, Role::System, segment)
    }

    fn turn(
        &mut self,
        profile: &Profile,
        agent: u32,
        after: Option<usize>,
        context: Text,
        new_tokens: LogNormal,
    ) -> usize {
        let (new_tokens, output_tokens) = (self.tokens(new_tokens), self.tokens(OUTPUT_TOKENS));
        let pause = Duration::from_secs_f64(SHORTEST_PAUSE + self.sample(profile.pause));
        let conversation = &mut self.conversation;
        let prompt = conversation.append_new(Some(context), Role::User, new_tokens);
        conversation.add_turn(after, pause, agent, prompt, output_tokens)
    }

    fn tokens(&mut self, distribution: LogNormal) -> u32 {
        (self.sample(distribution) / f64::from(self.divisor)).ceil() as u32
    }

    fn sample(&mut self, LogNormal { median, sigma, max }: LogNormal) -> f64 {
        let deviation: f64 = self.rng.sample(StandardNormal);
        (median * (sigma * deviation).exp()).min(max)
    }
}
