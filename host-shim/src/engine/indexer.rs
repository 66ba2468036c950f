//! The client of SGLang's remote prefix indexer, and the block hashes that the indexer uses.

use std::error::Error;

use anyhow::Result;
use prost::Message;
use ring::digest::{SHA256, digest};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::Channel;
use warmpath_core::policy;

use crate::system::net;

const METHOD: &str = "/kv_indexer.v1.KVIndexer/MatchExternalKvPrefix";
/// This many hashes fit in the service's message limit of 8 MiB.
const MAX_HASHES: usize = 1_048_574;
const OUTAGES: [Code; 5] = [
    Code::Unavailable,
    Code::DeadlineExceeded,
    Code::Cancelled,
    Code::ResourceExhausted,
    Code::OutOfRange,
];

pub struct Indexer {
    channel: Channel,
    settings: policy::Indexer,
    queries: Semaphore,
}

#[derive(Message)]
struct Query {
    #[prost(sfixed64, repeated, tag = "1")]
    hashes: Vec<i64>,
}

#[derive(Message)]
struct Answer {
    #[prost(message, repeated, tag = "1")]
    matches: Vec<Match>,
}

#[derive(Message)]
pub struct Match {
    #[prost(string, tag = "1")]
    pub worker_address: String,
    #[prost(uint32, tag = "2")]
    pub matched_prefix_blocks: u32,
}

impl Indexer {
    pub fn new(settings: &policy::Indexer, ca_file: Option<&str>) -> Result<Self> {
        Ok(Self {
            channel: net::grpc_channel(&settings.endpoint, ca_file)?,
            settings: settings.clone(),
            queries: Semaphore::new(settings.max_concurrent.into()),
        })
    }

    /// An outage counts as no match. Any other failure is an error.
    pub async fn query(&self, hashes: &[i64]) -> Result<Vec<Match>, Code> {
        let Ok(_turn) = self.queries.try_acquire() else {
            return Ok(Vec::new());
        };
        let mut request = tonic::Request::new(Query {
            hashes: hashes[..hashes.len().min(MAX_HASHES)].into(),
        });
        request.set_timeout(self.settings.timeout);
        let call = net::grpc_call(&self.channel, METHOD, request);
        match timeout(self.settings.timeout, call).await {
            Ok(Ok(Answer { matches })) => Ok(matches),
            // A status with a source comes from a broken connection, and not from the indexer.
            Ok(Err(status)) if !OUTAGES.contains(&status.code()) && status.source().is_none() => {
                Err(status.code())
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// A hash for each page of `tokens`, or of their overlapping `pairs`. The last page may be short.
pub fn block_hashes(tokens: &[u32], page_size: usize, pairs: bool) -> Vec<i64> {
    let units = Vec::from_iter(tokens.windows(1 + usize::from(pairs)));
    // Each page is hashed after the digest of the page before it.
    let mut input = Vec::new();
    let hash = |page: &[&[u32]]| {
        input.extend(
            page.iter()
                .copied()
                .flatten()
                .flat_map(|id| id.to_le_bytes()),
        );
        let digest = digest(&SHA256, &input);
        digest.as_ref().clone_into(&mut input);
        i64::from_be_bytes(std::array::from_fn(|index| input[index]))
    };
    units.chunks(page_size).map(hash).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hashes_are_sglangs() {
        let tokens = [7, 300, 70000, 42, 128_000, 9, 11, 65536, 5];
        let plain = [
            -833_562_546_983_597_260,
            5_235_534_134_963_072_243,
            -903_040_393_732_143_712,
        ];
        assert_eq!(block_hashes(&tokens, 4, false), plain);
        assert_eq!(plain[0].cast_unsigned(), 0xf46e_9747_a8f9_0b34);
        assert_eq!(
            block_hashes(&tokens, 4, true),
            [5_454_980_005_585_457_031, -2_156_361_268_673_998_196]
        );
        assert_eq!(block_hashes(&[7], 4, true), [0; 0]);
    }
}
