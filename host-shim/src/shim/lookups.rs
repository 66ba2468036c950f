//! Asks the remote indexers about a request, after one of its replicas has tokenised it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use warmpath_control::{Control, StreamId};
use warmpath_core::config::ReplicaUrl;
use warmpath_core::model::messages::{Lookup, Matches, SourceMatch, ToFilterKind};
use warmpath_core::policy;

use super::shared::Shared;
use crate::engine::indexer::{Indexer, block_hashes};
use crate::engine::{Access, Client};
use crate::system::lock;

const TOKENIZE_TIMEOUT: Duration = Duration::from_millis(750);
/// A lookup beyond so many is a miss.
const MAX_OPEN: usize = 1024;
/// The cache of clients is emptied when it holds more.
const MAX_CLIENTS: usize = 8192;
/// What `/tokenize` needs of a request.
const PROMPT_KEYS: [&str; 8] = [
    "model",
    "messages",
    "tools",
    "prompt",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
];

pub struct Lookups {
    indexers: Mutex<HashMap<policy::Indexer, Arc<Indexer>>>,
    engines: Mutex<HashMap<SocketAddr, (Access, Arc<Client>)>>,
    open: Semaphore,
    turn: AtomicUsize,
}

impl Default for Lookups {
    fn default() -> Self {
        Self {
            indexers: Mutex::default(),
            engines: Mutex::default(),
            open: Semaphore::new(MAX_OPEN),
            turn: AtomicUsize::new(0),
        }
    }
}

/// What one lookup calls.
struct Plan {
    engine: Arc<Client>,
    page_size: usize,
    hashes_pairs: bool,
    /// By id.
    indexers: HashMap<u64, Arc<Indexer>>,
}

impl Lookups {
    /// Answers on `stream`, with a miss if need be.
    pub async fn answer(&self, shared: &Shared, stream: StreamId, pool: String, lookup: Lookup) {
        let matches = self
            .look_up(shared, &pool, &lookup)
            .await
            .unwrap_or_default();
        let request = lookup.request;
        shared.send(
            stream,
            ToFilterKind::Matches(Matches {
                pool,
                request,
                ..matches
            }),
        );
    }

    async fn look_up(&self, shared: &Shared, pool: &str, lookup: &Lookup) -> Option<Matches> {
        let _permit = self.open.try_acquire().ok()?;
        let plan = self.plan(&shared.lock(), pool, lookup.model.as_ref())?;
        let tokens = timeout(TOKENIZE_TIMEOUT, tokenize(&plan.engine, &lookup.body));
        let tokens = tokens.await.ok()??;
        let hashes = block_hashes(&tokens, plan.page_size, plan.hashes_pairs);
        let hashes = Some(hashes).filter(|hashes| !hashes.is_empty())?;
        let answers = join_all(plan.indexers.values().map(|indexer| indexer.query(&hashes))).await;

        let control = shared.lock();
        let pool = control.pool(pool)?;
        let sources = plan.indexers.keys().zip(answers).map(|(id, answer)| {
            let mut depths = HashMap::<ReplicaUrl, usize>::new();
            for found in answer.iter().flatten() {
                if let Ok(url) = found.worker_address.parse() {
                    let depth = depths.entry(url).or_default();
                    *depth = hashes
                        .len()
                        .min(found.matched_prefix_blocks as usize)
                        .max(*depth);
                }
            }
            let held = pool.replicas().filter_map(|replica| {
                let held = tokens.len() * depths.get(&replica.config.url)? / hashes.len();
                Some((u32::from(replica.id.slot), held as u32))
            });
            let (tokens, failure) = (held.collect(), answer.err().map(|code| format!("{code:?}")));
            (*id, SourceMatch { tokens, failure })
        });
        Some(Matches {
            tokens: tokens.len().try_into().ok(),
            sources: sources.collect(),
            ..Matches::default()
        })
    }

    /// The replicas that can tokenise a request for `model` take turns.
    fn plan(&self, control: &Control, pool: &str, model: Option<&String>) -> Option<Plan> {
        let (pool, ca_file) = (control.pool(pool)?, control.ca_file());
        let able = Vec::from_iter(pool.replicas().filter(|replica| {
            let models = model.zip(replica.models());
            let serves = models
                .is_none_or(|(model, all)| all.iter().any(|served| model.starts_with(served)));
            serves && replica.is_reachable() && replica.profile.page_size.is_some()
        }));
        let replica = able.get(self.turn.fetch_add(1, Ordering::Relaxed) % able.len().max(1))?;
        let (access, address) = (Access::new(&replica.config, ca_file), replica.address?);

        let (mut engines, mut known) = (lock(&self.engines), lock(&self.indexers));
        if engines.len().max(known.len()) > MAX_CLIENTS {
            (*engines, *known) = Default::default();
        }
        if engines
            .get(&address)
            .is_none_or(|(known, _)| *known != access)
        {
            let client = Client::new(&access, address).ok()?.into();
            engines.insert(address, (access, client));
        }
        let indexers = pool.indexers().iter().filter_map(|settings| {
            if !known.contains_key(settings) {
                known.insert(
                    settings.clone(),
                    Indexer::new(settings, ca_file).ok()?.into(),
                );
            }
            Some((settings.id(), known.get(settings)?.clone()))
        });
        Some(Plan {
            engine: engines.get(&address)?.1.clone(),
            page_size: replica.profile.page_size?,
            hashes_pairs: replica.profile.hashes_pairs,
            indexers: indexers.collect(),
        })
    }
}

async fn tokenize(engine: &Client, body: &[u8]) -> Option<Vec<u32>> {
    let mut body: Map<String, Value> = serde_json::from_slice(body).ok()?;
    if let Some(prompt) = ["input_ids", "text"]
        .into_iter()
        .find_map(|key| body.remove(key).filter(|prompt| !prompt.is_null()))
    {
        body.insert("prompt".into(), prompt);
    }
    if let Some(ids @ Value::Array(_)) = body.get_mut("prompt") {
        return serde_json::from_value(ids.take()).ok();
    }
    body.retain(|key, _| PROMPT_KEYS.contains(&key.as_str()));
    engine.tokenize(&body.into()).await.ok()
}
