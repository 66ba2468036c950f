//! Policy classes and their queue, run natively and as wasm.
//!
//! The numbered examples pin down the behaviour that is shared with Dynamo's router.

mod classes;
mod limits;
mod order;
mod properties;
mod rig;
mod scale;
mod tenants;
mod weights;
