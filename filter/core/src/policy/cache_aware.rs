//! SGLang's cache-aware pick, under its names for the settings.
//!
//! The deepest holder of the prompt wins, unless one that is nearly as deep is much less pressed.
//! Queued holders are passed over while any engine is not queued.

use std::cmp::Ordering;
use std::num::NonZeroU64;
use std::time::Duration;

use serde::Deserialize;

use super::pressure::{Pressure, full_report, power_of_two};
use super::{Candidate, Pick, Policy};
use crate::model::{Request, Rng};

/// The policy `cache-aware`: the deepest holder of the prompt, unless it is pressed.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    remote = "Self",
    default,
    deny_unknown_fields,
    expecting = "a map of settings"
)]
#[cfg_attr(feature = "schema", schemars(!remote))]
pub struct CacheAware {
    /// The tokens of the prompt that a replica must hold to qualify.
    cache_affinity_min_matched_tokens: Option<u32>,
    /// The share of the prompt that a replica must hold to qualify, from 0 to 1.
    cache_affinity_min_match_ratio: Option<f64>,
    /// The fewest holders that are compared, if so many qualify.
    cache_candidate_min_workers: usize,
    /// The number of holders that are compared, as a share of the group from 0 to 1.
    cache_candidate_ratio: f64,
    /// The most holders that are compared.
    cache_candidate_max_workers: usize,
    /// A holder within so many tokens of the deepest counts as nearly as deep.
    cache_switch_margin_tokens: u32,
    /// Whether pressure may outrank depth within `cache_switch_margin_tokens`.
    pressure_guard: bool,
    /// By how many waiting uncached tokens the pressure must differ.
    pressure_abs_threshold_tokens: u64,
    /// By how much queue time it must differ instead, where engines report that.
    pressure_abs_threshold_ms: Option<f64>,
    /// By what factor the pressure must differ too, above 1.
    pressure_rel_threshold: f64,
    /// A holder with so many waiting is passed over, unless all replicas are queued.
    worker_queue_limit: Option<NonZeroU64>,
    /// A request stays with a queued holder unless some replica has fewer waiting than this.
    saturation_queue_floor: Option<u64>,
    /// SGLang's gRPC indexer, in place of the local index.
    indexer: Option<Indexer>,
}

/// A remote service that knows which engines hold which blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Indexer {
    /// Starts with `http://`, `https://` or `unix:`.
    pub endpoint: String,
    /// How long a query may take.
    #[serde(with = "humantime_serde", default = "Indexer::default_timeout")]
    #[cfg_attr(
        feature = "schema",
        schemars(with = "crate::model::settings::schema::Duration")
    )]
    pub timeout: Duration,
    /// A query beyond so many counts as a miss.
    #[serde(default = "Indexer::default_max_concurrent")]
    pub max_concurrent: u16,
}

/// Why `cache-aware` picks an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// It holds the prefix.
    CacheCandidate,
    /// It holds the prefix, and all engines are queued.
    SaturationPin,
    /// No holder qualifies, or all of them are queued.
    NoCacheCandidate,
}

impl Default for CacheAware {
    fn default() -> Self {
        Self {
            cache_affinity_min_matched_tokens: Some(1024),
            cache_affinity_min_match_ratio: None,
            cache_candidate_min_workers: 8,
            cache_candidate_ratio: 0.05,
            cache_candidate_max_workers: 32,
            cache_switch_margin_tokens: 1024,
            pressure_guard: true,
            pressure_abs_threshold_tokens: 1024,
            pressure_abs_threshold_ms: None,
            pressure_rel_threshold: 1.5,
            worker_queue_limit: None,
            saturation_queue_floor: None,
            indexer: None,
        }
    }
}

impl<'de> Deserialize<'de> for CacheAware {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let policy = Self::deserialize(deserializer)?;
        policy
            .flaw()
            .map_or(Ok(policy), |flaw| Err(serde::de::Error::custom(flaw)))
    }
}

impl Indexer {
    /// Names it on the link.
    pub fn id(&self) -> u64 {
        xxhash_rust::xxh64::xxh64(self.endpoint.as_bytes(), 0)
    }

    fn default_timeout() -> Duration {
        Duration::from_millis(100)
    }

    fn default_max_concurrent() -> u16 {
        32
    }

    fn is_valid(&self) -> bool {
        let is_socket = self
            .endpoint
            .strip_prefix("unix:")
            .is_some_and(|path| !path.is_empty());
        (is_socket || crate::model::settings::check_url("", &self.endpoint).is_ok())
            && (Duration::from_millis(1)..=Duration::from_secs(10)).contains(&self.timeout)
            && self.max_concurrent > 0
    }
}

/// A candidate, with its index.
type Entry<'a> = (usize, &'a Candidate);

impl CacheAware {
    /// The pick, and why. One that [is capped](Candidate::is_capped) fails the bucket.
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
        let holders = self.bound(pressure(&qualified), qualified, group.len());
        let (queued, unqueued): (Vec<Entry<'_>>, _) = holders
            .iter()
            .partition(|(_, engine)| self.is_queued(engine));
        let is_saturated = unqueued.is_empty()
            && self.saturation_queue_floor.is_none()
            && group.iter().all(|engine| self.is_queued(engine));
        let (evaluated, ground) = match is_saturated {
            true => (&queued, Ground::SaturationPin),
            false => (&unqueued, Ground::CacheCandidate),
        };
        if let Some(champion) = self.tournament(evaluated, pressure(evaluated)) {
            return (champion, ground);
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
        // Any holder that is left was rejected.
        if let Some((index, _)) = evaluated.iter().chain(pinned).next() {
            return (Pick(*index), ground);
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

    /// The best few, in order of rank.
    fn bound<'a>(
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
        let (index, _) = rivals.fold(first, |champion, rival| {
            let eliminates = |winner: Entry<'_>, loser: Entry<'_>| {
                is_guarded && self.is_much_more_pressed(loser.1, winner.1)
            };
            let wins = eliminates(rival, champion)
                || (!eliminates(champion, rival) && rank(&rival, &champion, pressure).is_lt());
            if wins { rival } else { champion }
        });
        Some(Pick(index))
    }

    fn is_much_more_pressed(&self, engine: &Candidate, other: &Candidate) -> bool {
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

    fn flaw(&self) -> Option<&'static str> {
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
            .map(|(_, flaw)| flaw)
    }
}

/// All tiers count alike.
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
