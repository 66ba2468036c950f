//! A pool's frozen replicas: their probes, and what is left when no other replica works.

use std::collections::HashSet;

use warmpath_core::Time;
use warmpath_core::model::ReplicaId;
use warmpath_core::model::messages::Member;

use super::Pool;
use crate::engine::probe::Outcome;
use crate::shim::replica::Replica;

impl Pool {
    pub fn take_probe(&mut self, id: ReplicaId, outcome: Outcome, now: Time) {
        self.judge(id, |replica| replica.progress.probed(outcome, now));
    }

    /// Makes a change that may take a replica out of service or bring it back.
    pub(super) fn judge(&mut self, id: ReplicaId, change: impl FnOnce(&mut Replica)) {
        let replica = self.replicas.get_mut(&id.slot);
        let Some(replica) = replica.filter(|replica| replica.id == id) else {
            return;
        };
        let view = |replica: &Replica| (replica.progress.epoch, replica.wants_probe());
        let (before, problem) = (view(replica), replica.problem());
        change(replica);
        replica.log_change(problem, replica.contact.problem().is_some());
        if view(replica) != before {
            (self.is_stale, self.is_revised) = (true, true);
        }
    }

    /// Time alone can make a verdict due, or put one in doubt.
    pub(super) fn watch_for_hangs(&mut self, now: Time) {
        for replica in self.replicas.values() {
            replica.poll_if_due(self.config.hang_timeout, now);
            self.is_stale |= replica.progress.is_frozen();
        }
    }

    /// A verdict may be wrong, and must not stop a model for good. So one that has lasted gives way
    /// where no other replica could take the request.
    pub(super) fn offer_last_resorts(&self, members: &mut [Member], now: Time) {
        if !members.iter().any(|member| member.frozen) {
            return;
        }
        let sound = members.iter().filter(|member| member.reachable);
        let covered = HashSet::<_>::from_iter(sound.flat_map(duties));
        for member in members.iter_mut().filter(|member| member.frozen) {
            let progress = &self.replicas[&member.id().slot].progress;
            member.frozen = !progress.is_in_doubt(self.config.hang_timeout, now)
                || duties(member).all(|duty| covered.contains(&duty));
        }
    }
}

/// Each of its models, or `None` for any, with whether it answers clients.
fn duties(member: &Member) -> impl Iterator<Item = (Option<String>, bool)> {
    let models = member.models.iter().cloned().map(Some);
    let any = member.serves_any_model.then_some(None);
    models.chain(any).map(|model| (model, member.decodes()))
}
