//! The hot path's micro-benchmarks. The same code runs natively and, as a filter, inside Envoy's V8.

#![cfg_attr(
    target_arch = "wasm32",
    allow(missing_docs, reason = "the SDK's macro exports an entry point")
)]

mod decisions;
#[cfg(target_arch = "wasm32")]
mod module;

use std::hint::black_box;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warmpath_core::inspect::Inspector;
use warmpath_core::model::Api;
use warmpath_core::shared::store::Store;

pub use self::decisions::Traffic;

/// The header that holds a [`Case`] as JSON.
pub const CASE_HEADER: &str = "x-case";
const ROUNDS: usize = 15;
const ROUND: Duration = Duration::from_millis(10);

/// What to measure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Case {
    /// Reading a chat body.
    InspectChat,
    /// Reading a completion's body.
    InspectCompletion,
    /// All that the router does for one request: its decision, its first token and its end.
    Decide(Traffic),
}

impl Case {
    /// The nanoseconds that it takes once, in the median round.
    pub fn measure(self, body: &[u8], store: impl Store + 'static, clock: fn() -> Duration) -> f64 {
        let api = match self {
            Self::InspectChat => Api::Chat,
            Self::InspectCompletion => Api::Completions,
            Self::Decide(traffic) => return decisions::measure(traffic, store, clock),
        };
        let mut inspector = Inspector::default();
        let mut inspect = || {
            let inspection = inspector
                .inspect(api, black_box(body))
                .expect("the body is JSON");
            assert!(!black_box(inspection).prompt.blocks.is_empty());
        };
        let started = clock();
        inspect();
        let repeats = ROUND
            .div_duration_f64((clock() - started).max(Duration::from_micros(1)))
            .ceil() as usize;
        median_of(|| {
            let started = clock();
            (0..repeats).for_each(|_| inspect());
            (clock() - started).as_nanos() as f64 / repeats as f64
        })
    }
}

fn median_of(mut round: impl FnMut() -> f64) -> f64 {
    let mut rounds = [(); ROUNDS].map(|()| round());
    rounds.sort_by(f64::total_cmp);
    rounds[ROUNDS / 2]
}
