//! What is wrong with the proxy as a whole. Each is logged once, and shown until it is mended.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// A filter is turned away.
    Link,
    /// The watched file was rejected.
    Config,
    Tracing,
    /// A secret that the document names cannot be read.
    Secrets,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Link, Self::Config, Self::Tracing, Self::Secrets];

    pub fn name(self) -> &'static str {
        match self {
            Self::Link => "link",
            Self::Config => "config",
            Self::Tracing => "tracing",
            Self::Secrets => "secrets",
        }
    }
}

#[derive(Debug, Default)]
pub struct Problems(BTreeMap<&'static str, String>);

impl Problems {
    pub fn set(&mut self, part: Part, problem: Option<String>) {
        match problem {
            Some(problem) if self.0.get(part.name()) == Some(&problem) => {}
            Some(problem) => {
                tracing::error!("{problem}");
                self.0.insert(part.name(), problem);
            }
            None => drop(self.0.remove(part.name())),
        }
    }

    /// By the name of their part.
    pub fn all(&self) -> &BTreeMap<&'static str, String> {
        &self.0
    }
}
