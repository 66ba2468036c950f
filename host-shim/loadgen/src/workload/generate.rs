//! Seeded workloads, each with one kind of prefix sharing. Arrivals are Poisson.
//!
//! Conversations come from a pool that is large enough to give each one its pause between turns. So
//! that a short run resembles a long one, the first conversations already have a history at their
//! first request. They join gradually, since all at once would be a burst of cold prefill.

use std::{collections::VecDeque, ops::RangeInclusive, time::Duration};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::{Exp1, StandardNormal, Zipf};

use super::request::{MAX_REQUESTS, Message, Request, Role, Segment, Workload};
use crate::error::{Error, check_factor};

/// What the requests of a generated workload share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Shape {
    /// Conversations of several turns
    Chat,
    /// Single questions after one of many system prompts, a few of them popular
    SystemPrompts,
    /// Agent loops whose context grows, with some calls made in parallel
    Agents,
    /// Single questions after the same system prompt
    HotPrefix,
    /// Prompts with nothing in common
    NoSharing,
    /// Short questions with long answers
    LongDecodes,
}

/// When a generated workload ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// After this many requests.
    Requests(usize),
    /// With the last request that arrives within this time.
    Duration(Duration),
}

impl Workload {
    /// Makes `rate` requests a second on average. Different seeds share no text.
    pub fn generate(shape: Shape, rate: f64, length: Length, seed: u64) -> Result<Self, Error> {
        check_factor("rate", rate)?;
        let (count, end) = match length {
            Length::Requests(count) => (count, Duration::MAX),
            Length::Duration(end) => ((rate * end.as_secs_f64()).ceil() as usize, end),
        };
        if !(1..=MAX_REQUESTS).contains(&count) {
            return Err(Error::InvalidSetting(format!(
                "the workload would have {count} requests; it must have from 1 to {MAX_REQUESTS}"
            )));
        }
        let requests = Generator::new(Profile::of(shape), rate, seed);
        Ok(Self::new(match length {
            Length::Requests(_) => requests.take(count).collect(),
            Length::Duration(_) => requests
                .take_while(|request| request.arrival < end)
                .collect(),
        }))
    }
}

/// The parameters of a shape. Every shape consists of conversations, some of only one turn. Lengths
/// that are not ranges are medians.
struct Profile {
    system_prompts: u32,
    system_tokens: RangeInclusive<u32>,
    opening_tokens: u32,
    follow_up_tokens: u32,
    output_tokens: u32,
    turns: RangeInclusive<u32>,
    seconds_between_turns: f64,
    /// The chance that a turn is two to four calls at once.
    parallel_chance: f64,
}

impl Profile {
    fn of(shape: Shape) -> Self {
        let question = Self {
            system_prompts: 0,
            system_tokens: 0..=0,
            opening_tokens: 200,
            follow_up_tokens: 0,
            output_tokens: 150,
            turns: 1..=1,
            seconds_between_turns: 0.0,
            parallel_chance: 0.0,
        };
        match shape {
            Shape::Chat => Self {
                system_prompts: 4,
                system_tokens: 200..=400,
                opening_tokens: 2000,
                follow_up_tokens: 150,
                output_tokens: 200,
                turns: 4..=12,
                seconds_between_turns: 20.0,
                parallel_chance: 0.0,
            },
            Shape::Agents => Self {
                system_prompts: 4,
                system_tokens: 3000..=5000,
                opening_tokens: 1000,
                follow_up_tokens: 800,
                output_tokens: 100,
                turns: 10..=30,
                seconds_between_turns: 8.0,
                parallel_chance: 0.2,
            },
            Shape::SystemPrompts => Self {
                system_prompts: 512,
                system_tokens: 2000..=6000,
                ..question
            },
            Shape::HotPrefix => Self {
                system_prompts: 1,
                system_tokens: 6000..=6000,
                ..question
            },
            Shape::LongDecodes => Self {
                system_prompts: 4,
                system_tokens: 200..=400,
                opening_tokens: 500,
                output_tokens: 2000,
                ..question
            },
            Shape::NoSharing => Self {
                opening_tokens: 2000,
                ..question
            },
        }
    }
}

struct Conversation {
    history: Vec<Message>,
    turns_left: u32,
}

struct Generator {
    profile: Profile,
    rate: f64,
    rng: Xoshiro256PlusPlus,
    system_prompts: Vec<Segment>,
    /// The conversation that has been idle longest comes first.
    pool: VecDeque<Conversation>,
    pool_size: usize,
    turns_taken: u32,
    now: Duration,
    /// The latest turn's requests that have not been yielded yet.
    calls: VecDeque<Request>,
}

impl Generator {
    fn new(profile: Profile, rate: f64, seed: u64) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let system_prompts = (0..profile.system_prompts)
            .map(|_| Segment {
                id: rng.random(),
                tokens: rng.random_range(profile.system_tokens.clone()),
            })
            .collect();
        let turns_per_second = rate / (1.0 + 2.0 * profile.parallel_chance);
        Self {
            pool_size: ((turns_per_second * profile.seconds_between_turns) as usize).max(1),
            profile,
            rate,
            rng,
            system_prompts,
            pool: VecDeque::new(),
            turns_taken: 0,
            now: Duration::ZERO,
            calls: VecDeque::new(),
        }
    }

    fn take_turn(&mut self) {
        let mut conversation = self.next_conversation();
        let parallel = self.rng.random_bool(self.profile.parallel_chance);
        let calls = match parallel {
            true => self.rng.random_range(2..=4),
            false => 1,
        };
        let arrival = self.now;
        let context = conversation.history.clone();
        for _ in 0..calls {
            // Each call branches from the same context; the conversation goes on from the last.
            conversation.history.clone_from(&context);
            let output_tokens = self.extend(&mut conversation.history);
            let messages = conversation.history[..=context.len()].to_vec();
            self.calls.push_back(Request {
                arrival,
                messages,
                output_tokens,
            });
            self.now += Duration::from_secs_f64(self.rng.sample::<f64, _>(Exp1) / self.rate);
        }
        conversation.turns_left -= 1;
        self.pool.push_back(conversation);
        self.turns_taken += 1;
    }

    fn next_conversation(&mut self) -> Conversation {
        let shortest = *self.profile.turns.start();
        if self.pool.len() < self.pool_size && self.turns_taken.is_multiple_of(shortest) {
            return self.conversation_under_way();
        }
        let among_the_idlest = self.rng.random_range(0..=self.pool.len() / 3);
        let conversation = self.pool.remove(among_the_idlest);
        conversation
            .filter(|c| c.turns_left > 0)
            .unwrap_or_else(|| self.new_conversation())
    }

    fn new_conversation(&mut self) -> Conversation {
        // Without system prompts there is no distribution over them.
        let popularity = Zipf::new(f64::from(self.profile.system_prompts), 1.0).ok();
        let system = popularity.map(|popularity| {
            let segment = self.system_prompts[self.rng.sample(popularity) as usize - 1];
            message(Role::System, segment)
        });
        let turns_left = self.rng.random_range(self.profile.turns.clone());
        Conversation {
            history: Vec::from_iter(system),
            turns_left,
        }
    }

    fn conversation_under_way(&mut self) -> Conversation {
        let mut conversation = self.new_conversation();
        for _ in 0..self.rng.random_range(0..conversation.turns_left) {
            self.extend(&mut conversation.history);
            conversation.turns_left -= 1;
        }
        conversation
    }

    /// Appends a user's message and its answer, and returns the answer's length.
    fn extend(&mut self, history: &mut Vec<Message>) -> u32 {
        let answered = history
            .last()
            .is_some_and(|message| message.role == Role::Assistant);
        let question = self.segment(match answered {
            true => self.profile.follow_up_tokens,
            false => self.profile.opening_tokens,
        });
        let answer = self.segment(self.profile.output_tokens);
        history.push(message(Role::User, question));
        history.push(message(Role::Assistant, answer));
        answer.tokens
    }

    /// New text of a log-normal length, within a factor of four of the median.
    fn segment(&mut self, median: u32) -> Segment {
        let deviation: f64 = self.rng.sample(StandardNormal);
        let factor = (0.6 * deviation).exp().clamp(0.25, 4.0);
        Segment {
            id: self.rng.random(),
            tokens: (f64::from(median) * factor) as u32,
        }
    }
}

fn message(role: Role, segment: Segment) -> Message {
    let segments = vec![segment];
    Message { role, segments }
}

impl Iterator for Generator {
    type Item = Request;

    fn next(&mut self) -> Option<Request> {
        if self.calls.is_empty() {
            self.take_turn();
        }
        self.calls.pop_front()
    }
}
