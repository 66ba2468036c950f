//! A policy of your own: fill one replica before the next, so that an autoscaler finds the rest idle.

use serde::Deserialize;
use warmpath_core::policy::{self, Candidate, Pick, Policy, cheapest};
use warmpath_core::{Request, Rng};

/// Its fields are the document's `policy_params`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pack {
    /// A replica counts as filled with this many requests.
    depth: u32,
}

impl Policy for Pack {
    fn pick(&self, _: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        // The first that is not filled, or else the least loaded.
        match candidates
            .iter()
            .position(|candidate| candidate.requests < self.depth)
        {
            Some(index) => Pick(index),
            None => cheapest(candidates, |candidate| candidate.requests.into()),
        }
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

/// Both the module and the shim call this first.
pub fn register() {
    policy::register::<Pack>("pack");
}

#[cfg(target_arch = "wasm32")]
#[allow(missing_docs, reason = "the SDK's macro exports an entry point")]
mod entry_point {
    proxy_wasm::main! {{
        super::register();
        warmpath_filter::start();
    }}
}
