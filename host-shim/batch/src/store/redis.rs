//! The store that proxies share. Each call is one run of `redis.lua`, and so is atomic.

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use bytes::Bytes;
use redis::{FromRedisValue, Script, ScriptInvocation, ToRedisArgs, Value};

use super::interface::{Collection, Error, LEASE_DURATION, Lease, RECORD_BYTES, Result, Store};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("redis.lua")));

/// The longest write in one call, so that no call holds the server up.
const MAX_WRITE_BYTES: usize = 1 << 20;

/// A connection to Redis.
#[async_trait]
pub trait RedisServer: Send + Sync {
    /// Runs a script. An error holds the server's own message.
    async fn invoke(&self, script: &ScriptInvocation<'_>) -> std::result::Result<Value, String>;
}

impl dyn RedisServer {
    /// Runs a script whose keys all start with `prefix`, or are among its `arguments`.
    pub(crate) async fn call<T: FromRedisValue>(
        &self,
        script: &Script,
        prefix: &str,
        arguments: impl ToRedisArgs,
    ) -> Result<T> {
        let mut invocation = script.key(prefix);
        invocation.arg(arguments);
        match self.invoke(&invocation).await {
            Ok(value) => {
                T::from_redis_value(value).map_err(|error| Error::Invalid(error.to_string()))
            }
            Err(message) if message.contains("OOM") => Err(Error::Full),
            Err(message) => Err(Error::Unavailable(message)),
        }
    }
}

/// A store under one prefix of keys.
pub struct RedisStore {
    /// The server, which must not be a cluster.
    pub server: Arc<dyn RedisServer>,
    /// The start of every key.
    pub prefix: String,
    /// The size at which uploads are refused.
    pub max_bytes: u64,
}

impl RedisStore {
    async fn call<T: FromRedisValue>(&self, arguments: impl ToRedisArgs) -> Result<T> {
        self.server.call(&SCRIPT, &self.prefix, arguments).await
    }

    async fn call_with_lease(&self, action: &str, lease: &Lease) -> Result<bool> {
        let millis = LEASE_DURATION.as_millis() as u64;
        self.call((action, &lease.job, &lease.token, millis)).await
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn get(&self, collection: Collection, name: &str) -> Result<Option<Bytes>> {
        let record: Option<Vec<u8>> = self.call(("get", collection.name(), name)).await?;
        Ok(record.map(Bytes::from))
    }

    async fn replace(
        &self,
        collection: Collection,
        name: &str,
        old: Option<Bytes>,
        new: Bytes,
    ) -> Result<bool> {
        let (old, new) = (old.as_deref().unwrap_or_default(), &new[..]);
        self.call(("replace", collection.name(), name, old, new, RECORD_BYTES))
            .await
    }

    async fn remove(&self, collection: Collection, name: &str) -> Result<()> {
        self.call(("remove", collection.name(), name, RECORD_BYTES))
            .await
    }

    async fn list(&self, collection: Collection, prefix: &str) -> Result<Vec<String>> {
        self.call(("list", collection.name(), prefix)).await
    }

    async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Bytes> {
        let bytes: Vec<u8> = self.call(("read", name, offset, length)).await?;
        Ok(bytes.into())
    }

    async fn append(
        &self,
        name: &str,
        mut offset: u64,
        bytes: Bytes,
        lease: Option<&Lease>,
    ) -> Result<()> {
        let (job, token) = lease.map_or(("", ""), |lease| (&*lease.job, &*lease.token));
        for part in bytes.chunks(MAX_WRITE_BYTES) {
            let answer: String = self
                .call(("append", name, offset, part, job, token))
                .await?;
            match &*answer {
                "written" => offset += part.len() as u64,
                "lease lost" => return Err(Error::LeaseLost),
                _ => return Err(Error::Invalid(format!("{name} has lost its end"))),
            }
        }
        Ok(())
    }

    async fn room(&self) -> Result<u64> {
        let used: i64 = self.call("used").await?;
        Ok(self.max_bytes.saturating_sub(used.max(0) as u64))
    }

    async fn take_lease(&self, lease: &Lease) -> Result<bool> {
        self.call_with_lease("take_lease", lease).await
    }

    async fn renew_lease(&self, lease: &Lease) -> Result<()> {
        let is_held = self.call_with_lease("renew_lease", lease).await?;
        is_held.then_some(()).ok_or(Error::LeaseLost)
    }
}
