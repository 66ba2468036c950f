//! What `check` says about a valid file.

use std::fmt::Display;

use warmpath_core::config::{Config, PoolConfig};

#[derive(Default)]
pub struct Report {
    pub lines: Vec<String>,
    pub warnings: Vec<String>,
}

impl Report {
    pub fn valid(&mut self, summary: impl Display) {
        self.lines.push(format!("valid: {summary}"));
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Adds each pool with its gates, and the configuration's warnings.
    pub fn describe(&mut self, config: &Config) {
        self.describe_with(config, |pool| match &pool.discovery {
            Some(discovery) => format!("replicas from {}", discovery.kind()),
            None => counted(pool.replicas.len(), "replica", "replicas"),
        });
    }

    /// The same, with what `summary` says in place of each pool's replicas.
    pub fn describe_with(&mut self, config: &Config, summary: impl Fn(&PoolConfig) -> String) {
        self.warnings.extend(config.warnings());
        for pool in &config.pools {
            let name = match config.pools.len() {
                1 => String::new(),
                _ => format!("pool {}, ", pool.name),
            };
            self.valid(format!(
                "{name}{}, policy {}",
                summary(pool),
                pool.policy.name()
            ));
            for check in pool.admission.gates.checks() {
                self.lines.push(format!("  {check}"));
            }
        }
        if let Some(tenants) = &config.tenants {
            self.valid(counted(tenants.iter().count(), "tenant", "tenants"));
        }
    }
}

pub fn counted(count: usize, one: &str, several: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { several })
}
