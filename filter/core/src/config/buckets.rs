//! Buckets split a pool by the size of a request, and groups split a bucket by stage.
//!
//! A request tries the buckets that it fits, in order. Each has one plain group, or a prefill and a
//! decode group, with its own engines, policy and caps.

use std::num::NonZeroU64;

use serde::Deserialize;

#[cfg(feature = "schema")]
use crate::config::schema;
use crate::config::{ConfigError, Settings, require, require_name};
use crate::model::messages::{LoadReport, Member};
use crate::model::{Headers, Refusal, Request, Stage};
use crate::policy::PolicyChoice;

/// The most buckets in a pool.
pub const MAX_BUCKETS: usize = 64;

const TTFT_HEADER: &str = "x-sgl-ttft-slo-ms";
const TPS_HEADER: &str = "x-sgl-tps-slo";

/// A pool's buckets. One that declares none has a single bucket, which takes every request.
#[derive(Clone, Debug, PartialEq)]
pub struct Buckets {
    buckets: Vec<Bucket>,
    is_declared: bool,
    ttft: SloMode,
    tps: SloMode,
}

/// The engines for one size of request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bucket {
    /// Unique within its pool.
    pub id: String,
    /// The group that runs whole requests, if it has one.
    pub plain: Option<Group>,
    /// Its prefill and decode groups, if it has those.
    pub staged: Option<[Group; 2]>,
    rank: i64,
    min_input_tokens: u64,
    max_input_tokens: u64,
    max_context_tokens: u64,
    ttft_ms: Option<u64>,
    tokens_per_second: Option<f64>,
}

/// Some engines, and the way that one of them is picked.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Group {
    /// What they do.
    pub stage: Stage,
    /// What picks among them.
    pub policy: PolicyChoice,
    /// When one of them takes no more.
    pub caps: Caps,
    /// Ids or URLs. `None` is all that can run the stage.
    engines: Option<Vec<String>>,
}

/// Limits on an engine's load. One that is unknown passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Caps {
    /// An engine that reports so many running requests takes no more.
    max_running_requests: Option<NonZeroU64>,
    /// An engine that reports so many waiting requests takes no more.
    max_waiting_requests: Option<NonZeroU64>,
    /// An engine with so many tokens of KV cache takes no more. It needs SGLang's `/v1/loads`.
    max_kv_tokens: Option<NonZeroU64>,
    /// An engine with so many tokens to prefill takes no more. It needs SGLang's `/v1/loads`.
    max_pending_prefill_tokens: Option<NonZeroU64>,
    /// An engine with so many of this proxy's requests in flight takes no more.
    max_inflight_requests: Option<NonZeroU64>,
}

/// What a header's target does to the order of buckets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", schemars(transform = schema::add_slo_aliases))]
pub(crate) enum SloMode {
    /// The header is ignored.
    #[default]
    #[serde(alias = "Disabled")]
    Disabled,
    /// The buckets that meet the target go first.
    #[serde(alias = "SloFirst")]
    SloFirst,
    /// The buckets that meet the target go last, and are kept for others.
    #[serde(alias = "BestEffort")]
    BestEffort,
}

/// The targets that a request's headers set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slo {
    ttft_ms: Option<u64>,
    tokens_per_second: Option<f64>,
}

impl Buckets {
    pub(crate) fn new(
        written: &[Written],
        pool: (&PolicyChoice, Caps),
        [ttft, tps]: [SloMode; 2],
    ) -> Result<Self, ConfigError> {
        require(
            written.len() <= MAX_BUCKETS,
            "buckets",
            "must be at most 64",
        )?;
        let mut buckets: Vec<Bucket> = Vec::new();
        for (index, written) in written.iter().enumerate() {
            let bucket = Bucket::read(written, pool).and_then(|bucket| {
                require(buckets.iter().all(|other| other.id != bucket.id), "id", "is that of another bucket")?;
                let is_alike = |other: &Bucket| other.plain.is_some() == bucket.plain.is_some();
                let cure = "a pool cannot mix plain buckets with those of prefill and decode; use two pools";
                require(buckets.iter().all(is_alike), "plain", cure).map(|()| bucket)
            });
            buckets.push(bucket.map_err(|error| error.under(&format!("buckets[{index}]")))?);
        }
        if written.is_empty() {
            let group = |stage| WrittenGroup::default().read(stage, pool);
            buckets.push(Bucket {
                plain: Some(group(Stage::Plain)?),
                staged: Some([group(Stage::Prefill)?, group(Stage::Decode)?]),
                ..Bucket::sized(&Written::default())
            });
        }
        Ok(Self {
            buckets,
            is_declared: !written.is_empty(),
            ttft,
            tps,
        })
    }

    /// As they were written.
    pub fn all(&self) -> &[Bucket] {
        &self.buckets
    }

    /// Whether the document has any.
    pub fn is_declared(&self) -> bool {
        self.is_declared
    }

    /// Those of all buckets.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.buckets.iter().flat_map(Bucket::groups)
    }

    /// Reads the headers that are enabled.
    pub fn slo(&self, headers: Headers<'_>) -> Result<Slo, Refusal> {
        fn read<T: std::str::FromStr>(
            headers: Headers<'_>,
            name: &'static str,
            mode: SloMode,
            is_valid: fn(&T) -> bool,
        ) -> Result<Option<T>, Refusal> {
            let value = (mode != SloMode::Disabled).then(|| headers(name)).flatten();
            let parse = |value: Vec<u8>| {
                str::from_utf8(&value)
                    .ok()?
                    .trim()
                    .parse()
                    .ok()
                    .filter(is_valid)
            };
            value
                .map(|value| parse(value).ok_or(Refusal::InvalidSlo(name)))
                .transpose()
        }
        Ok(Slo {
            ttft_ms: read(headers, TTFT_HEADER, self.ttft, |millis| *millis > 0)?,
            tokens_per_second: read(headers, TPS_HEADER, self.tps, |rate: &f64| {
                rate.is_finite() && *rate > 0.0
            })?,
        })
    }

    /// The indices of those that `request` fits, in the order in which it tries them.
    pub fn order(&self, request: &Request, slo: Slo) -> Vec<usize> {
        let input = u64::from(request.tokens.max(1));
        let peak = input + u64::from(request.max_tokens.unwrap_or(0));
        let fitting = self.buckets.iter().enumerate().filter(|(_, bucket)| {
            (bucket.min_input_tokens..=bucket.max_input_tokens).contains(&input)
                && peak <= bucket.max_context_tokens
        });
        let mut fitting = Vec::from_iter(fitting);
        fitting.sort_by_key(|(_, bucket)| {
            let is_quick = |target| {
                bucket
                    .ttft_ms
                    .is_some_and(|estimate| (1..=target).contains(&estimate))
            };
            let is_fast = |target| {
                bucket
                    .tokens_per_second
                    .is_some_and(|estimate| estimate >= target)
            };
            let penalty = self.ttft.penalty(slo.ttft_ms.map(is_quick))
                + self.tps.penalty(slo.tokens_per_second.map(is_fast));
            (
                penalty,
                bucket.max_input_tokens.min(bucket.max_context_tokens),
                bucket.rank,
                &bucket.id,
            )
        });
        fitting.into_iter().map(|(index, _)| index).collect()
    }
}

impl SloMode {
    fn penalty(self, meets_target: Option<bool>) -> u8 {
        matches!(
            (self, meets_target),
            (Self::SloFirst, Some(false)) | (Self::BestEffort, Some(true))
        )
        .into()
    }
}

impl Bucket {
    /// The one to three that it has.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.plain.iter().chain(self.staged.iter().flatten())
    }

    fn sized(written: &Written) -> Self {
        Self {
            id: written.id.clone(),
            plain: None,
            staged: None,
            rank: written.rank,
            min_input_tokens: written.min_input_tokens,
            max_input_tokens: written.max_input_tokens.unwrap_or(u64::MAX),
            max_context_tokens: written.max_context_tokens.unwrap_or(u64::MAX),
            ttft_ms: written.ttft_ms,
            tokens_per_second: written.tokens_per_second,
        }
    }

    fn read(written: &Written, pool: (&PolicyChoice, Caps)) -> Result<Self, ConfigError> {
        let mut bucket = Self::sized(written);
        require_name("id", &bucket.id)?;
        let most = bucket.max_input_tokens.min(bucket.max_context_tokens);
        require(
            bucket.min_input_tokens.max(1) <= most,
            "min_input_tokens",
            "leaves no prompt that fits",
        )?;
        let read = |group: &WrittenGroup, stage: Stage| {
            group
                .read(stage, pool)
                .map_err(|error| error.under(stage.name()))
        };
        match (&written.plain, &written.prefill, &written.decode) {
            (Some(plain), None, None) => bucket.plain = Some(read(plain, Stage::Plain)?),
            (None, Some(prefill), Some(decode)) => {
                bucket.staged =
                    Some([read(prefill, Stage::Prefill)?, read(decode, Stage::Decode)?]);
            }
            _ => {
                return Err(ConfigError::at(
                    "plain",
                    "give either this group, or both `prefill` and `decode`",
                ));
            }
        }
        Ok(bucket)
    }
}

impl Group {
    /// Whether `member` belongs to it.
    pub fn has(&self, member: &Member) -> bool {
        let is_named = |name: &String| *name == member.name || *name == member.url;
        member.runs(self.stage)
            && self
                .engines
                .as_ref()
                .is_none_or(|names| names.iter().any(is_named))
    }
}

impl Caps {
    /// Whether an engine with this `report`, and so many of this proxy's requests, takes no more.
    pub fn is_reached(&self, report: Option<&LoadReport>, in_flight: u32) -> bool {
        let full = report.and_then(|report| report.full);
        let loads = [
            (
                self.max_running_requests,
                report.map(|report| report.running),
            ),
            (
                self.max_waiting_requests,
                report.map(|report| report.waiting),
            ),
            (self.max_kv_tokens, full.map(|full| full.total_tokens)),
            (
                self.max_pending_prefill_tokens,
                full.map(|full| full.waiting_uncached_tokens),
            ),
            (self.max_inflight_requests, Some(in_flight.into())),
        ];
        loads
            .into_iter()
            .any(|(cap, load)| cap.zip(load).is_some_and(|(cap, load)| load >= cap.get()))
    }
}

/// The engines for one size of request, as written.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a map of a bucket's settings"
)]
#[cfg_attr(feature = "schema", schemars(rename = "Bucket", extend("required" = ["id"])))]
pub(crate) struct Written {
    /// Its name, unique within the pool.
    id: String,
    /// The lower goes first, among buckets of one size.
    rank: i64,
    /// The shortest prompt that it takes, in estimated tokens.
    min_input_tokens: u64,
    /// The longest prompt that it takes, in estimated tokens.
    max_input_tokens: Option<u64>,
    /// The most tokens for a prompt and its maximum output together.
    max_context_tokens: Option<u64>,
    /// The time to the first token that it promises, for `ttft_slo`.
    ttft_ms: Option<u64>,
    /// The speed of output that it promises, for `tps_slo`.
    tokens_per_second: Option<f64>,
    /// The group that runs whole requests. Give this, or both `prefill` and `decode`.
    plain: Option<WrittenGroup>,
    /// The group that runs prompts.
    prefill: Option<WrittenGroup>,
    /// The group that runs answers.
    decode: Option<WrittenGroup>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a map of a group's settings"
)]
#[cfg_attr(feature = "schema", schemars(rename = "Group", transform = schema::check_policy_params))]
struct WrittenGroup {
    /// Its replicas, by id or URL. By default, all that can run the stage.
    engines: Option<Vec<String>>,
    /// What picks among them, in place of the pool's policy.
    #[cfg_attr(feature = "schema", schemars(with = "Option<PolicyChoice>"))]
    policy: Option<String>,
    /// The settings of the policy.
    policy_params: Option<Settings>,
    /// Caps on each engine's load, in place of the pool's.
    admission: Option<Caps>,
}

impl WrittenGroup {
    /// What it leaves out is the pool's.
    fn read(
        &self,
        stage: Stage,
        (pool_policy, caps): (&PolicyChoice, Caps),
    ) -> Result<Group, ConfigError> {
        let suits =
            |policy: &PolicyChoice| stage != Stage::Decode || policy.build().serves_decode();
        let policy = match (self.policy.as_deref(), self.policy_params.clone()) {
            (None, None) if suits(pool_policy) => pool_policy.clone(),
            (None, None) => PolicyChoice::new("power-of-two", Settings::new())?,
            (name, params) => PolicyChoice::new(
                name.unwrap_or(pool_policy.name()),
                params.unwrap_or_default(),
            )?,
        };
        require(
            suits(&policy),
            "policy",
            "goes by the prefix cache, which a decode group does not use",
        )?;
        let normalise = |name: &String| {
            let url = name.parse::<crate::config::ReplicaUrl>();
            url.map_or_else(|_| name.clone(), |url| url.to_string())
        };
        Ok(Group {
            stage,
            policy,
            caps: self.admission.unwrap_or(caps),
            engines: self
                .engines
                .as_ref()
                .map(|names| names.iter().map(normalise).collect()),
        })
    }
}
