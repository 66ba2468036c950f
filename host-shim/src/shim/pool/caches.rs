//! What a pool's cache events have shown, until the filters are told.

use std::collections::BTreeMap;

use serde::Serialize;
use warmpath_core::config::KvEvents;
use warmpath_core::model::ReplicaId;
use warmpath_core::model::messages::{CacheChanges, CachedPrefix, Engine, Watermarks};

use super::Pool;
use crate::engine::{Access, EventSource};
use crate::events::{CacheUpdate, Subscription, Totals};
use crate::shim::replica::Replica;

/// The ratio of bytes to tokens is that of about so many of the latest tokens…
const TEXT_MEMORY_TOKENS: f64 = 200_000.0;
/// …once there have been so many.
const MIN_TEXT_TOKENS: f64 = 256.0;

/// One replica's events, as `/state` shows them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct EventRecord {
    /// Whether the index follows the engine, and not only the belief.
    pub is_exact: bool,
    pub blocks: usize,
    #[serde(flatten)]
    pub totals: Totals,
    problem: Option<String>,
    #[serde(skip)]
    watermarks: Watermarks,
}

/// By model, the bytes of text that stores were read back into, and their tokens.
#[derive(Debug, Default)]
pub struct TextRatios(BTreeMap<String, (f64, f64)>);

impl TextRatios {
    /// Rounded, so that noise is not published.
    pub fn bytes_per_token(&self, model: &str) -> Option<f64> {
        let (bytes, tokens) = self
            .0
            .get(model)
            .filter(|(_, tokens)| *tokens >= MIN_TEXT_TOKENS)?;
        Some((bytes / tokens * 50.0).round() / 50.0)
    }

    fn add(&mut self, model: &str, (bytes, tokens): (u64, u64)) {
        let kept = TEXT_MEMORY_TOKENS / (TEXT_MEMORY_TOKENS + tokens as f64);
        let sums = self.0.entry(model.into()).or_default();
        *sums = (sums.0 * kept + bytes as f64, sums.1 * kept + tokens as f64);
    }
}

impl Pool {
    /// `None` if `replica` has no events, or none that can be told from those of its other ranks.
    pub fn subscription(&self, replica: &Replica, ca_file: Option<&str>) -> Option<Subscription> {
        let address = replica.address.filter(|_| self.uses_prefixes)?;
        let source = match (
            &replica.config.kv_events,
            replica.rank,
            &replica.profile.events[..],
        ) {
            (Some(KvEvents::Advertised(false)), ..) => return None,
            (
                Some(KvEvents::At {
                    port,
                    replay_port,
                    topic,
                }),
                rank,
                _,
            ) => EventSource::at(address.ip(), rank.unwrap_or(0), *port, *replay_port, topic),
            (_, None, [(_, only)]) => only.clone(),
            (_, rank, sources) => sources
                .iter()
                .find(|(own, _)| Some(*own) == rank)?
                .1
                .clone(),
        };
        Some(Subscription {
            source,
            rank: replica.rank,
            cleared_at: replica.cleared_at,
            access: Access::new(&replica.config, ca_file),
            address,
            model: replica
                .models()
                .or(Some(&self.config.models))?
                .first()
                .cloned()
                .unwrap_or_default(),
            is_sglang: replica.engine == Engine::Sglang,
        })
    }

    pub fn take_cache_news(&mut self, id: ReplicaId, model: &str, news: CacheUpdate) {
        let Some(replica) = self
            .replicas
            .get_mut(&id.slot)
            .filter(|replica| replica.id == id)
        else {
            return;
        };
        let (url, record) = (&replica.config.url, replica.events.get_or_insert_default());
        if news.totals.resets > 0 {
            tracing::warn!(
                "{url} has restarted or some of its cache events are lost; its part of the index starts afresh"
            );
        }
        if let Some(problem) = news.problem.as_ref().filter(|_| record.problem.is_none()) {
            tracing::warn!("cache events of {url}: {problem}");
        }
        record.totals += news.totals;
        (record.is_exact, record.blocks, record.problem) =
            (news.watermarks.is_exact, news.blocks, news.problem);
        let watermarks = Watermarks {
            generation: id.generation,
            ..news.watermarks
        };
        if std::mem::replace(&mut record.watermarks, watermarks) != watermarks {
            self.caches.watermarks.insert(id.slot.into(), watermarks);
        }
        self.caches
            .stores
            .extend(news.stores.into_iter().map(|stored| CachedPrefix {
                slot: id.slot.into(),
                ..stored
            }));
        self.text_ratios.add(model, news.text);
    }

    /// Its events are no longer followed.
    pub fn forget_events(&mut self, id: ReplicaId) {
        let replica = self
            .replicas
            .get_mut(&id.slot)
            .filter(|replica| replica.id == id);
        if let Some(record) = replica.and_then(|replica| replica.events.take()) {
            self.caches.watermarks.insert(
                id.slot.into(),
                Watermarks {
                    is_exact: false,
                    ..record.watermarks
                },
            );
        }
    }

    /// Has every watermark sent again, for a filter that is new.
    pub fn repeat_watermarks(&mut self) {
        let all = self.replicas.iter().filter_map(|(slot, replica)| {
            Some((u32::from(*slot), replica.events.as_ref()?.watermarks))
        });
        self.caches.watermarks.extend(all);
    }

    pub fn take_caches(&mut self) -> Option<CacheChanges> {
        let caches = Some(std::mem::take(&mut self.caches))
            .filter(|caches| *caches != CacheChanges::default())?;
        Some(CacheChanges {
            pool: self.config.name.clone(),
            ..caches
        })
    }
}
