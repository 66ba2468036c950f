//! What a request's headers say about where it goes and how it waits. A malformed hint counts as absent.
//!
//! Any client may shorten its own wait. Hints that name a tenant, or put a request ahead of others or on
//! a replica of its choice, count only with `trust_hints`.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use humantime_serde::re::humantime;
use xxhash_rust::xxh64::xxh64;

use super::balancer::Balancer;
use crate::config::Admission;
use crate::config::buckets::Slo;
use crate::config::gate::{Check, Quota};
use crate::model::{
    BatchMark, CLASS_HEADER, CLIENT_ADDRESS, ClassId, Headers, LatencyTargets, Purpose, Refusal,
    Request, adapter_id,
};

const MAX_HINT_BYTES: usize = 512;
/// A subset travels upstream in a header.
const MAX_SUBSET_BYTES: usize = 32 << 10;

/// The headers in which coding agents name a conversation, most specific first.
const SESSION_HEADERS: [&str; 6] = [
    "x-claude-code-session-id",
    // Codex.
    "thread-id",
    "session-id",
    "session_id",
    // OpenCode.
    "x-session-id",
    "x-dynamo-session-id",
];
/// No agent's prompt is shorter, so the search for those headers is skipped.
const MIN_SESSION_BLOCKS: usize = 16;
/// Claude Code's subagents share their parent's session, and add this header.
const AGENT_HEADER: &str = "x-claude-code-agent-id";
/// The headers in which OpenAI's and Anthropic's SDKs give their time-out, in seconds.
const CLIENT_TIMEOUT_HEADERS: [&str; 2] = ["x-stainless-read-timeout", "x-stainless-timeout"];

/// Ray's header for a multiplexed model, and the same for proxies that drop names with underscores.
pub(crate) const MULTIPLEX_HEADERS: [&str; 2] =
    ["serve_multiplexed_model_id", "serve-multiplexed-model-id"];

/// Envoy's note of the client's IP address, which a retry carries.
const EXTERNAL_ADDRESS: &str = "x-envoy-external-address";

/// The header, and the key in Envoy's metadata, that limits a request to some endpoints.
pub const SUBSET: &str = "x-gateway-destination-endpoint-subset";

/// The hints that every decision needs.
#[derive(Clone, Debug, Default)]
pub(crate) struct RoutingHints {
    pub class: Option<String>,
    /// The URL or id of the only replica that may serve it.
    pub replica: Option<String>,
    /// The latency targets that order its buckets.
    pub slo: Slo,
    /// The headers that gates and sessions read.
    pub labels: BTreeMap<String, String>,
}

/// The hints that only a waiter needs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueHints {
    pub tenant: u64,
    pub priority: i32,
    pub strict_priority: i64,
    /// The priority of its llm-d objective, which is the only one that counts under `edf`.
    pub objective_priority: i32,
    /// Zero declines to wait.
    pub timeout: Option<Duration>,
    /// When the client says that it gives up.
    pub client_timeout: Option<Duration>,
}

impl RoutingHints {
    /// Also notes in `request` the adapter that it needs, which endpoints may serve it, its targets
    /// and whether it is batch work.
    pub fn read(
        headers: Headers<'_>,
        request: &mut Request,
        balancer: &Balancer,
    ) -> Result<Self, Refusal> {
        if let Some(model) = MULTIPLEX_HEADERS
            .into_iter()
            .find_map(|name| hint::<String>(headers, name))
        {
            request.multiplex(adapter_id(&model));
        }
        if request.prompt.blocks.len() >= MIN_SESSION_BLOCKS {
            request.session = session(headers);
        }
        let mut hints = Self {
            slo: balancer.config.buckets.slo(headers)?,
            ..Self::default()
        };
        hints.read_labels(headers, balancer);
        if balancer.config.admission.trust_hints {
            request.subset = request
                .subset
                .take()
                .or_else(|| headers(SUBSET).as_deref().map(subset));
            hints.class = hint(headers, CLASS_HEADER);
            hints.replica = hint(headers, "x-warmpath-replica");
            request.targets = targets(headers);
            hints.slo = hints.slo.or(request.targets);
            let (classes, model) = (&balancer.config.admission.classes, request.model.as_deref());
            if let Some(class) = hints.class.take_if(|class| classes.rejects(model, class)) {
                return Err(Refusal::UnknownClass(class));
            }
        }
        if let Some(class) = request.tenant.as_ref().and_then(|it| it.class.as_ref()) {
            hints.class = Some(class.clone());
        }
        let (classes, model) = (&balancer.config.admission.classes, request.model.as_deref());
        request.is_batch = request.purpose == Purpose::Work
            && (headers(BatchMark::HEADER).is_some()
                || classes.is_batch(classes.classify(model, hints.class.as_deref(), 0)));
        Ok(hints)
    }

    /// The tenant that is charged for `quota`. All requests that name none share the empty name.
    pub fn tenant(&self, quota: &Quota, request: &Request, admission: &Admission) -> String {
        let own = request.tenant.as_ref().map(|tenant| tenant.name.clone());
        let address = || tenant_of_peer(self.labels.get(CLIENT_ADDRESS)?);
        let tenant = match (&quota.attribute, admission.trust_hints) {
            (None, _) => own.filter(|_| quota.tenant_limits.is_some()),
            (Some(header), true) => self.labels.get(header).cloned().or(own),
            (_, false) => own.or_else(address),
        };
        tenant.unwrap_or_default()
    }

    /// Reads the headers that a pool's gates and sessions go by. Unlike a hint, a malformed label
    /// counts, and is kept apart from all others.
    pub fn read_labels(&mut self, headers: Headers<'_>, balancer: &Balancer) {
        let sessions = balancer
            .sessions()
            .map(|sessions| &sessions.session_id_header);
        for name in balancer.config.admission.trusted_labels().chain(sessions) {
            let label = match headers(name).map(String::from_utf8) {
                None => continue,
                Some(Ok(text)) if text.len() <= MAX_HINT_BYTES => text,
                Some(odd) => {
                    let bytes = odd.map_or_else(|error| error.into_bytes(), String::into_bytes);
                    format!("{:016x}", xxh64(&bytes, 0))
                }
            };
            self.labels.insert(name.clone(), label);
        }
    }

    pub fn classify(
        &self,
        request: &Request,
        cached_tokens: u32,
        admission: &Admission,
    ) -> ClassId {
        let uncached = request.tokens.saturating_sub(cached_tokens);
        let (model, hint) = (request.model.as_deref(), self.class.as_deref());
        match request.is_batch {
            true => admission.classes.classify_batch(model, hint),
            false => admission.classes.classify(model, hint, uncached),
        }
    }
}

impl QueueHints {
    pub fn read(headers: Headers<'_>, request: &Request, admission: &Admission) -> Self {
        let llm_d =
            |name, older_name| hint::<String>(headers, name).or_else(|| hint(headers, older_name));
        let mut of_quotas = admission
            .gates
            .checks()
            .iter()
            .filter_map(Check::tenant_header);
        let tenant = match (&request.tenant, admission.trust_hints) {
            (Some(tenant), _) => Some(tenant.name.clone()),
            (_, true) => llm_d(
                "x-llm-d-inference-fairness-id",
                "x-gateway-inference-fairness-id",
            )
            .or_else(|| of_quotas.find_map(|name| hint(headers, name))),
            (_, false) => tenant_of_client(headers, request),
        };
        let mut hints = Self {
            tenant: xxh64(tenant.as_deref().unwrap_or("default-flow").as_bytes(), 0),
            timeout: queue_timeout(headers),
            client_timeout: CLIENT_TIMEOUT_HEADERS
                .into_iter()
                .find_map(|name| Duration::try_from_secs_f64(hint(headers, name)?).ok())
                .filter(|timeout| !timeout.is_zero()),
            ..Self::default()
        };
        let mut declines = matches!(
            hint::<String>(headers, "x-warmpath-no-queue").as_deref(),
            Some("true" | "1")
        );
        if admission.trust_objectives {
            let objective = llm_d(
                "x-llm-d-inference-objective",
                "x-gateway-inference-objective",
            );
            let objective = objective
                .and_then(|name| admission.objectives.get(&name))
                .map(|objective| objective.priority);
            hints.objective_priority = objective.unwrap_or(0);
            hints.strict_priority = hints.objective_priority.into();
            declines |= objective.is_some_and(|priority| priority < 0);
        }
        if admission.trust_hints {
            let strict = hint::<u32>(headers, "x-dynamo-request-strict-priority")
                .or(request.strict_priority);
            hints.priority = hint(headers, "x-dynamo-request-priority")
                .or(request.priority)
                .unwrap_or(0);
            hints.strict_priority = strict.map_or(hints.strict_priority, i64::from);
        }
        if let Some(priority) = request.tenant.as_ref().and_then(|it| it.priority) {
            (hints.objective_priority, hints.strict_priority) = (priority, priority.into());
        }
        if declines {
            hints.timeout = Some(Duration::ZERO);
        }
        hints
    }

    pub fn declines(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }
}

/// Reads endpoints that are separated by commas, or in a list as Envoy serialises it.
///
/// Anything that is not an endpoint is left out, so that a malformed subset never allows more than it names.
pub fn subset(mut written: &[u8]) -> String {
    // A list starts with its length and two lengths for each item, and ends each item with a zero.
    if let Some((count, rest)) = written.split_first_chunk().filter(|_| written.contains(&0)) {
        let lengths = (u32::from_le_bytes(*count) as usize).saturating_mul(8);
        written = rest.get(lengths..).unwrap_or_default();
    }
    let mut subset = String::new();
    for item in written.split(|byte| matches!(byte, b',' | 0)) {
        let item = str::from_utf8(item).unwrap_or_default().trim();
        let endpoint = item.parse().map(|address: SocketAddr| address.to_string());
        if let Ok(endpoint) = endpoint.or_else(|_| item.parse().map(|ip: IpAddr| ip.to_string()))
            && subset.len() < MAX_SUBSET_BYTES
        {
            subset.extend([if subset.is_empty() { "" } else { "," }, &endpoint]);
        }
    }
    subset
}

/// The header `name` of a line of the job that `mark` names. The line's tenant is that of the job.
pub(crate) fn job_header(mark: &BatchMark, headers: Headers<'_>, name: &str) -> Option<Vec<u8>> {
    let value = match name {
        EXTERNAL_ADDRESS => (mark.tenant.get(CLIENT_ADDRESS))
            .and_then(|peer| peer.parse().ok())
            .map(|peer: SocketAddr| peer.ip().to_string()),
        _ => mark.tenant.get(name).cloned(),
    };
    value.map(String::into_bytes).or_else(|| headers(name))
}

/// The shorter of Warmpath's limit and llm-d's, which ignores a time to live of zero.
fn queue_timeout(headers: Headers<'_>) -> Option<Duration> {
    let own = hint(headers, "x-warmpath-queue-timeout-ms").map(Duration::from_millis);
    let ttl = hint::<humantime::Duration>(headers, "x-llm-d-inference-ttl").map(Duration::from);
    own.into_iter()
        .chain(ttl.filter(|ttl| !ttl.is_zero()))
        .min()
}

fn targets(headers: Headers<'_>) -> LatencyTargets {
    let millis = |name, older_name| {
        let millis = hint::<NonZeroU32>(headers, name).or_else(|| hint(headers, older_name));
        millis.map(NonZeroU32::get)
    };
    LatencyTargets {
        first_token_millis: millis("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"),
        per_token_millis: millis("x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"),
    }
}

/// The hash of the names that a coding agent gives its session and itself.
pub(crate) fn session(headers: Headers<'_>) -> Option<u64> {
    let session = SESSION_HEADERS.into_iter().find_map(headers)?;
    let agent = headers(AGENT_HEADER).unwrap_or_default();
    Some(xxh64(&agent, xxh64(&session, 0)))
}

/// Without `tenants` or `trust_hints`, a request's tenant is the address that it came from. A client can invent
/// any header, and an API key too, since only an engine could tell and the request has reached none.
fn tenant_of_client(headers: Headers<'_>, request: &Request) -> Option<String> {
    match request.tried.is_empty() {
        true => tenant_of_peer(&hint::<String>(headers, CLIENT_ADDRESS)?),
        // A retry comes from Envoy itself, which notes the client's address in this header.
        false => hint(headers, EXTERNAL_ADDRESS).map(tenant_at),
    }
}

fn tenant_of_peer(peer: &str) -> Option<String> {
    let peer: SocketAddr = peer.parse().ok()?;
    // An address without a port is one that Envoy took from a header, such as `x-forwarded-for`.
    (peer.port() != 0).then(|| tenant_at(peer.ip()))
}

/// A client picks the lower half of its IPv6 address, so that half does not count.
fn tenant_at(address: IpAddr) -> String {
    match address.to_canonical() {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).to_string(),
    }
}

fn hint<T: FromStr>(headers: Headers<'_>, name: &str) -> Option<T> {
    let value = headers(name).filter(|value| (1..=MAX_HINT_BYTES).contains(&value.len()))?;
    str::from_utf8(&value).ok()?.parse().ok()
}
