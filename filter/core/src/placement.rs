//! Which replica takes a request.

pub(crate) mod decide;
pub(crate) mod hints;
