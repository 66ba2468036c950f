//! The types that every other module shares: ids, time, requests, refusals and the link's messages.

mod api;
mod attempt;
mod batch_mark;
mod candidate;
mod fallback;
mod fleet;
mod ids;
mod limits;
pub mod messages;
mod outcome;
mod prompt;
mod refusal;
mod refusal_code;
mod request;
pub(crate) mod settings;
mod signature;
mod tenant;
mod time;
mod unreadable;

pub use self::api::*;
pub use self::attempt::*;
pub use self::batch_mark::*;
pub use self::candidate::*;
pub use self::fallback::*;
pub use self::fleet::*;
pub use self::ids::*;
pub use self::limits::*;
pub use self::outcome::*;
pub use self::prompt::*;
pub use self::refusal::*;
pub use self::refusal_code::*;
pub use self::request::*;
pub use self::signature::request_key;
pub use self::tenant::*;
pub use self::time::*;
pub use self::unreadable::*;

/// The source of all randomness. One seed gives the same choices natively and in wasm.
pub type Rng = rand::rngs::Xoshiro256PlusPlus;
