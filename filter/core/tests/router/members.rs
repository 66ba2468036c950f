//! Members that are frozen or paused, and the model names that each accepts.

use serde_json::json;
use warmpath_core::model::messages::{Engine, Member};
use warmpath_core::model::{ANY_NAME, Slot};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::Proxy;
use crate::rig::for_model;

fn proxy(replicas: u32) -> Proxy {
    Proxy::new(json!({"policy": "round-robin"}), replicas)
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
fn used_for(proxy: &mut Proxy, model: &str) -> Vec<Slot> {
    let ids = [(); 4].map(|()| proxy.route(for_model(model), &[]));
    let mut slots = ids.map(|id| proxy.slot(id)).to_vec();
    ids.into_iter().for_each(|id| proxy.finish(id));
    slots.sort_unstable();
    slots.dedup();
    slots
}

#[test]
fn a_frozen_or_paused_member_is_not_even_a_last_resort() {
    for take_out in [freeze, pause] {
        let mut proxy = proxy(2);
        proxy.publish(|members| take_out(&mut members[0]));
        assert_eq!(used_for(&mut proxy, "m"), [1]);
        proxy.publish(|members| take_out(&mut members[1]));
        let waiter = proxy.send(8, &[]);
        assert_eq!(proxy.waiters(), [waiter]);
        proxy.publish(|members| bring_back(&mut members[0]));
        assert_eq!(proxy.slot(waiter), 0);
    }
}

#[test]
fn a_recovered_member_is_no_longer_hung_in_the_ledger() {
    let mut proxy = proxy(2);
    let stuck = proxy.send(8, &[]);
    proxy.wait_millis(60_000);
    proxy.cancel(stuck);
    assert_eq!(used_for(&mut proxy, "m"), [1]);
    proxy.publish(|members| bring_back(&mut members[0]));
    assert_eq!(used_for(&mut proxy, "m"), [0, 1]);
}

#[test]
fn without_a_shim_a_frozen_member_is_tried_only_if_no_other_is_left() {
    for (other, used) in [(bring_back as fn(&mut Member), 1), (pause, 0)] {
        let mut proxy = proxy(2);
        proxy.publish(|members| {
            freeze(&mut members[0]);
            other(&mut members[1]);
        });
        proxy.stop_shim();
        (0..7).for_each(|_| proxy.wait_millis(1000));
        assert_eq!(used_for(&mut proxy, "m"), [used]);
    }
}

#[test]
fn an_alias_goes_only_to_those_that_take_it_and_never_for_a_dropped_model() {
    let mut proxy = proxy(2);
    proxy.rig.tap.membership.aliases = [(ANY_NAME.into(), "m".into())].into();
    proxy.rig.tap.membership.dropped_models = vec!["old".into()];
    proxy.publish(|members| members[1].aliases = vec![ANY_NAME.into()]);
    assert_eq!(used_for(&mut proxy, "m"), [0, 1]);
    assert_eq!(used_for(&mut proxy, "gpt-4"), [1]);
    for name in ["old", "other:8b"] {
        let id = proxy.route(for_model(name), &[]);
        assert_eq!(proxy.code(id), "model_not_found");
    }
}

#[test]
fn a_tag_is_no_adapter_on_an_engine_that_ignores_names() {
    let mut proxy = proxy(2);
    proxy.publish(|members| {
        members[0].set_engine(Engine::LlamaCpp);
        members[1].set_engine(Engine::Sglang);
    });
    assert_eq!(used_for(&mut proxy, "m:70b"), [1]);
    proxy.publish(|members| members[1].set_engine(Engine::TensorRtLlm));
    let id = proxy.route(for_model("m:70b"), &[]);
    assert_eq!(proxy.code(id), "model_not_found");
}
