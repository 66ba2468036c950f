//! Which replica a session belongs to, and which one has a stored object such as a response.

use std::time::Duration;

use super::balancer::Balancer;
use crate::model::messages::AffinityBinding;
use crate::model::{ReplicaId, Slot, Time};
use crate::policy::Sessions;
use crate::shared::bindings::{Bindings, MAX_BINDINGS};

/// Engines keep objects until they restart, so most bindings end by the table's size instead.
const OBJECT_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

pub(super) fn objects(balancer: &Balancer) -> Bindings<'_> {
    Bindings {
        store: &*balancer.store,
        pool: &balancer.config.name,
        table: "responses",
        lifetime: OBJECT_LIFETIME,
        capacity: MAX_BINDINGS,
    }
}

pub(super) fn sessions<'a>(balancer: &'a Balancer, settings: &Sessions) -> Bindings<'a> {
    Bindings {
        table: "sessions",
        lifetime: settings.lifetime(),
        capacity: settings.max_bindings.get(),
        ..objects(balancer)
    }
}

/// The replica that has the object with this key.
pub(crate) fn find_object(balancer: &Balancer, key: u64, now: Time) -> Option<Slot> {
    let replica = objects(balancer).get(key, now)?;
    balancer.member(replica).map(|_| replica.slot)
}

/// Binds an object to the replica that made it. Only a name that clients reuse `may_move`.
pub(crate) fn bind_object(
    balancer: &mut Balancer,
    key: u64,
    replica: ReplicaId,
    may_move: bool,
    now: Time,
) {
    let table = objects(balancer);
    let expected = may_move.then(|| table.get(key, now)).flatten();
    table.bind(key, expected, replica, now);
    tell_peers(balancer, key, true, replica);
}

/// Binds a session, unless another worker has bound it elsewhere since it was `seen`.
pub(super) fn bind_session(
    balancer: &mut Balancer,
    settings: &Sessions,
    (key, seen): (u64, Option<ReplicaId>),
    replica: ReplicaId,
    now: Time,
) -> bool {
    let is_bound = sessions(balancer, settings).bind(key, seen, replica, now);
    if is_bound {
        tell_peers(balancer, key, false, replica);
    }
    is_bound
}

fn tell_peers(balancer: &mut Balancer, key: u64, is_response: bool, replica: ReplicaId) {
    if balancer.config.peers.is_some() {
        let slot = replica.slot.into();
        balancer.report.bound(AffinityBinding {
            slot,
            key,
            is_response,
        });
    }
}
