//! What the event loop needs of a router.

use std::rc::Rc;
use std::time::Duration;

use warmpath_loadgen::{AgentId, Failure, Request, Tokens};

use crate::fleet::Fleet;
use crate::simulation::Run;

/// A request as it reaches the router.
#[derive(Clone)]
pub struct Call {
    pub request: Rc<Request>,
    /// In a closed loop, the user on whose connection it comes.
    pub user: Option<usize>,
    /// In a closed loop, the agent whose turn it is.
    pub agent: Option<AgentId>,
    /// Its session headers, if the closed loop sends any.
    pub headers: Vec<(&'static str, String)>,
}

/// The engines that serve a request.
#[derive(Clone, Copy)]
pub struct Destination {
    pub replica: usize,
    /// The replica that computes the prompt first, if that is another one.
    pub prefiller: Option<usize>,
}

/// A request's index, with its destination or its refusal.
pub type Decision = (usize, Result<Destination, Failure>);

/// A router as the event loop drives it. A request is named by its index in the workload. Each try
/// of a closed loop's turns has an index of its own after those.
pub trait Dispatcher {
    fn arrive(&mut self, now: Duration, index: usize, call: &Call, fleet: &Fleet);

    fn first_token(&mut self, _now: Duration, _index: usize) {}

    /// `tokens` is `None` if the engine rejected the request.
    fn finish(&mut self, _now: Duration, _index: usize, _tokens: Option<Tokens>) {}

    /// The client has given up on a request that the router holds. A later decision is ignored.
    fn cancel(&mut self, _now: Duration, _index: usize) {}

    /// When to call [`Self::advance`], if nothing else happens first.
    fn next_deadline(&self) -> Duration;

    /// Does whatever is due, and returns the decisions since the last call.
    fn advance(&mut self, now: Duration, fleet: &Fleet) -> Vec<Decision>;

    /// Adds what only the router knows to the results.
    fn summarize(&mut self, _run: &mut Run) {}
}
