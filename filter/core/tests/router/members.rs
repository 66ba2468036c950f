//! What the shim says of a member: that it is frozen or paused, and which names it takes.

use serde_json::json;
use warmpath_core::model::messages::{Engine, Member};
use warmpath_core::model::{ANY_NAME, Slot};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::for_model;
use crate::site::Site;

fn site(replicas: u32) -> Site {
    Site::new(json!({"policy": "round-robin"}), replicas)
}

fn freeze(member: &mut Member) {
    (member.frozen, member.reachable) = (true, false);
}

fn pause(member: &mut Member) {
    (member.paused, member.reachable) = (true, false);
}

fn bring_back(member: &mut Member) {
    (member.frozen, member.paused, member.reachable) = (false, false, true);
    member.health_epoch += 1;
}

/// The replicas that four requests for `model` go to.
fn used_for(site: &mut Site, model: &str) -> Vec<Slot> {
    let ids = [(); 4].map(|()| site.route(for_model(model), &[]));
    let mut slots = ids.map(|id| site.slot(id)).to_vec();
    ids.into_iter().for_each(|id| site.finish(id));
    slots.sort_unstable();
    slots.dedup();
    slots
}

#[test]
fn a_frozen_or_paused_member_is_not_even_a_last_resort() {
    for take_out in [freeze, pause] {
        let mut site = site(2);
        site.publish(|members| take_out(&mut members[0]));
        assert_eq!(used_for(&mut site, "m"), [1]);
        site.publish(|members| take_out(&mut members[1]));
        let waiter = site.send(8, &[]);
        assert_eq!(site.waiters(), [waiter]);
        site.publish(|members| bring_back(&mut members[0]));
        assert_eq!(site.slot(waiter), 0);
    }
}

#[test]
fn a_return_clears_the_verdict_of_the_ledger() {
    let mut site = site(2);
    let stuck = site.send(8, &[]);
    site.wait_millis(60_000);
    site.cancel(stuck);
    assert_eq!(used_for(&mut site, "m"), [1]);
    site.publish(|members| bring_back(&mut members[0]));
    assert_eq!(used_for(&mut site, "m"), [0, 1]);
}

#[test]
fn without_a_shim_a_frozen_member_is_tried_only_if_no_other_is_left() {
    for (other, used) in [(bring_back as fn(&mut Member), 1), (pause, 0)] {
        let mut site = site(2);
        site.publish(|members| {
            freeze(&mut members[0]);
            other(&mut members[1]);
        });
        site.stop_shim();
        (0..7).for_each(|_| site.wait_millis(1000));
        assert_eq!(used_for(&mut site, "m"), [used]);
    }
}

#[test]
fn an_alias_goes_only_to_those_that_take_it_and_never_for_a_dropped_model() {
    let mut site = site(2);
    site.rig.membership.aliases = [(ANY_NAME.into(), "m".into())].into();
    site.rig.membership.dropped_models = vec!["old".into()];
    site.publish(|members| members[1].aliases = vec![ANY_NAME.into()]);
    assert_eq!(used_for(&mut site, "m"), [0, 1]);
    assert_eq!(used_for(&mut site, "gpt-4"), [1]);
    for name in ["old", "other:8b"] {
        let id = site.route(for_model(name), &[]);
        assert_eq!(site.code(id), "model_not_found");
    }
}

#[test]
fn a_tag_is_no_adapter_on_an_engine_that_ignores_names() {
    let mut site = site(2);
    site.publish(|members| {
        members[0].set_engine(Engine::LlamaCpp);
        members[1].set_engine(Engine::Sglang);
    });
    assert_eq!(used_for(&mut site, "m:70b"), [1]);
    site.publish(|members| members[1].set_engine(Engine::TensorRtLlm));
    let id = site.route(for_model("m:70b"), &[]);
    assert_eq!(site.code(id), "model_not_found");
}
