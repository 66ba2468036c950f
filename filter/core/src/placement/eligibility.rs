//! Which replicas may take a request now. Placement and the shim's scheduler both use these rules,
//! so the scheduler does not grant a turn that a filter must hand back.

use crate::config::Admission;
use crate::config::buckets::{Buckets, Group};
use crate::config::classes::Class;
use crate::model::messages::{LoadReport, Member};
use crate::model::{ClassId, Fleet, Slot, Stage, Time};
use crate::policy::Candidate;

/// How fit a replica is to take a request. A request goes only to the replicas that rank highest,
/// and the fields rank in their order: it waits for a healthy replica that is full, rather than
/// go to an unhealthy one that has room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Eligibility {
    is_reachable: bool,
    is_healthy: bool,
    /// Batch work does not have it to itself.
    is_shared: bool,
    has_session: bool,
    /// It is below `max_ongoing_requests`, and is not backed off.
    pub has_room: bool,
    pub is_below_caps: bool,
}

impl Eligibility {
    pub fn of(candidate: &Candidate, now: Time) -> Self {
        // A backoff says that a replica is overloaded, which an unreachable one is not.
        let is_backed_off = candidate.reachable && now < candidate.backoff_until;
        Self {
            is_reachable: candidate.reachable,
            is_healthy: !candidate.is_ailing,
            is_shared: !candidate.is_dedicated,
            has_session: candidate.is_bound,
            has_room: !candidate.is_full && !is_backed_off,
            is_below_caps: !candidate.is_capped,
        }
    }
}

/// The load at which a replica is too busy for the requests of one class.
#[derive(Clone, Copy, Debug, Default)]
pub struct Threshold<'a> {
    /// The class, which may limit a replica's active prefill tokens and the cache that is in use.
    pub class: Option<&'a Class>,
    /// Whether a replica with a full late-binding window is busy too.
    pub binds_late: bool,
}

impl<'a> Threshold<'a> {
    /// The threshold of `class`.
    pub fn of(admission: &'a Admission, class: ClassId) -> Self {
        let class = admission.classes.class(class);
        Self {
            class,
            binds_late: class.is_some_and(|class| admission.binds_late(class)),
        }
    }

    pub(super) fn is_reached(self, candidate: &Candidate) -> bool {
        let is_busy = |class: &Class| {
            class.is_busy(
                candidate.active_prefill_tokens,
                candidate.max_num_batched_tokens,
            ) || class.is_cache_busy(candidate)
        };
        self.class.is_some_and(is_busy) || (self.binds_late && candidate.headroom_tokens <= 0.0)
    }

    pub(super) fn exists(self) -> bool {
        self.binds_late || self.class.is_some_and(Class::has_threshold)
    }
}

/// A candidate that could take a waiting request now: the one with the most headroom or, if the
/// request needs `room_tokens` in the cache, the one with the most room.
pub fn find_opening(
    candidates: impl Iterator<Item = Candidate>,
    threshold: Threshold<'_>,
    room_tokens: Option<i64>,
    now: Time,
) -> Option<Slot> {
    let ranked = candidates.map(|candidate| {
        let room = candidate.room_tokens.unwrap_or(i64::MAX);
        let fits = room_tokens.is_none_or(|needed| needed <= room);
        let rank = (
            Eligibility::of(&candidate, now),
            fits && !threshold.is_reached(&candidate),
            room_tokens.and(Some(room)),
        );
        (rank, candidate.headroom_tokens, candidate.id.slot)
    });
    let ((best, is_open, _), _, slot) =
        ranked.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
    (best.has_room && best.is_below_caps && is_open).then_some(slot)
}

/// Whether `member` is at the caps of every group through which a request can reach it.
pub fn is_capped(
    buckets: &Buckets,
    fleet: &Fleet,
    member: &Member,
    report: Option<&LoadReport>,
    candidate: &Candidate,
) -> bool {
    let groups = || buckets.groups().filter(|group| group.has(member));
    let is_reached = |group: &Group| group.caps.is_reached(report, candidate);
    // Without declared buckets, a model uses either the plain group or the other two.
    let is_unused = |group: &Group| {
        let model = member.models.first().map(String::as_str);
        !buckets.is_declared()
            && (group.stage == Stage::Plain) == fleet.any_stage(model, Member::is_staged)
    };
    groups().any(is_reached) && groups().all(|group| is_reached(group) || is_unused(group))
}
