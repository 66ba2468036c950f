//! What is wrong with the proxy as a whole. Each problem is logged once, and shown until it is fixed.

use std::collections::BTreeMap;

/// A part of the proxy that can have a problem.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// A filter cannot work with this shim.
    Link,
    /// The watched file was rejected.
    Config,
    /// Spans cannot be exported.
    Tracing,
    /// A secret that the document names cannot be read.
    Secrets,
    /// Batch jobs cannot go on.
    Batch,
    /// An alias names a model that does not exist, or the admin API hides a change to it.
    Aliases,
}

/// The parts' names, in the order of [`Part`].
pub(crate) const PARTS: [&str; 6] = ["link", "config", "tracing", "secrets", "batch", "aliases"];

/// The current problems, by the name of their part.
#[derive(Debug, Default)]
pub struct Problems(pub(crate) BTreeMap<&'static str, String>);

impl Problems {
    /// Sets a part's problem, or with `None` clears it.
    pub fn set(&mut self, part: Part, problem: Option<String>) {
        let part = PARTS[part as usize];
        match problem {
            Some(problem) if self.0.get(part) == Some(&problem) => {}
            Some(problem) => {
                tracing::error!("{problem}");
                self.0.insert(part, problem);
            }
            None => drop(self.0.remove(part)),
        }
    }
}
