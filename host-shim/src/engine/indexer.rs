//! SGLang's remote prefix indexer, and the block hashes that it goes by.

use std::error::Error;

use anyhow::Result;
use http::uri::PathAndQuery;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;
use warmpath_core::policy;

const METHOD: &str = "/kv_indexer.v1.KVIndexer/MatchExternalKvPrefix";
/// So many fit in the service's limit of 8 MiB.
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
            channel: crate::system::net::grpc_channel(&settings.endpoint, ca_file)?,
            settings: settings.clone(),
            queries: Semaphore::new(settings.max_concurrent.into()),
        })
    }

    /// An outage is a miss. Any other failure is an error.
    pub async fn query(&self, hashes: &[i64]) -> Result<Vec<Match>, Code> {
        let Ok(_turn) = self.queries.try_acquire() else {
            return Ok(Vec::new());
        };
        let mut request = tonic::Request::new(Query {
            hashes: hashes[..hashes.len().min(MAX_HASHES)].into(),
        });
        request.set_timeout(self.settings.timeout);
        let call = async {
            let mut client = tonic::client::Grpc::new(self.channel.clone());
            client.ready().await.map_err(|_| Status::unavailable(""))?;
            client
                .unary(
                    request,
                    PathAndQuery::from_static(METHOD),
                    ProstCodec::<Query, Answer>::default(),
                )
                .await
        };
        match timeout(self.settings.timeout, call).await {
            Ok(Ok(answer)) => Ok(answer.into_inner().matches),
            // A status with a source was made here, of a broken connection.
            Ok(Err(status)) if !OUTAGES.contains(&status.code()) && status.source().is_none() => {
                Err(status.code())
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// One for each page of `tokens`, or of their overlapping `pairs`. The last page may be short.
pub fn block_hashes(tokens: &[u32], page_size: usize, pairs: bool) -> Vec<i64> {
    let units = Vec::from_iter(tokens.windows(1 + usize::from(pairs)));
    let mut previous = None;
    let hash = |page: &[&[u32]]| {
        let mut hasher = previous.map_or_else(Sha256::new, Sha256::new_with_prefix);
        page.iter()
            .copied()
            .flatten()
            .for_each(|token| hasher.update(token.to_le_bytes()));
        let digest: &[u8; 32] = previous.insert(hasher.finalize().into());
        i64::from_be_bytes(std::array::from_fn(|index| digest[index]))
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
