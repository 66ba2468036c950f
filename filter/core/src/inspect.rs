//! Reads requests and replies: the route, the headers and the body in, a `Request` out.

mod body;
pub mod compression;
pub mod continuation;
pub mod headers;
mod limits;
pub mod multipart;
pub mod objects;
pub mod reply;
pub mod route;
pub mod tokens;

pub use self::body::{Bootstrap, Engines, Inspection, Inspector, Opening, Spliced, Steering};
pub use self::limits::{BLOCK_WEIGHT, MAX_BLOCKS, MAX_MODEL_BYTES};
pub use self::multipart::FormSteering;
