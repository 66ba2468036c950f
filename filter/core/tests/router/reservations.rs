//! Choosing first and sending later.

use serde_json::json;
use warmpath_core::model::messages::{PickRequest, Reservation, ShimCall, Task};
use warmpath_core::{RESERVATION_HEADER, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::request;
use crate::site::{Site, one_at_a_time};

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

fn reserve(site: &mut Site) -> u64 {
    let reservation = Some(Reservation {
        token: TOKEN.into(),
        lifetime_millis: 30_000,
    });
    site.command(Task::Pick(PickRequest {
        reservation,
        ..pick()
    }))
}

fn dispatch(site: &mut Site, token: &str) -> RequestId {
    site.route(request(&body()), &[(RESERVATION_HEADER, token)])
}

fn status(site: &Site, command: u64) -> u32 {
    site.result(command)
        .unwrap()
        .refusal
        .as_ref()
        .map_or(200, |reply| reply.status)
}

/// The gauge of reservations, and the slots that are taken.
fn held(site: &Site) -> (u32, u64) {
    (
        site.shim.as_ref().unwrap().reserved.iter().sum(),
        site.rig.requests_in_flight(),
    )
}

fn reserved_site() -> Site {
    let mut site = Site::new(one_at_a_time(json!({})), 1);
    let command = reserve(&mut site);
    assert_eq!((status(&site, command), held(&site)), (200, (1, 1)));
    site
}

#[test]
fn example_9_an_abandoned_reservation_is_released_or_expires() {
    let mut site = reserved_site();
    let releases = [(); 2].map(|()| site.command(Task::Release(TOKEN.into())));
    assert_eq!(releases.map(|command| status(&site, command)), [200, 410]);
    assert_eq!(held(&site), (0, 0));

    reserve(&mut site);
    let waiter = site.send(8, &[]);
    (0..29).for_each(|_| site.wait_millis(1000));
    assert_eq!(site.waiters(), [waiter]);
    site.wait_millis(1000);
    site.finish(waiter);
    let late = dispatch(&mut site, TOKEN);
    assert_eq!(
        (site.code(late), held(&site)),
        ("invalid_reservation", (0, 0))
    );
}

#[test]
fn example_9_a_token_is_spent_once_and_no_waiter_takes_its_slot() {
    let mut site = reserved_site();
    let waiter = site.send(8, &[]);
    for wrong in ["", "ff112233445566778899aabbccddeeff", "\u{e9}"] {
        let id = dispatch(&mut site, wrong);
        assert_eq!(
            (site.code(id), held(&site)),
            ("invalid_reservation", (1, 1))
        );
    }
    let [first, second] = [(); 2].map(|()| dispatch(&mut site, TOKEN));
    assert_eq!(
        (site.code(second), held(&site)),
        ("invalid_reservation", (0, 1))
    );
    assert_eq!(site.waiters(), [waiter]);
    site.finish(first);
    site.finish(waiter);
    site.assert_idle();
}

#[test]
fn example_9_a_reservation_on_a_replica_that_left_fails_and_frees_its_slot() {
    let mut site = reserved_site();
    site.publish(|members| members[0].generation += 1);
    let id = dispatch(&mut site, TOKEN);
    assert_eq!(
        (site.code(id), held(&site)),
        ("reserved_replica_gone", (0, 0))
    );
}

#[test]
fn a_reservation_waits_its_turn_and_goes_with_its_caller() {
    let mut site = Site::full(json!({}));
    let [left, stayed] = [(); 2].map(|()| reserve(&mut site));
    site.command_as(left, Task::Cancel(()));
    assert!(site.result(stayed).is_none());
    site.finish(1);
    assert_eq!((status(&site, stayed), held(&site)), (200, (1, 1)));
    assert!(site.result(left).is_none());
}

#[test]
fn a_reservation_outlives_the_shim_and_a_broadcast_does_not() {
    let mut site = reserved_site();
    site.command(Task::CountLoad(ShimCall {
        pool: "default".into(),
        slot: 0,
    }));
    assert_eq!(
        held(&site),
        (1, 2),
        "a broadcast ignores the limit, and counts"
    );
    site.stop_shim();
    site.start_shim();
    assert_eq!(held(&site), (1, 1));
    let id = dispatch(&mut site, TOKEN);
    site.finish(id);
    site.assert_idle();
}

#[test]
fn a_pick_holds_nothing_needs_no_room_and_teaches_the_index() {
    let mut site = Site::new(json!({}), 3);
    let command = site.command(Task::Pick(pick()));
    assert_eq!(held(&site), (0, 0));
    let follower = site.route(request(&body()), &[]);
    assert_eq!(
        u32::from(site.slot(follower)),
        site.result(command).unwrap().slot
    );

    let mut site = Site::full(json!({"max_queued_requests": 1}));
    let picked = |site: &mut Site| {
        let command = site.command(Task::Pick(pick()));
        status(site, command)
    };
    assert_eq!(picked(&mut site), 200);
    let waiter = site.send(8, &[]);
    assert_eq!(picked(&mut site), 429);
    site.cancel(waiter);
    site.publish(Vec::clear);
    assert_eq!(picked(&mut site), 503);
}
