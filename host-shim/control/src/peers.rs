//! What the proxies of one fleet tell each other.

mod messages;

pub use self::messages::{Batch, Engine, PeerLoad, PeerUpdate};
