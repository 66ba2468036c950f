//! What the event loop needs of a router.

use std::time::Duration;

use warmpath_loadgen::Failure;

use crate::fleet::Fleet;
use crate::simulation::Run;

/// The engines that serve a request.
#[derive(Clone, Copy)]
pub struct Destination {
    pub replica: usize,
    /// The replica that computes the prompt first, if that is another one.
    pub prefiller: Option<usize>,
}

/// A request's index, with its destination or its refusal.
pub type Decision = (usize, Result<Destination, Failure>);

/// A router as the event loop drives it. A request is named by its index in the workload.
pub trait Dispatcher {
    fn arrive(&mut self, now: Duration, index: usize, fleet: &Fleet);

    fn first_token(&mut self, _now: Duration, _index: usize) {}

    /// `output_tokens` is `None` if the engine rejected the request.
    fn finish(&mut self, _now: Duration, _index: usize, _output_tokens: Option<u32>) {}

    /// When to call [`Self::advance`], if nothing else happens first.
    fn next_deadline(&self) -> Duration;

    /// Does whatever is due, and returns the decisions since the last call.
    fn advance(&mut self, now: Duration, fleet: &Fleet) -> Vec<Decision>;

    /// Adds what only the router knows to the results.
    fn summarize(&mut self, _run: &mut Run) {}
}
