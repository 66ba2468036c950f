//! How close each replica is to this proxy.

use warmpath_core::config::{PoolConfig, ReplicaConfig};
use warmpath_core::model::messages::Nearness;

/// Where this proxy runs.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Locality {
    /// This proxy's node. Replicas on it go first.
    #[arg(long, value_name = "NAME", env = "WARMPATH_NODE")]
    pub node: Option<String>,
    /// This proxy's zone. Replicas in it go next.
    #[arg(long, value_name = "NAME", env = "WARMPATH_ZONE")]
    pub zone: Option<String>,
}

impl Locality {
    pub(super) fn nearness(&self, replica: &ReplicaConfig, pool: &PoolConfig) -> Nearness {
        if pool.prefer_local_node && self.node.is_some() && self.node == replica.node {
            Nearness::Node
        } else if pool.prefer_local_zone && self.zone.is_some() && self.zone == replica.zone {
            Nearness::Zone
        } else {
            Nearness::Far
        }
    }
}
