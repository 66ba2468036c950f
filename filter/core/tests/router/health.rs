//! Replicas that fail requests, or sit on them.

use serde_json::json;
use warmpath_core::End;
use warmpath_core::fleet::Slot;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::request;
use crate::site::Site;

const FINE: End = End::Answered {
    output_tokens: None,
};

fn site() -> Site {
    Site::new(json!({"policy": "round-robin"}), 2)
}

/// Sends ten requests a second, which end at once as `end` says. Returns how many each replica got.
fn serve(site: &mut Site, seconds: u64, end: impl Fn(Slot) -> End) -> [u64; 2] {
    let mut counts = [0; 2];
    for _ in 0..10 * seconds {
        let id = site.send(8, &[]);
        let slot = site.slot(id);
        counts[usize::from(slot)] += 1;
        site.end(id, end(slot));
        site.wait_millis(100);
    }
    counts
}

#[test]
fn a_failing_replica_gets_only_ever_rarer_trials_until_one_succeeds() {
    let mut site = site();
    let first_fails = |slot| if slot == 0 { End::Failed } else { FINE };
    // Three to be ejected, and trials after 1, 2, 4, 8 and 16 s.
    assert_eq!(serve(&mut site, 60, first_fails)[0], 8);
    serve(&mut site, 5, |_| FINE);
    assert_eq!(serve(&mut site, 10, |_| FINE), [50, 50]);
}

#[test]
fn what_is_declined_or_abandoned_in_good_time_never_counts() {
    for end in [End::Declined, End::Cut] {
        let counts = serve(&mut site(), 20, |slot| if slot == 0 { end } else { FINE });
        assert_eq!(counts, [100, 100]);
    }
}

#[test]
fn a_pool_that_fails_as_a_whole_is_still_served_and_recovers_as_a_whole() {
    let mut site = site();
    assert_eq!(serve(&mut site, 60, |_| End::Failed), [300, 300]);
    serve(&mut site, 2, |_| FINE);
    assert_eq!(serve(&mut site, 10, |_| FINE), [50, 50]);
}

#[test]
fn a_replica_that_sits_on_a_request_is_passed_over_until_it_answers() {
    let whole = request(r#"{"model": "m", "prompt": "hello", "max_tokens": 40}"#);
    // An unstreamed reply is allowed the time to generate its tokens.
    for (unstreamed, due) in [(None, 5), (Some(whole), 15)] {
        let mut site = site();
        let stuck = match unstreamed {
            Some(whole) => site.route(whole, &[]),
            None => site.send(8, &[]),
        };
        assert_eq!(site.slot(stuck), 0);
        (1..due).for_each(|_| site.wait_millis(1000));
        let probes = [(); 2].map(|()| site.send(8, &[]));
        assert_eq!(probes.map(|id| site.slot(id)), [1, 0]);
        site.finish(probes[0]);
        site.wait_millis(1100);
        assert_eq!(serve(&mut site, 30, |_| FINE)[0], 0);
        site.finish(stuck);
        assert_eq!(serve(&mut site, 1, |_| FINE), [5, 5]);
    }
}

#[test]
fn a_client_that_gives_up_on_a_hung_replica_does_not_clear_it() {
    let mut site = site();
    let stuck = site.send(8, &[]);
    site.wait_millis(6000);
    site.cancel(stuck);
    assert_eq!(serve(&mut site, 1, |_| FINE)[0], 0);
}

#[test]
fn a_waiter_is_not_granted_an_ejected_replica_but_is_its_trial() {
    let mut site = Site::new(
        json!({"policy": "round-robin", "max_ongoing_requests": 1, "hang_timeout": "1m"}),
        2,
    );
    site.send(8, &[]);
    for _ in 0..3 {
        let id = site.send(8, &[]);
        site.end(id, End::Failed);
    }
    let waiter = site.send(8, &[]);
    site.wait_millis(999);
    assert_eq!(site.waiters(), [waiter]);
    let now = site.rig.now;
    assert!(
        site.shim
            .as_ref()
            .unwrap()
            .scheduler
            .next_deadline(now)
            .is_some_and(|timer| timer.since(now).as_millis() <= 1)
    );
    site.wait_millis(2);
    assert_eq!(site.slot(waiter), 1);
}

#[test]
fn a_booking_moves_to_the_host_that_envoy_really_used() {
    let mut site = site();
    for (address, loads) in [("127.0.0.1:8001", [0, 1]), ("10.0.0.9:1", [0, 1])] {
        let id = site.send(8, &[]);
        let now = site.rig.now;
        site.rig.workers[crate::site::worker_of(id)].served_by(id, address, now);
        assert_eq!([0, 1].map(|slot| site.rig.loads()[&slot].requests), loads);
    }
    site.drain();
    site.assert_idle();
}
