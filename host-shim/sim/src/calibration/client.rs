//! Sends requests to the engine under test, and checks that its answers can be measured.

use std::num::NonZeroU32;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_core::Rng;
use warmpath_fleet::engine::InvalidConfig;
use warmpath_loadgen::{Message, Request, Role, Sample, Segment, Workload};

use super::timing::{self, Timing};

/// The shortest context in which prompts can differ enough in length.
pub const MIN_CONTEXT: u32 = 512;

/// The engine under test.
pub trait Server {
    /// Sends each request at its time with a streamed reply, and waits for all of them.
    fn replay(
        &mut self,
        workload: &Workload,
    ) -> Result<Vec<Sample>, Box<dyn std::error::Error + Send + Sync>>;
}

/// What is known of an engine before it is measured. The names are those of the simulated engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`EngineConfig` describes the fields")]
pub struct EngineLimits {
    pub block_size: NonZeroU32,
    pub cache_tokens: u32,
    pub max_model_len: u32,
    /// Measured if `None`.
    pub max_num_seqs: Option<u32>,
    /// Measured if `None`.
    pub max_num_batched_tokens: Option<u32>,
}

/// Why an engine cannot be measured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CalibrationError {
    #[error(transparent)]
    Server(#[from] Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Engine(#[from] InvalidConfig),
    #[error("the engine holds {0} tokens of a request; calibration needs at least {MIN_CONTEXT}")]
    ShortContext(u32),
    #[error("a request failed ({cause}): {detail}")]
    Failed { cause: String, detail: String },
    #[error("the replies count no tokens; the engine must honour stream_options.include_usage")]
    NoUsage,
    #[error("the engine counted {counted} tokens in a request, but its context is {context}")]
    OverContext { counted: u64, context: u32 },
    #[error("the replies have no text, so their first tokens cannot be timed")]
    NoText,
    #[error("a reply had {got} tokens instead of {asked}; the engine must honour ignore_eos")]
    ShortReply { asked: u32, got: u32 },
}

pub struct Client<'a> {
    server: &'a mut dyn Server,
    context: u32,
    pub rng: Rng,
    /// The seconds that all requests have taken.
    pub elapsed: f64,
    /// The most cached tokens that a reply has reported, if any has had that figure.
    pub most_cached: Option<u32>,
}

impl<'a> Client<'a> {
    pub fn new(server: &'a mut dyn Server, context: u32, seed: u64) -> Self {
        Self {
            server,
            context,
            rng: Rng::seed_from_u64(seed),
            elapsed: 0.0,
            most_cached: None,
        }
    }

    /// Text that the engine has never seen.
    pub fn text(&mut self, tokens: u32) -> Segment {
        let id = self.rng.random();
        Segment { id, tokens }
    }

    /// Returns the timings by arrival, and then by first token. `cached` stands in where a reply
    /// does not report its cached tokens.
    pub fn send(
        &mut self,
        requests: impl IntoIterator<Item = (Duration, Vec<Segment>)>,
        output_tokens: u32,
        cached: u32,
    ) -> Result<Vec<Timing>, CalibrationError> {
        let requests = requests.into_iter().map(|(arrival, segments)| Request {
            arrival,
            messages: vec![Message {
                role: Role::User,
                segments,
            }],
            output_tokens,
        });
        let samples = self.server.replay(&Workload::new(requests.collect()))?;
        let timings = samples
            .iter()
            .map(|it| self.time(it, output_tokens, cached));
        let mut timings = timings.collect::<Result<Vec<_>, _>>()?;
        // A later reply may consist of special tokens, which have no text.
        if self.elapsed == 0.0 && samples.iter().all(|it| it.first_token.is_none()) {
            return Err(CalibrationError::NoText);
        }
        timings.sort_by(|a, b| {
            (a.arrival.total_cmp(&b.arrival)).then(a.first_token.total_cmp(&b.first_token))
        });
        self.elapsed += timing::duration(&timings);
        Ok(timings)
    }

    fn time(
        &mut self,
        sample: &Sample,
        asked: u32,
        cached: u32,
    ) -> Result<Timing, CalibrationError> {
        let tokens = sample
            .result
            .clone()
            .map_err(|it| CalibrationError::Failed {
                cause: it.cause,
                detail: it.detail,
            })?;
        let (got, context) = (tokens.output, self.context);
        let counted = u64::from(tokens.prompt) + u64::from(got);
        if tokens.prompt == 0 || got == 0 {
            return Err(CalibrationError::NoUsage);
        } else if got < asked {
            return Err(CalibrationError::ShortReply { asked, got });
        } else if counted > context.into() {
            return Err(CalibrationError::OverContext { counted, context });
        }
        self.most_cached = self.most_cached.max(tokens.cached);
        Ok(Timing {
            arrival: sample.arrival,
            prompt: tokens.prompt,
            cached: tokens.cached.unwrap_or(cached).min(tokens.prompt - 1),
            output: got,
            first_token: sample.first_token.unwrap_or(sample.end_to_end) - sample.lateness,
            end_to_end: sample.end_to_end - sample.lateness,
        })
    }
}
