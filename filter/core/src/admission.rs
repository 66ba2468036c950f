//! Admission: whether a request goes, waits or is refused.
//!
//! A request meets, in this order, the limit on the memory of all [`bodies`], the check of its API
//! key ([`keys`]), the choice of one of the [`pools`], that pool's gates, and, if no replica can
//! take it yet, the limits of the pool's [`queue`].
//!
//! A request for one of the `aliases` gets an `itinerary` first: the target that its conversation is
//! on (`stickiness`), and those that it may fall back on.

pub(crate) mod aliases;
pub mod bodies;
pub(crate) mod gates;
pub(crate) mod itinerary;
pub mod keys;
pub(crate) mod pool;
pub mod pools;
pub mod queue;
pub(crate) mod stickiness;
