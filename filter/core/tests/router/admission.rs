//! Which replicas may take a request, and what happens when none does.

use std::collections::HashSet;

use warmpath_core::model::Slot;
use warmpath_core::{
    End, FLEET_WAIT, MAX_ATTEMPTS, Outcome, Overload, Refusal, Request, RequestId,
};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Rig, RigExt, for_model};

fn used(rig: &mut Rig, model: &str) -> HashSet<Slot> {
    (0..12).map(|_| rig.serve(for_model(model))).collect()
}

fn after_trying(tried: impl IntoIterator<Item = Slot>) -> Request {
    let mut request = Request::default();
    request.tried = tried.into_iter().collect();
    request
}

fn forwarded(released: Vec<(RequestId, Outcome)>) -> Vec<RequestId> {
    released
        .into_iter()
        .filter(|(_, outcome)| matches!(outcome, Outcome::Forward(_)))
        .map(|(id, _)| id)
        .collect()
}

#[test]
fn a_request_goes_only_to_replicas_of_its_model() {
    let mut rig = Rig::with_policy("round-robin", 3);
    rig.publish(|members| members[1].models = vec!["other".into()]);
    assert_eq!(used(&mut rig, "m"), [0, 2].into());
    assert_eq!(used(&mut rig, "other"), [1].into());
    assert_eq!(used(&mut rig, "other:adapter"), [1].into());
    assert_eq!(
        rig.outcome(for_model("M")),
        Outcome::Refuse(Refusal::UnknownModel("M".into()))
    );
}

#[test]
fn a_replica_that_lists_nothing_is_offered_every_model() {
    let mut rig = Rig::with_policy("round-robin", 2);
    rig.publish(|members| (members[1].models, members[1].serves_any_model) = (Vec::new(), true));
    assert_eq!(used(&mut rig, "m"), [0, 1].into());
    assert_eq!(used(&mut rig, "other"), [1].into());
}

#[test]
fn a_model_that_was_served_is_unavailable_and_not_unknown() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.publish(|members| members[0].models = vec!["other".into()]);
    assert_eq!(rig.outcome(for_model("m")), Outcome::Hold);
    assert_eq!(rig.wait(60), [(1, Outcome::Refuse(Refusal::NoReplica))]);
}

#[test]
fn a_dead_replica_is_left_out_while_any_other_lives() {
    for replicas in [2, 100] {
        let mut rig = Rig::with_policy("round-robin", replicas);
        rig.publish(|members| {
            members
                .iter_mut()
                .for_each(|member| member.reachable = member.slot == 1)
        });
        assert_eq!(used(&mut rig, "m"), [1].into());
        rig.publish(|members| members[1].reachable = false);
        assert!(used(&mut rig, "m").len() > 1);
    }
}

#[test]
fn a_second_refusal_turns_every_worker_away_for_a_while() {
    let mut rig = Rig::with_policy("round-robin", 2);
    for _ in 0..2 {
        assert_eq!(rig.serve(after_trying([0])), 1);
    }
    assert_eq!(used(&mut rig, "m"), [1].into());
    rig.wait(1);
    assert_eq!(used(&mut rig, "m"), [0, 1].into());
}

#[test]
fn an_unreachable_replica_is_tried_again_once_the_shim_is_silent() {
    let mut rig = Rig::with_policy("round-robin", 2);
    rig.publish(|members| members[0].reachable = false);
    rig.wait(6);
    assert_eq!(used(&mut rig, "m"), [0, 1].into());
}

#[test]
fn attempts_are_bounded() {
    let mut dead = Rig::with_policy("eta", 2);
    dead.publish(|members| {
        members
            .iter_mut()
            .for_each(|member| member.reachable = false)
    });
    assert_eq!(
        dead.outcome(after_trying([0, 1])),
        Outcome::Refuse(Refusal::NoReplica)
    );
    assert_eq!(
        Rig::with_policy("eta", 20).outcome(after_trying(0..MAX_ATTEMPTS as Slot)),
        Outcome::Refuse(Overload::Backpressure.into())
    );
}

#[test]
fn requests_that_come_before_the_shim_start_in_order_once_it_publishes() {
    let mut rig = Rig::unpublished("eta", 2);
    rig.workers.truncate(1);
    for _ in 1..=3 {
        assert_eq!(rig.outcome(for_model("m")), Outcome::Hold);
    }
    rig.workers[0].close(2, End::Cancelled, rig.now);
    assert_eq!(rig.workers[0].take_report(rig.now).waiting, 2);
    assert_eq!(forwarded(rig.publish(|_| {})), [1, 3]);
    assert_eq!(rig.workers[0].take_report(rig.now).waiting, 0);
}

#[test]
fn a_wait_ends_at_its_deadline() {
    let mut rig = Rig::unpublished("eta", 2);
    rig.outcome(for_model("m"));
    assert_eq!(rig.wait(FLEET_WAIT.as_secs() - 1), []);
    assert_eq!(rig.wait(2), [(1, Outcome::Refuse(Refusal::FleetUnknown))]);
}

#[test]
fn a_worker_that_starts_without_the_shim_routes_on_the_last_membership() {
    let mut rig = Rig::with_policy("round-robin", 2);
    rig.workers = vec![rig.new_worker(rig.store.clone())];
    assert_eq!(used(&mut rig, "m"), [0, 1].into());
}
