//! What the event loop needs of a router.

use std::rc::Rc;
use std::time::Duration;

use warmpath_fleet::engine::CacheEvent;
use warmpath_loadgen::{AgentId, Failure, Request, Tokens};

use crate::fleet::Fleet;
use crate::simulation::Run;

/// A request as it reaches the router.
#[derive(Clone)]
pub struct Call {
    /// Its prompt, and the length of its reply.
    pub request: Rc<Request>,
    /// In a closed loop, the user on whose connection it comes.
    pub user: Option<usize>,
    /// In a closed loop, the agent whose turn it is.
    pub agent: Option<AgentId>,
    /// Its session headers, if the closed loop sends any, or its mark as batch work.
    pub headers: Vec<(&'static str, String)>,
    /// Whether it asks for a streamed reply.
    pub is_streamed: bool,
}

/// The engines that serve a request.
#[derive(Clone, Copy)]
pub struct Destination {
    /// The replica that answers, by its index in the simulation's engines.
    pub replica: usize,
    /// The replica that computes the prompt first, if that is another one.
    pub prefiller: Option<usize>,
}

/// A request's index, with its destination or its refusal.
pub type Decision = (usize, Result<Destination, Failure>);

/// A router as the event loop drives it. A request is named by its index in the workload. Each try
/// of a closed loop's turns has an index of its own after those.
///
/// To compare a router of your own, implement this and call [`run_with`](crate::Simulation::run_with).
pub trait Dispatcher {
    /// A request has arrived. Return its decision from [`Self::advance`], at once or later.
    fn arrive(&mut self, now: Duration, index: usize, call: &Call, fleet: &Fleet);

    /// The replica from which a request's own is to pull its prefix. This is asked once, right after
    /// the decision.
    fn donor(&mut self, _index: usize) -> Option<usize> {
        None
    }

    /// A streamed reply has begun.
    fn first_token(&mut self, _now: Duration, _index: usize) {}

    /// A reply has ended. `tokens` is `None` if the engine rejected the request.
    fn finish(&mut self, _now: Duration, _index: usize, _tokens: Option<Tokens>) {}

    /// The client has given up on a request that the router holds. A later decision is ignored.
    fn cancel(&mut self, _now: Duration, _index: usize) {}

    /// Whether to call [`Self::cache_event`]. This is asked once, before the run.
    fn wants_cache_events(&self) -> bool {
        false
    }

    /// A replica's cache on the GPU has changed. Events come in order, and before the next arrival.
    fn cache_event(&mut self, _replica: usize, _event: CacheEvent) {}

    /// When to call [`Self::advance`], if nothing else happens first.
    fn next_deadline(&self) -> Duration;

    /// Does whatever is due, and returns the decisions since the last call. A refusal of a request that
    /// is running evicts it.
    fn advance(&mut self, now: Duration, fleet: &Fleet) -> Vec<Decision>;

    /// Adds what only the router knows to the results.
    fn summarize(&mut self, _run: &mut Run) {}
}
