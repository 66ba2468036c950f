//! Runs [`warmpath_batch`] beside the shim: opens its store, serves its API, and runs its jobs for as
//! long as the proxy is in service.

mod api;
mod flags;
mod host;
mod redis;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::task::JoinSet;
use warmpath_batch::Service;
use warmpath_batch::store::{Directory, RedisServer, RedisStore, Store};
use warmpath_core::config::Secret;

pub use self::api::{ApiListener, CLIENT_ADDRESS_HEADER};
pub use self::flags::{BatchArgs, StandaloneBatchArgs};
use self::host::ShimHost;
use self::redis::SharedRedis;
use crate::peers::Key;
use crate::shim::ShimHandle;
use crate::system::secret;
use crate::system::users::TrustedUsers;

const KEY_VARIABLE: &str = "WARMPATH_BATCH_KEY";

/// The running API and jobs. Dropping this stops them.
#[derive(Default)]
pub struct Batches {
    _tasks: JoinSet<()>,
}

impl Batches {
    /// Lines are sent to `url`. Does nothing unless `args` name a store.
    pub async fn start(
        args: &BatchArgs,
        shim: ShimHandle,
        url: &str,
        listener: Option<ApiListener>,
    ) -> Result<Self> {
        let max_bytes = args.batch_max_bytes.as_u64();
        let redis = args.batch_redis.clone();
        let redis =
            redis.map(|it| Arc::new(SharedRedis::new(it, shim.clone())) as Arc<dyn RedisServer>);
        let (store, key): (Arc<dyn Store>, _) = match (&args.batch_dir, redis.clone()) {
            (Some(path), _) => {
                let opened = open_directory(path, max_bytes);
                opened.with_context(|| format!("cannot use --batch-dir {}", path.display()))?
            }
            (None, Some(server)) => {
                let key = named_key().with_context(|| {
                    format!("--batch-redis needs the same {KEY_VARIABLE} on every proxy; make one with `openssl rand -hex 32`")
                })?;
                let prefix = args.batch_redis_prefix.clone();
                (
                    Arc::new(RedisStore {
                        server,
                        prefix,
                        max_bytes,
                    }),
                    key?,
                )
            }
            (None, None) => return Ok(Self::default()),
        };
        let host = Arc::new(ShimHost::new(shim.clone(), key, url));
        let service = Service::new(store, host, args.batch_concurrency.map(|it| it as usize));
        // Redis may be down, which must not keep the proxy from serving other requests.
        if args.batch_dir.is_some() {
            service.check_format().await?;
        }
        shim.update(|control| control.set_batch_key(service.mark_key()));

        let mut tasks = JoinSet::new();
        if let Some(listener) = listener {
            tasks.spawn(listener.serve(service.routes()));
        }
        tasks.spawn(while_in_service(shim.clone(), service.run_jobs()));
        if let Some(server) = redis {
            for name in &args.batch_queue {
                let consumer = service.consume(server.clone(), name.clone());
                tasks.spawn(while_in_service(shim.clone(), consumer));
            }
        }
        Ok(Self { _tasks: tasks })
    }

    /// For the commands that have no listener for clients.
    pub async fn start_standalone(args: &StandaloneBatchArgs, shim: ShimHandle) -> Result<Self> {
        let listener = args.batch_listen.map(ApiListener::bind).transpose()?;
        let url = args.url()?.unwrap_or_default();
        Self::start(&args.common, shim, url, listener).await
    }
}

/// A drain does not wait for batch lines. They run again after a restart, or on another proxy.
async fn while_in_service(shim: ShimHandle, work: impl Future) {
    shim.wait_until(|control| control.config().is_some()).await;
    tokio::select! {
        _ = work => {}
        () = shim.wait_until(|control| !control.is_in_service) => {}
    }
}

fn open_directory(path: &Path, max_bytes: u64) -> Result<(Arc<dyn Store>, Key)> {
    let directory = Directory::open(path, max_bytes)?;
    TrustedUsers::of_this_process().require_control_of(path)?;
    let key = named_key().unwrap_or_else(|| Key::in_file(&path.join("key")))?;
    Ok((Arc::new(directory), key))
}

fn named_key() -> Option<Result<Key>> {
    secret::optional(KEY_VARIABLE)?;
    Some(Key::read_as(
        &Secret::Env(KEY_VARIABLE.into()),
        KEY_VARIABLE,
    ))
}
