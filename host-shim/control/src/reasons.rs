//! What each reason, cause and state means, for the page, `explain` and a request's story.

use std::collections::BTreeMap;

use strum::{EnumMessage, VariantArray};
use warmpath_core::model::RefusalCode;

/// Each reads as a clause after a colon.
#[rustfmt::skip]
const MEANINGS: &[(&str, &str)] = &[
    // Why a replica was picked.
    ("observed", "the pool only observes, so Envoy chose the replica"),
    ("reserved", "the request had a reservation for this replica"),
    ("fallback", "Envoy chose this replica, in place of the one that Warmpath named"),
    ("pinned", "a hint names this replica, or the request continues a response stored there"),
    ("session", "the session is bound to this replica"),
    ("only", "no other replica is eligible"),
    ("adapter", "this replica has the adapter loaded"),
    ("prefix", "no other holds more of the prompt in its cache"),
    ("locality", "this replica is nearer than the others"),
    ("balance", "the policy chose this replica for its load, in turn or at random"),
    // Why a request waits.
    ("fleet_unknown", "the filter has not received the list of replicas yet"),
    ("indexer", "a remote indexer has not answered yet"),
    ("quota", "its tenant's quotas have no room, or have not been checked yet"),
    ("gate", "a gate has no room"),
    ("empty", "no replica serves the model now"),
    ("full", "every replica is at its limit, or backed off"),
    ("busy", "every replica has too much prefill queued"),
    ("cache_full", "the prompt would evict conversations that are expected back"),
    ("spare_capacity", "it is batch work, and no replica has capacity to spare"),
    ("behind", "other requests are waiting, or it is another proxy's turn"),
    ("warm", "the replica that has the prefix cached is worth waiting for"),
    // Why a replica did not answer, other than by its status.
    ("no_reply", "the connection to the replica failed before any reply"),
    ("broken_reply", "the reply held an error, or broke off"),
    ("hung", "the replica stopped producing output"),
    // A replica's state.
    ("starting", "the shim has not polled it yet"),
    ("warming", "it is new, and its share of requests is growing"),
    ("serving", "it takes requests"),
    ("failing", "its latest requests have all failed"),
    ("ailing", "it is avoided, because it fails requests or seems hung"),
    ("frozen", "it accepts requests but does no work, so it gets none"),
    ("loading", "it says that it is not ready yet"),
    ("sleeping", "it is in sleep mode"),
    ("unreachable", "it does not answer the shim"),
    ("dead", "nothing listens at its address"),
    ("standby", "its role takes no requests"),
    ("draining", "it finishes its requests, and gets no new ones"),
    ("drained", "it is out of service, and has no requests left"),
];

/// What a pick's reason, a wait's cause, a failure's reason or a replica's state means.
pub fn meaning(word: &str) -> &'static str {
    let found = MEANINGS.iter().find(|(own, _)| *own == word);
    found.map_or("see the manual", |(_, meaning)| meaning)
}

/// Every word's meaning, and that of every refusal's code. Some are spelt alike.
pub fn glossary() -> impl serde::Serialize {
    let refusal = |code: &RefusalCode| {
        let text = code.get_documentation().unwrap_or_default();
        (<&str>::from(code), text.replace('\n', " "))
    };
    serde_json::json!({
        "words": BTreeMap::from_iter(MEANINGS.iter().copied()),
        "refusals": BTreeMap::from_iter(RefusalCode::VARIANTS.iter().map(refusal)),
    })
}

/// The reason for a reply with this error `status`.
pub(crate) fn of_status(status: u32) -> String {
    format!("status_{status}")
}

/// The status in a reason that [`of_status`] made.
pub(crate) fn status_in(reason: &str) -> Option<u32> {
    reason.strip_prefix("status_")?.parse().ok()
}
