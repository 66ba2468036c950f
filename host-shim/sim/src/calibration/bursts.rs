//! Chooses the bursts that show each cost apart from the others, sized to the engine's speed.
//!
//! A burst is requests of one size that arrive together at an idle engine. Which of them share a
//! step then depends on no cost, so their times are linear in the costs.

use std::time::Duration;

use rand::RngExt;
use warmpath_loadgen::Segment;

use super::client::{CalibrationError, Client, EngineLimits};
use super::timing::{Timing, duration};

type Result<T> = std::result::Result<T, CalibrationError>;

const SHORT_PROMPT: u32 = 64;
const MAX_PROMPT: u32 = 1_000_000;
const SHORT_OUTPUT: u32 = 8;
/// The prompt of a request that is there to be decoded.
const TINY_PROMPT: u32 = 8;
/// What a chat template puts after a message, and so a longer message does not share.
const TEMPLATE_END: u32 = 5;
/// Above the 1,024 requests that vLLM runs at once on large GPUs.
const MAX_WIDTH: u32 = 2048;
/// The requests in a burst of long prompts.
const LONG_WIDTH: u32 = 16;
/// A series of growing bursts ends with the first that takes this share of the calibration's time.
const BURST_SHARE: f64 = 1.0 / 45.0;
/// The share of the time for the largest prefill, which must overflow a step.
const PREFILL_SHARE: f64 = 1.0 / 10.0;

/// What the bursts showed.
#[derive(Default)]
pub struct Measurements {
    pub bursts: Vec<Vec<Timing>>,
    /// The most requests that ran at once.
    pub most_running: u32,
    /// Whether the engine refused to run more than that.
    pub is_running_limited: bool,
    pub has_prefix_cache: bool,
    /// The longest prompt, in the workload's tokens.
    pub longest_prompt: u32,
    /// The tokens of the chat template that every prompt finds cached.
    pub shared_start: u32,
}

pub struct Bursts<'a> {
    pub client: Client<'a>,
    limits: EngineLimits,
    /// The time for the whole calibration.
    seconds: f64,
    pub found: Measurements,
    /// How many series have been sent since the start.
    series: usize,
    /// The seconds for one token of a lone reply.
    step: f64,
    /// The tokens that the engine counts beyond those of a short prompt.
    template: u32,
    /// The engine's tokens for each of the workload's, erring on the high side.
    counted_per_token: f64,
    /// The tokens a second of the longest prompt.
    prefill_rate: f64,
}

impl<'a> Bursts<'a> {
    /// Sends enough to show the engine's rough speed.
    pub fn start(client: Client<'a>, limits: EngineLimits, seconds: f64) -> Result<Self> {
        let mut bursts = Self {
            client,
            limits,
            seconds,
            found: Measurements {
                has_prefix_cache: true,
                ..Measurements::default()
            },
            series: 0,
            step: 0.0,
            template: 0,
            counted_per_token: 1.0,
            prefill_rate: 0.0,
        };
        bursts.warm_up()?;
        let is_faster_again = bursts.lengthen()?;
        let found = &mut bursts.found;
        found.has_prefix_cache = (bursts.client.most_cached).map_or(is_faster_again, |it| it > 0);
        if !found.has_prefix_cache {
            found.shared_start = 0;
            (found.bursts.iter_mut().flatten()).for_each(|request| request.cached = 0);
        }
        bursts.widen()?;
        Ok(bursts)
    }

    /// Sends the next series of bursts. The fit needs the first, and the others average out noise.
    pub fn send_more(&mut self) -> Result<()> {
        self.series += 1;
        match self.series % 4 {
            _ if self.series == 1 => self.long_prompts(PREFILL_SHARE),
            1 => self.widen(),
            3 => self.long_prompts(PREFILL_SHARE / 4.0),
            _ => self.lengthen().map(drop),
        }
    }

    /// An engine's first requests are slow, so they are not fitted.
    fn warm_up(&mut self) -> Result<()> {
        for width in [4, 1] {
            let prompts = self.prompts(width, SHORT_PROMPT);
            self.send(&prompts, SHORT_OUTPUT, 0)?;
        }
        let last = std::mem::take(&mut self.found.bursts)[1][0];
        self.step = (last.end_to_end - last.first_token) / f64::from(last.output - 1);
        self.template = last.prompt.saturating_sub(SHORT_PROMPT);
        self.found.shared_start = self.template.saturating_sub(TEMPLATE_END);
        Ok(())
    }

    /// Lone prompts of doubling length. Returns whether they were much faster the second time.
    fn lengthen(&mut self) -> Result<bool> {
        let mut tokens = SHORT_PROMPT + self.client.rng.random_range(0..SHORT_PROMPT / 2);
        loop {
            let [cold, warm] = self.twice(1, tokens, SHORT_OUTPUT)?.map(|burst| burst[0]);
            self.found.longest_prompt = self.found.longest_prompt.max(tokens);
            let counted = cold.prompt.saturating_sub(self.template);
            self.counted_per_token = 1.05 * (f64::from(counted) / f64::from(tokens)).max(1.0);
            self.prefill_rate = f64::from(tokens) / cold.first_token;
            let next = self.longest(self.limits.max_model_len, SHORT_OUTPUT);
            let next = next.min(2 * tokens);
            if cold.first_token > BURST_SHARE * self.seconds || next < tokens + tokens / 4 {
                return Ok(warm.first_token < 0.6 * cold.first_token);
            }
            tokens = next;
        }
    }

    /// Ever more replies at once, until they are slow, fill the cache or meet the engine's limit.
    fn widen(&mut self) -> Result<()> {
        let output = self.output_tokens();
        let size = self.template + 2 * (TINY_PROMPT + output) + self.limits.block_size.get();
        let widest = (self.cache_room() / size).min(MAX_WIDTH);
        let widths = std::iter::successors(Some(2), |width| Some(width * 2));
        for width in widths.take_while(|width| *width <= widest) {
            let (running, seconds) = self.decode(width, output)?;
            self.found.is_running_limited &= running <= self.found.most_running;
            // Replies that ended before the last had started would overlap more if they were longer.
            if running < width && !self.found.is_running_limited {
                self.found.is_running_limited = running >= self.found.most_running
                    && running == self.decode(width, 2 * output)?.0;
            }
            self.found.most_running = self.found.most_running.max(running);
            let is_at_limit = running < width && self.found.is_running_limited;
            if is_at_limit || seconds > BURST_SHARE * self.seconds {
                break;
            }
        }
        Ok(())
    }

    /// Returns how many of the replies had started shortly before the first ended, and how long all took.
    fn decode(&mut self, width: u32, output: u32) -> Result<(u32, f64)> {
        let prompts = self.prompts(width, TINY_PROMPT);
        let burst = self.send(&prompts, output, self.found.shared_start)?;
        // The successors of a reply can seem to start before its end, which takes time to arrive.
        let near_ends = burst
            .iter()
            .map(|it| it.end_to_end - (it.end_to_end - it.first_token) / 10.0);
        let near_first_end = near_ends.fold(f64::MAX, f64::min);
        let running = burst.iter().filter(|it| it.first_token <= near_first_end);
        Ok((running.count() as u32, duration(&burst)))
    }

    /// Prompts whose prefill takes `share` of the time, which shows a step's budget of tokens. Sent
    /// again from the cache, they show what long contexts cost to decode.
    fn long_prompts(&mut self, share: f64) -> Result<()> {
        let output = self.output_tokens().min(4 * SHORT_OUTPUT);
        let size = self.template + 2 * SHORT_PROMPT + output + self.limits.block_size.get();
        let width = (self.cache_room() / size).clamp(1, LONG_WIDTH);
        let room = (self.cache_room() / width).saturating_sub(self.limits.block_size.get());
        let in_time = self.prefill_rate * share * self.seconds / f64::from(width);
        let tokens = self.longest(room.min(self.limits.max_model_len), output);
        let tokens = tokens.min(in_time as u32).max(TINY_PROMPT);
        self.twice(width, tokens, output).map(drop)
    }

    /// Sends new prompts, and then the same with a little more text.
    fn twice(&mut self, width: u32, tokens: u32, output: u32) -> Result<[Vec<Timing>; 2]> {
        let mut prompts = self.prompts(width, tokens);
        let cold = self.send(&prompts, SHORT_OUTPUT, self.found.shared_start)?;
        let added = self.client.rng.random_range(tokens / 32..=tokens / 8);
        for prompt in &mut prompts {
            prompt.push(self.client.text(added.max(TINY_PROMPT)));
        }
        let cached = match self.found.has_prefix_cache {
            true => cold[0].prompt.saturating_sub(TEMPLATE_END),
            false => 0,
        };
        Ok([cold, self.send(&prompts, output, cached)?])
    }

    fn send(&mut self, prompts: &[Vec<Segment>], output: u32, cached: u32) -> Result<Vec<Timing>> {
        let requests = prompts.iter().map(|it| (Duration::ZERO, it.clone()));
        let burst = self.client.send(requests, output, cached)?;
        self.found.bursts.push(burst.clone());
        Ok(burst)
    }

    fn prompts(&mut self, count: u32, tokens: u32) -> Vec<Vec<Segment>> {
        Vec::from_iter((0..count).map(|_| vec![self.client.text(tokens)]))
    }

    /// The longest prompt that `twice` can send within `room` of the engine's tokens.
    fn longest(&self, room: u32, output: u32) -> u32 {
        let room = room.saturating_sub(self.template + output + 2 * TINY_PROMPT);
        // The second prompt is up to an eighth longer.
        ((f64::from(room) / self.counted_per_token * 8.0 / 9.0) as u32).min(MAX_PROMPT)
    }

    /// Enough that a whole burst has started before its first reply ends.
    fn output_tokens(&self) -> u32 {
        let in_time = BURST_SHARE * self.seconds / 4.0 / self.step;
        (in_time as u32).clamp(SHORT_OUTPUT, (self.limits.max_model_len / 8).min(128))
    }

    /// A burst stays within this, so that no request is preempted and no prefix evicted.
    fn cache_room(&self) -> u32 {
        self.limits.cache_tokens / 10 * 9
    }
}
