//! Turns a workload's requests into what the filter would read from their heads and bodies.

use std::collections::HashMap;
use std::num::NonZeroU32;

use warmpath_core::config::Config;
use warmpath_core::inspect::BLOCK_WEIGHT;
use warmpath_core::inspect::route::Path;
use warmpath_core::model::{Api, Block, Prompt, Size, TOKEN_ID_WEIGHT};
use warmpath_core::{Delivery, Request};
use warmpath_fleet::engine;

use crate::dispatcher::Call;
use crate::fleet::Fleet;
use crate::simulation::Simulation;

const BLOCK_TOKENS: NonZeroU32 = NonZeroU32::new(BLOCK_WEIGHT / TOKEN_ID_WEIGHT).unwrap();

pub struct RequestBuilder<'a> {
    simulation: &'a Simulation<'a>,
    /// The pool that claims each of the simulation's routes, if any does.
    pools: Vec<Option<String>>,
    /// Numbers the prompts' first segments in order of appearance, which picks a model and a route.
    first_segments: HashMap<Option<u64>, usize>,
}

impl<'a> RequestBuilder<'a> {
    pub fn new(simulation: &'a Simulation<'a>, config: &Config) -> Self {
        let pool_on = |route: &String| {
            let pool = config.pool_on_route(&Path::new(route.as_bytes()), || route.clone().into());
            pool.map(String::from)
        };
        Self {
            simulation,
            pools: simulation.routes.iter().map(pool_on).collect(),
            first_segments: HashMap::new(),
        }
    }

    pub fn build(&mut self, index: usize, call: &Call, fleet: &Fleet) -> Request {
        let sent = &call.request;
        let first_segment = sent.runs().next().map(|(id, _)| id);
        let seen = self.first_segments.len();
        let turn = *self.first_segments.entry(first_segment).or_insert(seen);

        let mut request = Request::default();
        request.api = Api::Completions;
        request.model = in_turn(&self.simulation.models, turn);
        request.pool = in_turn(&self.pools, turn).flatten();
        request.prompt = match fleet.pooled_tokens(sent) {
            // Every replica holds the same prefix, so only the uncached rest affects the choice.
            Some(pooled) => as_token_ids([(index as u64, (sent.prompt_tokens() - pooled).max(1))]),
            None => as_token_ids(sent.runs()),
        };
        request.body_bytes = request.prompt.size.weight().into();
        request.max_tokens = Some(sent.output_tokens);
        request.delivery = match call.is_streamed {
            true => Delivery::Stream,
            false => Delivery::Whole,
        };
        request
    }
}

fn in_turn<T: Clone>(options: &[T], turn: usize) -> Option<T> {
    options.get(turn.checked_rem(options.len())?).cloned()
}

/// The prompt as the inspector would read it from token ids. A prompt shorter than a block
/// still gets a block.
fn as_token_ids(runs: impl IntoIterator<Item = (u64, u32)>) -> Prompt {
    let mut last = 0;
    let runs = runs.into_iter().inspect(|(id, _)| last = *id);
    let hashed = engine::Prompt::from_segments(runs, BLOCK_TOKENS);
    let size = Size {
        token_ids: hashed.tokens(),
        ..Size::default()
    };
    let whole = hashed.blocks().iter().zip(1..).map(|(hash, count)| Block {
        hash: *hash,
        end: count * BLOCK_WEIGHT,
    });
    let short = hashed.blocks().is_empty().then(|| Block {
        hash: last,
        end: size.weight(),
    });
    Prompt {
        blocks: whole.chain(short).collect(),
        size,
    }
}
