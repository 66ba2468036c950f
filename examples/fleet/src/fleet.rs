//! Several replicas made from one template.

use std::{io, ops::Deref};

use crate::{Replica, ReplicaConfig};

/// Replicas that stop together when dropped. It dereferences to a slice of them.
#[derive(Debug)]
pub struct Fleet(Vec<Replica>);

impl Fleet {
    /// Starts `count` replicas named `<name>-0` onwards, on consecutive ports unless the port is 0.
    pub async fn start(count: usize, config: ReplicaConfig) -> io::Result<Self> {
        Self::start_each(std::iter::repeat_n(config, count)).await
    }

    /// Starts a replica for each configuration, numbered as by [`Fleet::start`].
    pub async fn start_each(configs: impl IntoIterator<Item = ReplicaConfig>) -> io::Result<Self> {
        let mut replicas = Vec::new();
        for (index, mut config) in configs.into_iter().enumerate() {
            config.name = format!("{}-{index}", config.name);
            if config.addr.port() != 0 {
                let problem = "the replicas' ports would pass 65535; start from a lower port";
                let port = u16::try_from(usize::from(config.addr.port()) + index)
                    .map_err(|_| io::Error::new(io::ErrorKind::InvalidInput, problem))?;
                config.addr.set_port(port);
            }
            replicas.push(Replica::start(config).await?);
        }
        Ok(Self(replicas))
    }

    /// Each replica's base URL.
    pub fn urls(&self) -> Vec<String> {
        self.iter().map(Replica::url).collect()
    }
}

impl Deref for Fleet {
    type Target = [Replica];

    fn deref(&self) -> &[Replica] {
        &self.0
    }
}
