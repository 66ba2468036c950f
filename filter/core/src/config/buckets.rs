//! Buckets split a pool by the size of a request, and groups split a bucket by stage.
//!
//! A request tries the buckets that it fits, in order. Each has one plain group, or a prefill and a
//! decode group, with its own engines, policy and caps.

use std::num::NonZeroU64;

use serde::Deserialize;
use smart_default::SmartDefault;

use super::checks::require_name;
use super::dynamo::{BusyThreshold, StageSettings};
use super::replica::ReplicaUrl;
use crate::model::messages::{FullLoad, LoadReport, Member};
use crate::model::settings::{ConfigError, Settings, require, within};
use crate::model::{Candidate, Headers, LatencyTargets, Refusal, Request, Stage};
use crate::policy::PolicyChoice;

/// The most buckets in a pool.
pub const MAX_BUCKETS: usize = 64;

const TTFT_HEADER: &str = "x-sgl-ttft-slo-ms";
const TPS_HEADER: &str = "x-sgl-tps-slo";

/// A pool's buckets. A pool that declares none has a single bucket, which takes every request.
#[derive(Clone, Debug, Default, PartialEq)]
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
    /// The bucket's name, unique within its pool.
    pub id: String,
    /// The group that runs whole requests, if there is one.
    pub plain: Option<Group>,
    /// The prefill and decode groups, if there are any.
    pub staged: Option<[Group; 2]>,
    rank: i64,
    min_input_tokens: u64,
    max_input_tokens: u64,
    max_context_tokens: u64,
    ttft_ms: Option<u64>,
    tokens_per_second: Option<f64>,
}

/// A set of engines, and the policy that picks among them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Group {
    /// The stage that the engines run.
    pub stage: Stage,
    /// The policy that picks among the engines.
    pub policy: PolicyChoice,
    /// The load at which an engine takes no more requests.
    pub caps: Caps,
    /// Ids or URLs. `None` means all engines that can run the stage.
    engines: Option<Vec<String>>,
}

/// Caps on an engine's load. A cap on a figure that the engine does not report has no effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Caps {
    /// An engine that reports this many running requests gets no more.
    max_running_requests: Option<NonZeroU64>,
    /// An engine that reports this many waiting requests gets no more.
    max_waiting_requests: Option<NonZeroU64>,
    /// An engine with this many tokens of KV cache in use gets no more requests. It needs SGLang's
    /// `/v1/loads`.
    max_kv_tokens: Option<NonZeroU64>,
    /// An engine with this many tokens waiting for prefill gets no more requests. It needs SGLang's
    /// `/v1/loads`.
    max_pending_prefill_tokens: Option<NonZeroU64>,
    /// An engine with this many of this proxy's requests in flight gets no more.
    max_inflight_requests: Option<NonZeroU64>,
    /// From the policy file.
    #[serde(skip)]
    busy: BusyThreshold,
}

/// How the target in a request's header changes the order in which buckets are tried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", schemars(transform = add_slo_aliases))]
enum SloMode {
    /// The header is ignored.
    #[default]
    #[serde(alias = "Disabled")]
    Disabled,
    /// The buckets that meet the target are tried first.
    #[serde(alias = "SloFirst")]
    SloFirst,
    /// The buckets that meet the target are tried last, to keep them free for other requests.
    #[serde(alias = "BestEffort")]
    BestEffort,
}

/// The targets that a request's headers set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slo {
    ttft_ms: Option<u64>,
    tokens_per_second: Option<f64>,
}

impl Slo {
    /// Takes llm-d's `targets` where SGLang's headers have set none.
    pub(crate) fn or(self, targets: LatencyTargets) -> Self {
        let rate = |millis| 1000.0 / f64::from(millis);
        Self {
            ttft_ms: self.ttft_ms.or(targets.first_token_millis.map(u64::from)),
            tokens_per_second: (self.tokens_per_second).or(targets.per_token_millis.map(rate)),
        }
    }
}

impl Buckets {
    /// The buckets, in the order of the document.
    pub fn all(&self) -> &[Bucket] {
        &self.buckets
    }

    /// Whether the document declares any buckets.
    pub fn is_declared(&self) -> bool {
        self.is_declared
    }

    /// The groups of all buckets.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.buckets.iter().flat_map(Bucket::groups)
    }

    /// Reads the targets from the headers that are enabled.
    pub fn slo(&self, headers: Headers<'_>) -> Result<Slo, Refusal> {
        fn read<T: std::str::FromStr>(
            headers: Headers<'_>,
            name: &'static str,
            mode: SloMode,
            is_valid: fn(&T) -> bool,
        ) -> Result<Option<T>, Refusal> {
            let value = (mode != SloMode::Disabled).then(|| headers(name)).flatten();
            let Some(value) = value else { return Ok(None) };
            let parsed = String::from_utf8_lossy(&value).trim().parse().ok();
            parsed
                .filter(is_valid)
                .map(Some)
                .ok_or(Refusal::InvalidSlo(name))
        }
        Ok(Slo {
            ttft_ms: read(headers, TTFT_HEADER, self.ttft, |millis| *millis > 0)?,
            tokens_per_second: read(headers, TPS_HEADER, self.tps, |rate: &f64| {
                rate.is_finite() && *rate > 0.0
            })?,
        })
    }

    /// The indices of the buckets that `request` fits, in the order in which to try them.
    pub fn order(&self, request: &Request, slo: Slo) -> Vec<usize> {
        let input = u64::from(request.tokens.max(1));
        let peak = input + u64::from(request.max_tokens.unwrap_or(0));
        let fitting = self.buckets.iter().enumerate().filter(|(_, bucket)| {
            (bucket.min_input_tokens..=bucket.max_input_tokens).contains(&input)
                && peak <= bucket.max_context_tokens
        });
        let mut fitting = Vec::from_iter(fitting);
        // Ids are unique, so no two keys are equal.
        fitting.sort_unstable_by_key(|&(_, bucket)| {
            let is_quick = |target| bucket.ttft_ms.is_some_and(|ms| (1..=target).contains(&ms));
            let is_fast = |target| bucket.tokens_per_second >= Some(target);
            let penalty = self.ttft.penalty(slo.ttft_ms.map(is_quick))
                + self.tps.penalty(slo.tokens_per_second.map(is_fast));
            let size = bucket.max_input_tokens.min(bucket.max_context_tokens);
            (penalty, size, bucket.rank, &bucket.id)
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
    /// The bucket's one to three groups.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.plain.iter().chain(self.staged.iter().flatten())
    }
}

impl Group {
    /// Whether `member` belongs to the group.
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
    /// Whether `candidate`, whose engine has made this `report`, is at a cap.
    pub fn is_reached(&self, report: Option<&LoadReport>, candidate: &Candidate) -> bool {
        let at = |cap: Option<NonZeroU64>, load: u64| cap.is_some_and(|cap| load >= cap.get());
        let by_full = |full: FullLoad| {
            at(self.max_kv_tokens, full.total_tokens)
                || at(
                    self.max_pending_prefill_tokens,
                    full.waiting_uncached_tokens,
                )
        };
        at(self.max_inflight_requests, candidate.in_flight.into())
            || self.busy.is_exceeded(candidate)
            || report.is_some_and(|report| {
                at(self.max_running_requests, report.running)
                    || at(self.max_waiting_requests, report.waiting)
                    || report.full.is_some_and(by_full)
            })
    }
}

/// Schemars does not read serde's `alias`.
#[cfg(feature = "schema")]
fn add_slo_aliases(schema: &mut schemars::Schema) {
    if let Some(serde_json::Value::Array(variants)) = schema.get_mut("oneOf") {
        variants.push(serde_json::json!({"enum": ["Disabled", "SloFirst", "BestEffort"]}));
    }
}

/// The keys of a pool that make up its policy and its [`Buckets`].
#[derive(Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub(super) struct RawPlacement {
    /// The policy that picks a replica for each request.
    #[default("eta")]
    #[cfg_attr(feature = "schema", schemars(with = "PolicyChoice"))]
    policy: String,
    /// The parameters of `policy`.
    policy_params: Settings,
    /// Up to 64 buckets, which split the pool's replicas by the size of a request.
    buckets: Vec<RawBucket>,
    /// Caps on each engine's load. An engine at a cap gets no more requests.
    admission: Caps,
    /// How the header `x-sgl-ttft-slo-ms` changes the order in which buckets are tried.
    ttft_slo: SloMode,
    /// How the header `x-sgl-tps-slo` changes the order in which buckets are tried.
    tps_slo: SloMode,
}

impl RawPlacement {
    /// `stages` has what the policy file says of some stages. The plain stage's policy is the pool's.
    pub fn validate(
        self,
        stages: &[StageSettings],
    ) -> Result<(PolicyChoice, Buckets), ConfigError> {
        let written = PolicyChoice::new(&self.policy, self.policy_params)?;
        let pool: Inherited<'_> = &|stage| {
            let own = stages.iter().find(|own| own.stage == stage);
            let policy = own.and_then(|own| own.policy.as_ref()).unwrap_or(&written);
            let busy = own.map(|own| own.busy).unwrap_or_default();
            (
                policy.clone(),
                Caps {
                    busy,
                    ..self.admission
                },
            )
        };
        let is_valid = self.buckets.len() <= MAX_BUCKETS;
        require(is_valid, "buckets", "must be at most 64")?;
        let mut buckets = Vec::new();
        for (index, raw) in self.buckets.iter().enumerate() {
            buckets.push(within(
                &format!("buckets[{index}]"),
                raw.validate(pool, &buckets),
            )?);
        }
        if buckets.is_empty() {
            let group = |stage| RawGroup::default().read(stage, pool);
            let staged = [group(Stage::Prefill)?, group(Stage::Decode)?];
            buckets
                .push(RawBucket::default().with_groups(Some(group(Stage::Plain)?), Some(staged)));
        }
        let buckets = Buckets {
            buckets,
            is_declared: !self.buckets.is_empty(),
            ttft: self.ttft_slo,
            tps: self.tps_slo,
        };
        Ok((pool(Stage::Plain).0, buckets))
    }
}

/// The policy and the caps of a stage's groups that do not have their own.
type Inherited<'a> = &'a dyn Fn(Stage) -> (PolicyChoice, Caps);

/// The engines for one size of request.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a map of a bucket's settings"
)]
#[cfg_attr(feature = "schema", schemars(rename = "Bucket", extend("required" = ["id"])))]
struct RawBucket {
    /// The bucket's name, unique within the pool.
    id: String,
    /// Among buckets of the same size, the one with the lower rank is tried first.
    rank: i64,
    /// The shortest prompt that the bucket takes, in estimated tokens.
    min_input_tokens: u64,
    /// The longest prompt that the bucket takes, in estimated tokens. By default there is no limit.
    max_input_tokens: Option<u64>,
    /// The most tokens for a prompt and its maximum output together. By default there is no limit.
    max_context_tokens: Option<u64>,
    /// The bucket's expected time to the first token, in milliseconds, for `ttft_slo`.
    ttft_ms: Option<u64>,
    /// The bucket's expected output speed, for `tps_slo`.
    tokens_per_second: Option<f64>,
    /// The group that runs whole requests. Give this, or both `prefill` and `decode`.
    plain: Option<RawGroup>,
    /// The group that prefills prompts. Give it with `decode`.
    prefill: Option<RawGroup>,
    /// The group that generates answers. Give it with `prefill`.
    decode: Option<RawGroup>,
}

impl RawBucket {
    fn validate(&self, pool: Inherited<'_>, earlier: &[Bucket]) -> Result<Bucket, ConfigError> {
        require_name("id", &self.id)?;
        let is_unique = earlier.iter().all(|other| other.id != self.id);
        require(is_unique, "id", "another bucket has this id")?;
        let mut limits = self.max_input_tokens.iter().chain(&self.max_context_tokens);
        let fits = limits.all(|most| self.min_input_tokens.max(1) <= *most);
        require(
            fits,
            "min_input_tokens",
            "must not exceed max_input_tokens or max_context_tokens, which must be above 0",
        )?;

        let read = |group: &RawGroup, stage: Stage| within(stage.name(), group.read(stage, pool));
        let (plain, staged) = match (&self.plain, &self.prefill, &self.decode) {
            (Some(plain), None, None) => (Some(read(plain, Stage::Plain)?), None),
            (None, Some(prefill), Some(decode)) => {
                let groups = [read(prefill, Stage::Prefill)?, read(decode, Stage::Decode)?];
                (None, Some(groups))
            }
            _ => {
                let message = "give either this group, or both `prefill` and `decode`";
                return Err(ConfigError::at("plain", message));
            }
        };
        let is_alike = |other: &Bucket| other.plain.is_some() == plain.is_some();
        let message =
            "a pool cannot mix plain buckets with prefill and decode buckets; use two pools";
        require(earlier.iter().all(is_alike), "plain", message)?;
        Ok(self.with_groups(plain, staged))
    }

    fn with_groups(&self, plain: Option<Group>, staged: Option<[Group; 2]>) -> Bucket {
        Bucket {
            id: self.id.clone(),
            plain,
            staged,
            rank: self.rank,
            min_input_tokens: self.min_input_tokens,
            max_input_tokens: self.max_input_tokens.unwrap_or(u64::MAX),
            max_context_tokens: self.max_context_tokens.unwrap_or(u64::MAX),
            ttft_ms: self.ttft_ms,
            tokens_per_second: self.tokens_per_second,
        }
    }
}

#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a map of a group's settings"
)]
#[cfg_attr(feature = "schema", schemars(rename = "Group", transform = crate::policy::schema::check_policy_params))]
struct RawGroup {
    /// The group's replicas, by id or URL. By default, all that can run the stage.
    engines: Option<Vec<String>>,
    /// The policy that picks among the group's replicas. By default, the pool's.
    #[cfg_attr(feature = "schema", schemars(with = "Option<PolicyChoice>"))]
    policy: Option<String>,
    /// The parameters of the group's `policy`.
    policy_params: Option<Settings>,
    /// Caps on the load of each engine in the group. By default, the pool's.
    admission: Option<Caps>,
}

impl RawGroup {
    /// Settings that the group leaves out come from the pool.
    fn read(&self, stage: Stage, pool: Inherited<'_>) -> Result<Group, ConfigError> {
        let (pool_policy, caps) = pool(stage);
        let suits =
            |policy: &PolicyChoice| stage != Stage::Decode || policy.build().serves_decode();
        let policy = match (self.policy.as_deref(), self.policy_params.clone()) {
            (None, None) if suits(&pool_policy) => pool_policy,
            (None, None) => PolicyChoice::new("power-of-two", Settings::new())?,
            (name, params) => PolicyChoice::new(
                name.unwrap_or(pool_policy.name()),
                params.unwrap_or_default(),
            )?,
        };
        require(
            suits(&policy),
            "policy",
            "this policy uses the prefix cache, which a decode group does not have",
        )?;
        let normalise = |name: &String| {
            let url = name.parse::<ReplicaUrl>();
            url.map_or_else(|_| name.clone(), |url| url.to_string())
        };
        Ok(Group {
            stage,
            policy,
            caps: Caps {
                busy: caps.busy,
                ..self.admission.unwrap_or(caps)
            },
            engines: self
                .engines
                .as_ref()
                .map(|names| names.iter().map(normalise).collect()),
        })
    }
}
