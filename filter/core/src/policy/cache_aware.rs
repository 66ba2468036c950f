//! SGLang's cache-aware policy, with SGLang's names for the settings.
//!
//! The replica with the longest cached prefix wins, unless one with nearly as long a prefix has
//! much less load. Replicas with a full queue are skipped while any engine's queue has room.

use std::cmp::Ordering;
use std::num::NonZeroU64;

use serde::Deserialize;
use smart_default::SmartDefault;

use super::indexer::Indexer;
use super::pressure::{Pressure, full_report, power_of_two};
use super::{Candidate, Pick, Policy};
use crate::model::{Request, Rng};

/// Picks the replica with the longest cached prefix, unless it has much more load than a close
/// rival.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    remote = "Self",
    default,
    deny_unknown_fields,
    expecting = "a map of settings"
)]
#[cfg_attr(feature = "schema", schemars(!remote))]
pub struct CacheAware {
    /// The fewest tokens of the prompt that a replica must have cached to count as a match.
    #[default(Some(1024))]
    cache_affinity_min_matched_tokens: Option<u32>,
    /// The share of the prompt that a replica must have cached to count as a match, from 0 to 1. By
    /// default, any share.
    cache_affinity_min_match_ratio: Option<f64>,
    /// The fewest matching replicas that are compared, from 1 to `cache_candidate_max_workers`.
    #[default(8)]
    cache_candidate_min_workers: usize,
    /// How many matching replicas are compared, as a share of the group from 0 to 1.
    #[default(0.05)]
    cache_candidate_ratio: f64,
    /// The most matching replicas that are compared.
    #[default(32)]
    cache_candidate_max_workers: usize,
    /// A match within this many tokens of the longest one may win by having less load.
    #[default(1024)]
    cache_switch_margin_tokens: u32,
    /// Whether a much lower load may outrank a longer match, within `cache_switch_margin_tokens`.
    #[default(true)]
    pressure_guard: bool,
    /// For `pressure_guard`, by how many waiting uncached tokens two loads must differ.
    #[default(1024)]
    pressure_abs_threshold_tokens: u64,
    /// For `pressure_guard`, by how many milliseconds of queue time two loads must differ. If set,
    /// it replaces `pressure_abs_threshold_tokens` for engines that report a queue time.
    pressure_abs_threshold_ms: Option<f64>,
    /// For `pressure_guard`, the factor by which two loads must also differ. It must be above 1.
    #[default(1.5)]
    pressure_rel_threshold: f64,
    /// A matching replica with this many waiting requests is skipped, unless all replicas have as
    /// many. By default there is no limit.
    worker_queue_limit: Option<NonZeroU64>,
    /// If set, a request stays with a matching replica that is at `worker_queue_limit`, unless some
    /// replica has fewer waiting requests than this. At most `worker_queue_limit`.
    saturation_queue_floor: Option<u64>,
    /// SGLang's gRPC indexer, to use in place of Warmpath's own prefix index.
    indexer: Option<Indexer>,
}

/// Why `cache-aware` picked an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// The engine has the prefix cached.
    CacheCandidate,
    /// The engine has the prefix cached, and all engines have full queues.
    SaturationPin,
    /// No engine matches, or all that match have full queues.
    NoCacheCandidate,
}

impl<'de> Deserialize<'de> for CacheAware {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let policy = Self::deserialize(deserializer)?;
        policy
            .first_error()
            .map_or(Ok(policy), |error| Err(serde::de::Error::custom(error)))
    }
}

/// A candidate, with its index.
type Entry<'a> = (usize, &'a Candidate);

impl CacheAware {
    /// The pick, and its reason. A [capped](Candidate::is_capped) pick sends the request to the
    /// next bucket.
    pub fn choose(&self, request: &Request, group: &[Candidate], rng: &mut Rng) -> (Pick, Ground) {
        let pressure = |set: &[Entry<'_>]| {
            Pressure::among(request.stage, set.iter().map(|(_, engine)| *engine))
        };
        let qualified = Vec::from_iter(
            group
                .iter()
                .enumerate()
                .filter(|(_, engine)| self.qualifies(request, engine)),
        );
        let holders = self.shortlist(pressure(&qualified), qualified, group.len());
        let (queued, unqueued): (Vec<Entry<'_>>, _) = holders
            .iter()
            .partition(|(_, engine)| self.is_queued(engine));
        let is_saturated = unqueued.is_empty()
            && self.saturation_queue_floor.is_none()
            && group.iter().all(|engine| self.is_queued(engine));
        let (evaluated, reason) = match is_saturated {
            true => (&queued, Ground::SaturationPin),
            false => (&unqueued, Ground::CacheCandidate),
        };
        if let Some(best) = self.tournament(evaluated, pressure(evaluated)) {
            return (best, reason);
        }

        let is_below = |floor| {
            group
                .iter()
                .any(|engine| engine.report.is_some_and(|report| report.waiting < floor))
        };
        let pinned = match self.saturation_queue_floor {
            Some(floor) if !is_below(floor) => &queued[..],
            _ => &[],
        };
        let by_pressure = pressure(pinned);
        let least =
            admitted(pinned).min_by(|a, b| by_pressure.compare(a.1, b.1).then(a.0.cmp(&b.0)));
        if let Some((index, _)) = least {
            return (Pick(index), Ground::SaturationPin);
        }
        // Any match that is left is capped. Picking it fails this bucket.
        if let Some((index, _)) = evaluated.iter().chain(pinned).next() {
            return (Pick(*index), reason);
        }

        let any_is_free = group.iter().any(|engine| !self.is_queued(engine));
        let free = Vec::from_iter(
            group
                .iter()
                .enumerate()
                .filter(|(_, engine)| !any_is_free || !self.is_queued(engine)),
        );
        let Pick(drawn) =
            power_of_two(request.stage, free.len(), |nth| Some(free.get(nth)?.1), rng);
        (
            Pick(free.get(drawn).map_or(0, |(index, _)| *index)),
            Ground::NoCacheCandidate,
        )
    }

    fn qualifies(&self, request: &Request, engine: &Candidate) -> bool {
        let matched = matched(engine);
        matched >= self.cache_affinity_min_matched_tokens.unwrap_or(0).max(1)
            && f64::from(matched)
                >= self.cache_affinity_min_match_ratio.unwrap_or(0.0) * f64::from(request.tokens)
    }

    /// The best few matches, in order of rank.
    fn shortlist<'a>(
        &self,
        pressure: Pressure,
        mut qualified: Vec<Entry<'a>>,
        group_size: usize,
    ) -> Vec<Entry<'a>> {
        let share = (self.cache_candidate_ratio * group_size as f64).ceil() as usize;
        let best = std::iter::from_fn(|| {
            let (place, _) = qualified
                .iter()
                .enumerate()
                .min_by(|(_, a), (_, b)| rank(a, b, pressure))?;
            Some(qualified.remove(place))
        });
        best.take(
            share
                .max(self.cache_candidate_min_workers)
                .min(self.cache_candidate_max_workers),
        )
        .collect()
    }

    fn is_queued(&self, engine: &Candidate) -> bool {
        self.worker_queue_limit
            .zip(engine.report)
            .is_some_and(|(limit, report)| report.waiting >= limit.get())
    }

    fn tournament(&self, evaluated: &[Entry<'_>], pressure: Pressure) -> Option<Pick> {
        let first = admitted(evaluated).next()?;
        let least = matched(first.1).saturating_sub(self.cache_switch_margin_tokens);
        let is_guarded = self.pressure_guard && pressure.all_report;
        let rivals = admitted(evaluated).filter(|(_, engine)| matched(engine) >= least);
        let (index, _) = rivals.fold(first, |best, rival| {
            let eliminates = |winner: Entry<'_>, loser: Entry<'_>| {
                is_guarded && self.has_much_more_load(loser.1, winner.1)
            };
            let wins = eliminates(rival, best)
                || (!eliminates(best, rival) && rank(&rival, &best, pressure).is_lt());
            if wins { rival } else { best }
        });
        Some(Pick(index))
    }

    fn has_much_more_load(&self, engine: &Candidate, other: &Candidate) -> bool {
        full_report(engine)
            .zip(full_report(other))
            .is_some_and(|((_, engine), (_, other))| {
                let (load, other_load, threshold) = match (
                    engine.queue_millis,
                    other.queue_millis,
                    self.pressure_abs_threshold_ms,
                ) {
                    (Some(millis), Some(other_millis), Some(threshold)) => {
                        (millis, other_millis, threshold)
                    }
                    _ => (
                        engine.waiting_uncached_tokens as f64,
                        other.waiting_uncached_tokens as f64,
                        self.pressure_abs_threshold_tokens as f64,
                    ),
                };
                load - other_load > threshold && load > other_load * self.pressure_rel_threshold
            })
    }

    fn first_error(&self) -> Option<&'static str> {
        let is_share = |share: &f64| (0.0..=1.0).contains(share);
        let limit = self.worker_queue_limit.map(NonZeroU64::get);
        #[rustfmt::skip]
        let rules = [
            (self.cache_affinity_min_match_ratio.iter().all(is_share), "cache_affinity_min_match_ratio must be from 0 to 1"),
            (is_share(&self.cache_candidate_ratio), "cache_candidate_ratio must be from 0 to 1"),
            ((1..=self.cache_candidate_max_workers).contains(&self.cache_candidate_min_workers), "cache_candidate_min_workers must be from 1 to cache_candidate_max_workers"),
            (self.pressure_abs_threshold_ms.is_none_or(|millis| millis >= 0.0), "pressure_abs_threshold_ms must be 0 or more"),
            (self.pressure_rel_threshold > 1.0, "pressure_rel_threshold must be above 1"),
            (self.saturation_queue_floor <= limit, "saturation_queue_floor needs a worker_queue_limit that is no lower"),
            (self.indexer.iter().all(Indexer::is_valid), "indexer needs an endpoint that starts with http://, https:// or unix:, a timeout from 1ms to 10s, and a max_concurrent above 0"),
        ];
        rules
            .into_iter()
            .find(|(holds, _)| !holds)
            .map(|(_, error)| error)
    }
}

/// The cached tokens in all tiers together.
fn matched(engine: &Candidate) -> u32 {
    engine.cached_tokens + engine.host_tokens + engine.disk_tokens
}

fn rank(a: &Entry<'_>, b: &Entry<'_>, pressure: Pressure) -> Ordering {
    matched(b.1)
        .cmp(&matched(a.1))
        .then(pressure.compare(a.1, b.1))
        .then(a.0.cmp(&b.0))
}

fn admitted<'a>(set: &[Entry<'a>]) -> impl Iterator<Item = Entry<'a>> {
    set.iter().copied().filter(|(_, engine)| !engine.is_capped)
}

impl Policy for CacheAware {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        self.choose(request, candidates, rng).0
    }

    fn goes_by_reports(&self) -> bool {
        true
    }

    fn serves_decode(&self) -> bool {
        false
    }

    fn indexer(&self) -> Option<&Indexer> {
        self.indexer.as_ref()
    }
}
