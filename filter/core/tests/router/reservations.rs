//! Reservations: choosing a replica first, and sending the request later.

use serde_json::json;
use warmpath_core::model::messages::{PickRequest, Reservation, ShimCall, Task};
use warmpath_core::{RESERVATION_HEADER, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Proxy, one_at_a_time};
use crate::rig::{RigExt, request};

const TOKEN: &str = "00112233445566778899aabbccddeeff";

fn body() -> String {
    json!({"model": "m", "prompt": "word ".repeat(1000)}).to_string()
}

fn pick() -> PickRequest {
    PickRequest {
        path: "/v1/completions".into(),
        body: body().into(),
        ..PickRequest::default()
    }
}

fn reserve(proxy: &mut Proxy) -> u64 {
    let reservation = Some(Reservation {
        token: TOKEN.into(),
        lifetime_millis: 30_000,
    });
    proxy.command(Task::Pick(PickRequest {
        reservation,
        ..pick()
    }))
}

fn dispatch(proxy: &mut Proxy, token: &str) -> RequestId {
    proxy.route(request(&body()), &[(RESERVATION_HEADER, token)])
}

fn status(proxy: &Proxy, command: u64) -> u32 {
    proxy
        .result(command)
        .unwrap()
        .refusal
        .as_ref()
        .map_or(200, |reply| reply.status)
}

/// The gauge of reservations, and the slots that are taken.
fn held(proxy: &Proxy) -> (u64, u64) {
    (proxy.pool().reservations(), proxy.rig.requests_in_flight())
}

fn with_reservation() -> Proxy {
    let mut proxy = Proxy::new(one_at_a_time(json!({})), 1);
    let command = reserve(&mut proxy);
    assert_eq!((status(&proxy, command), held(&proxy)), (200, (1, 1)));
    proxy
}

#[test]
fn example_9_an_abandoned_reservation_is_released_or_expires() {
    let mut proxy = with_reservation();
    let releases = [(); 2].map(|()| proxy.command(Task::Release(TOKEN.into())));
    assert_eq!(releases.map(|command| status(&proxy, command)), [200, 410]);
    assert_eq!(held(&proxy), (0, 0));

    reserve(&mut proxy);
    let waiter = proxy.send(8, &[]);
    (0..29).for_each(|_| proxy.wait_millis(1000));
    assert_eq!(proxy.waiters(), [waiter]);
    proxy.wait_millis(1000);
    proxy.finish(waiter);
    let late = dispatch(&mut proxy, TOKEN);
    assert_eq!(
        (proxy.code(late), held(&proxy)),
        ("invalid_reservation", (0, 0))
    );
}

#[test]
fn example_9_a_token_is_spent_once_and_no_waiter_takes_its_slot() {
    let mut proxy = with_reservation();
    let waiter = proxy.send(8, &[]);
    for wrong in ["", "ff112233445566778899aabbccddeeff", "\u{e9}"] {
        let id = dispatch(&mut proxy, wrong);
        assert_eq!(
            (proxy.code(id), held(&proxy)),
            ("invalid_reservation", (1, 1))
        );
    }
    let [first, second] = [(); 2].map(|()| dispatch(&mut proxy, TOKEN));
    assert_eq!(
        (proxy.code(second), held(&proxy)),
        ("invalid_reservation", (0, 1))
    );
    assert_eq!(proxy.waiters(), [waiter]);
    proxy.finish(first);
    proxy.finish(waiter);
    proxy.assert_idle();
}

#[test]
fn example_9_a_reservation_on_a_replica_that_left_fails_and_frees_its_slot() {
    let mut proxy = with_reservation();
    proxy.publish(|members| members[0].generation += 1);
    let id = dispatch(&mut proxy, TOKEN);
    assert_eq!(
        (proxy.code(id), held(&proxy)),
        ("reserved_replica_gone", (0, 0))
    );
}

#[test]
fn a_reservation_waits_its_turn_and_goes_with_its_caller() {
    let mut proxy = Proxy::full(json!({}));
    let [left, stayed] = [(); 2].map(|()| reserve(&mut proxy));
    proxy.command_as(left, Task::Cancel(()));
    assert!(proxy.result(stayed).is_none());
    proxy.finish(1);
    assert_eq!((status(&proxy, stayed), held(&proxy)), (200, (1, 1)));
    assert!(proxy.result(left).is_none());
}

#[test]
fn a_reservation_outlives_the_shim_and_a_broadcast_does_not() {
    let mut proxy = with_reservation();
    proxy.command(Task::CountLoad(ShimCall {
        pool: "default".into(),
        slot: 0,
    }));
    assert_eq!(
        held(&proxy),
        (1, 2),
        "a broadcast ignores the limit, and counts"
    );
    proxy.stop_shim();
    proxy.start_shim();
    assert_eq!(held(&proxy), (1, 1));
    let id = dispatch(&mut proxy, TOKEN);
    proxy.finish(id);
    proxy.assert_idle();
}

#[test]
fn a_pick_holds_nothing_needs_no_room_and_teaches_the_index() {
    let mut proxy = Proxy::new(json!({}), 3);
    let command = proxy.command(Task::Pick(pick()));
    assert_eq!(held(&proxy), (0, 0));
    let follower = proxy.route(request(&body()), &[]);
    assert_eq!(
        u32::from(proxy.slot(follower)),
        proxy.result(command).unwrap().slot
    );

    let mut proxy = Proxy::full(json!({"max_queued_requests": 1}));
    let picked = |proxy: &mut Proxy| {
        let command = proxy.command(Task::Pick(pick()));
        status(proxy, command)
    };
    assert_eq!(picked(&mut proxy), 200);
    let waiter = proxy.send(8, &[]);
    assert_eq!(picked(&mut proxy), 429);
    proxy.cancel(waiter);
    proxy.publish(Vec::clear);
    assert_eq!(picked(&mut proxy), 503);
}
