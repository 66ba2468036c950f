//! The flags for batch jobs.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use warmpath_core::config::gate::RedisAddress;

use crate::system::net;

/// The group of the flags that each name a store, and so turn batch jobs on.
const STORE: &str = "batch_store";

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct BatchArgs {
    /// Serve OpenAI's Files and Batch APIs, and keep their prompts and results in this directory.
    #[arg(long, value_name = "DIR", group = STORE)]
    pub(super) batch_dir: Option<PathBuf>,
    /// The same, but in a Redis server that several proxies share. Each needs the same secret in
    /// WARMPATH_BATCH_KEY, and logs in as the configuration's `redis` says.
    #[arg(long, value_name = "HOST:PORT", group = STORE)]
    pub(super) batch_redis: Option<RedisAddress>,
    /// The prefix of the batch store's keys in Redis. Fleets that share a server each need their own.
    #[arg(long, value_name = "TEXT", default_value = "warmpath:batch:")]
    pub(super) batch_redis_prefix: String,
    /// Also run the requests in this sorted set of llm-d-async, such as request-sortedset, on the
    /// server of --batch-redis. Can be repeated.
    #[arg(
        long,
        value_name = "NAME",
        requires = "batch_redis",
        conflicts_with = "batch_dir"
    )]
    pub(super) batch_queue: Vec<String>,
    /// The size of the batch store at which uploads and new batches are refused.
    #[arg(long, value_name = "SIZE", default_value = "20GiB", requires = STORE)]
    pub(super) batch_max_bytes: ByteSize,
    /// The most batch requests that are open at once, running or waiting, from 1 to 65,536
    /// [default: 64 for each replica, up to 4,096]
    #[arg(long, value_name = "N", requires = STORE, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub(super) batch_concurrency: Option<u32>,
}

impl BatchArgs {
    pub fn has_store(&self) -> bool {
        self.batch_dir.is_some() || self.batch_redis.is_some()
    }
}

/// The flags of a command that runs beside someone else's Envoy or gateway.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct StandaloneBatchArgs {
    #[command(flatten)]
    pub(super) common: BatchArgs,
    /// The address of the Files and Batch APIs. Route /v1/files and /v1/batches to it.
    #[arg(long, value_name = "HOST:PORT", requires = STORE, value_parser = net::parse_address)]
    pub(super) batch_listen: Option<SocketAddr>,
    /// Where batch lines are sent: the URL at which clients reach this fleet, without /v1. A batch
    /// store needs it.
    #[arg(long, value_name = "URL", requires = STORE)]
    batch_url: Option<reqwest::Url>,
}

impl StandaloneBatchArgs {
    /// `None` without a store.
    pub(super) fn url(&self) -> Result<Option<&str>> {
        let is_http = |url: &&reqwest::Url| matches!(url.scheme(), "http" | "https");
        let url = self.batch_url.as_ref().filter(is_http);
        ensure!(
            url.is_some() == self.common.has_store(),
            "batch jobs need --batch-url, the URL at which clients reach this fleet, such as http://gateway:80"
        );
        Ok(url.map(|url| url.as_str().trim_end_matches('/').trim_end_matches("/v1")))
    }
}
