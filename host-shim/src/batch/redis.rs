//! The Redis server of `--batch-redis`, reached as the current configuration says.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use redis::{ScriptInvocation, Value};
use warmpath_batch::store::RedisServer;
use warmpath_core::config::gate::RedisAddress;

use crate::gates::{Server, Servers, Services};
use crate::shim::ShimHandle;
use crate::system::lock;

pub struct SharedRedis {
    address: RedisAddress,
    shim: ShimHandle,
    /// Apart from the gates', so that no quota check waits behind a file.
    servers: Servers,
    /// Keeps the connection open between calls.
    current: Mutex<Option<Arc<Server>>>,
}

impl SharedRedis {
    pub fn new(address: RedisAddress, shim: ShimHandle) -> Self {
        Self {
            address,
            shim,
            servers: Servers::default(),
            current: Mutex::default(),
        }
    }

    fn server(&self) -> Option<Arc<Server>> {
        let config = self.shim.read(|control| control.config().cloned())?;
        let services = Services::of(config.pools.first()?, config.ca_file.as_deref());
        let server = self.servers.get(&self.address, &services);
        Some(lock(&self.current).insert(server).clone())
    }
}

#[async_trait]
impl RedisServer for SharedRedis {
    async fn invoke(&self, script: &ScriptInvocation<'_>) -> Result<Value, String> {
        let server = self
            .server()
            .ok_or("no filter has sent the configuration yet")?;
        let call = server.call(|mut redis| async move { script.invoke_async(&mut redis).await });
        call.await.map_err(|error| format!("{error:#}"))
    }
}
