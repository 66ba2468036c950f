//! A request's way to the remote indexers: tokenised by one of its replicas, hashed, and asked about.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use warmpath_core::config::ReplicaUrl;
use warmpath_core::model::messages::{Lookup, Matches, SourceMatch, ToFilterKind};
use warmpath_core::policy;

use super::Shared;
use super::replica::Contact;
use crate::engine::indexer::{Indexer, block_hashes};
use crate::engine::{Access, Client};

const TOKENIZE_TIMEOUT: Duration = Duration::from_millis(750);
/// A lookup beyond so many is a miss.
const MAX_OPEN: usize = 1024;
/// The clients are made anew when there are more.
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

/// What one lookup needs of the state.
struct Means {
    engine: Arc<Client>,
    /// The page size, and whether pairs are hashed.
    hashing: (usize, bool),
    /// By id.
    indexers: HashMap<u64, Arc<Indexer>>,
}

/// Answers on `stream`, with a miss if need be.
pub async fn answer(shared: Arc<Shared>, stream: u64, pool: String, lookup: Lookup) {
    let request = lookup.request;
    let matches = look_up(&shared, &pool, lookup).await.unwrap_or_default();
    shared.post(vec![(
        stream,
        ToFilterKind::Matches(Matches {
            pool,
            request,
            ..matches
        }),
    )]);
}

async fn look_up(shared: &Shared, pool: &str, lookup: Lookup) -> Option<Matches> {
    let _turn = shared.lookups.open.try_acquire().ok()?;
    let Means {
        engine,
        hashing: (page_size, pairs),
        indexers,
    } = means(shared, pool, lookup.model.as_ref())?;
    let tokens = timeout(TOKENIZE_TIMEOUT, tokenize(&engine, &lookup.body))
        .await
        .ok()??;
    let hashes =
        Some(block_hashes(&tokens, page_size, pairs)).filter(|hashes| !hashes.is_empty())?;
    let answers = join_all(indexers.values().map(|indexer| indexer.query(&hashes))).await;

    let state = shared.state();
    let replicas = &state.pools.get(pool)?.replicas;
    let sources = indexers.keys().zip(answers).map(|(id, answer)| {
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
        let held = replicas.iter().filter_map(|(slot, replica)| {
            Some((
                u32::from(*slot),
                (tokens.len() * depths.get(&replica.config.url)? / hashes.len()) as u32,
            ))
        });
        (
            *id,
            SourceMatch {
                tokens: held.collect(),
                failure: answer.err().map(|code| format!("{code:?}")),
            },
        )
    });
    Some(Matches {
        tokens: tokens.len().try_into().ok(),
        sources: sources.collect(),
        ..Matches::default()
    })
}

fn means(shared: &Shared, pool: &str, model: Option<&String>) -> Option<Means> {
    let (state, lookups) = (shared.state(), &shared.lookups);
    let pool = state.pools.get(pool)?;
    let able = pool.replicas.values().filter(|replica| {
        let serves = model
            .zip(replica.models())
            .is_none_or(|(model, models)| models.iter().any(|served| model.starts_with(served)));
        serves && replica.contact == Contact::Reachable && replica.profile.page_size.is_some()
    });
    let able = Vec::from_iter(able);
    let replica = able.get(lookups.turn.fetch_add(1, Ordering::Relaxed) % able.len().max(1))?;
    let (access, address) = (
        Access::new(&replica.config, state.ca_file()),
        replica.address?,
    );

    let mut engines = crate::system::lock(&lookups.engines);
    if engines.len() > MAX_CLIENTS {
        engines.clear();
    }
    if engines
        .get(&address)
        .is_none_or(|(known, _)| *known != access)
    {
        engines.insert(
            address,
            (access.clone(), Client::new(&access, address).ok()?.into()),
        );
    }
    let mut known = crate::system::lock(&lookups.indexers);
    if known.len() > MAX_CLIENTS {
        known.clear();
    }
    let indexers = pool.indexers.iter().filter_map(|settings| {
        if !known.contains_key(settings) {
            known.insert(
                settings.clone(),
                Indexer::new(settings, state.ca_file()).ok()?.into(),
            );
        }
        Some((settings.id(), known.get(settings)?.clone()))
    });
    Some(Means {
        engine: engines.get(&address)?.1.clone(),
        hashing: (replica.profile.page_size?, replica.profile.hashes_pairs),
        indexers: indexers.collect(),
    })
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
