//! The sources of a pool's replicas: a file, DNS, Kubernetes or a controller. Each reports the
//! whole list whenever it changes, and retries for ever after a failure.

mod controller;
mod dns;
mod file;
mod kubernetes;

use std::time::Duration;

use anyhow::Result;
use warmpath_control::PoolEvent;
use warmpath_control::discovery::Update;
use warmpath_core::config::Discovery;

pub use self::controller::Controller;
pub use self::kubernetes::check_spec;

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// The settings needed to follow one pool's source.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub discovery: Discovery,
    pub pool: String,
    pub ca_file: Option<String>,
}

impl Source {
    pub async fn follow(&self, handle: &(dyn Fn(PoolEvent) + Sync)) {
        let report = &|update| handle(PoolEvent::Discovered(update));
        let until_failure = async || match (&self.discovery, self.controller()) {
            (_, Some(controller)) => controller?.follow(report).await,
            (Discovery::File(path), _) => file::follow(path.as_ref(), report).await,
            (Discovery::Dns(dns), _) => dns::follow(dns, report).await,
            (Discovery::Kubernetes(object), _) => kubernetes::follow(object, handle).await,
            _ => Ok(()),
        };
        while let Err(error) = until_failure().await {
            report(Update::Trouble(Some(format!("{error:#}"))));
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// `None` if the source is not a controller.
    pub fn controller(&self) -> Option<Result<Controller>> {
        let Discovery::Controller(config) = &self.discovery else {
            return None;
        };
        Some(Controller::new(config, &self.pool, self.ca_file.as_deref()))
    }
}
