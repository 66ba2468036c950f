//! Reads what routing needs from a JSON body, in one pass and without building a tree.
//!
//! The model reads tools, then the system prompt, then messages. JSON may give those in any order,
//! and may name the model last. So each top-level field is cut into pieces that are hashed
//! separately as they go by. At the end the pieces are put in order and chained into
//! [blocks](crate::model::Block), which takes one hash for each block and none of the text.
//!
//! Start reading at `inspector.rs`. `fields.rs` reads the top-level keys, `content.rs` cuts the
//! prompt into pieces, and `section.rs` chains them. `memo.rs` skips what an earlier turn has brought.

mod anchors;
mod content;
mod digest;
mod engines;
mod fields;
mod hash;
mod inspection;
mod inspector;
mod json;
mod memo;
mod output;
mod section;
mod splice;
mod stages;
mod steering;
mod string;
mod template;
mod values;

pub use self::engines::Engines;
pub use self::inspection::Inspection;
pub use self::inspector::Inspector;
pub use self::section::Opening;
pub use self::splice::{Bootstrap, Spliced};
pub use self::steering::Steering;
