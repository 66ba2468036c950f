//! Replicas that fail requests, or hang.

use std::time::Duration;

use serde_json::json;
use warmpath_core::inspect::reply::Fault;
use warmpath_core::model::Slot;
use warmpath_core::{Delivery, End, Request};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::Proxy;
use crate::rig::{ANSWERED, Rig, RigExt, prompt, request};

fn proxy() -> Proxy {
    Proxy::new(json!({"policy": "round-robin"}), 2)
}

/// Sends ten requests a second, which end at once as `end` says. Returns how many each replica got.
fn serve(proxy: &mut Proxy, seconds: u64, end: impl Fn(Slot) -> End) -> [u64; 2] {
    let mut counts = [0; 2];
    for _ in 0..10 * seconds {
        let id = proxy.send(8, &[]);
        let slot = proxy.slot(id);
        counts[usize::from(slot)] += 1;
        proxy.end(id, end(slot));
        proxy.wait_millis(100);
    }
    counts
}

#[test]
fn a_failing_replica_gets_only_ever_rarer_trials_until_one_succeeds() {
    let mut proxy = proxy();
    let first_fails = |slot| if slot == 0 { End::Failed } else { ANSWERED };
    // Three failures eject the replica. It then gets trial requests after 1, 2, 4, 8 and 16 s.
    assert_eq!(serve(&mut proxy, 60, first_fails)[0], 8);
    serve(&mut proxy, 5, |_| ANSWERED);
    assert_eq!(serve(&mut proxy, 10, |_| ANSWERED), [50, 50]);
}

#[test]
fn what_is_declined_or_abandoned_in_good_time_never_counts() {
    for end in [End::Declined, End::Cancelled] {
        let counts = serve(
            &mut proxy(),
            20,
            |slot| if slot == 0 { end } else { ANSWERED },
        );
        assert_eq!(counts, [100, 100]);
    }
}

#[test]
fn a_pool_that_fails_as_a_whole_is_still_served_and_recovers_as_a_whole() {
    let mut proxy = proxy();
    assert_eq!(serve(&mut proxy, 60, |_| End::Failed), [300, 300]);
    serve(&mut proxy, 2, |_| ANSWERED);
    assert_eq!(serve(&mut proxy, 10, |_| ANSWERED), [50, 50]);
}

#[test]
fn a_replica_that_hangs_on_a_request_is_skipped_until_it_answers() {
    let whole = request(r#"{"model": "m", "prompt": "hello", "max_tokens": 40}"#);
    // An unstreamed reply is allowed the time to generate its tokens.
    for (unstreamed, due) in [(None, 5), (Some(whole), 15)] {
        let mut proxy = proxy();
        let stuck = match unstreamed {
            Some(whole) => proxy.route(whole, &[]),
            None => proxy.send(8, &[]),
        };
        assert_eq!(proxy.slot(stuck), 0);
        (1..due).for_each(|_| proxy.wait_millis(1000));
        let probes = [(); 2].map(|()| proxy.send(8, &[]));
        assert_eq!(probes.map(|id| proxy.slot(id)), [1, 0]);
        proxy.finish(probes[0]);
        proxy.wait_millis(1100);
        assert_eq!(serve(&mut proxy, 30, |_| ANSWERED)[0], 0);
        proxy.finish(stuck);
        assert_eq!(serve(&mut proxy, 1, |_| ANSWERED), [5, 5]);
    }
}

#[test]
fn a_client_that_gives_up_on_a_hung_replica_does_not_clear_it() {
    let mut proxy = proxy();
    let stuck = proxy.send(8, &[]);
    proxy.wait_millis(6000);
    proxy.cancel(stuck);
    // No client's request tests the replica, and the ledger tells the shim to probe it.
    assert_eq!(serve(&mut proxy, 50, |_| ANSWERED)[0], 0);
    assert_eq!(proxy.rig.loads()[&0].answer_due_micros, Some(0));
}

#[test]
fn a_replica_that_fails_after_its_first_token_is_ejected_and_not_taken_for_fast() {
    let mut rig = Rig::with_policy("eta", 2);
    let mut drawn = 0;
    for name in 0..100 {
        let sent = rig.send(prompt(&[(name, 5000)]));
        let (millis, end) = [(1, End::Failed), (500, ANSWERED)][usize::from(sent.slot)];
        drawn += u32::from(sent.slot == 0);
        rig.now = rig.now + Duration::from_millis(millis);
        rig.workers[sent.worker]
            .in_flight(sent.id)
            .unwrap()
            .first_token(rig.now);
        rig.workers[sent.worker].close(sent.id, end, rig.now);
    }
    assert!(drawn <= 8, "{drawn}");
    assert!(rig.loads()[&0].prefill_rate <= 10_000.0);
}

#[test]
fn a_cache_miss_is_neither_a_hang_nor_slowness() {
    for is_streamed in [true, false] {
        let mut rig = Rig::with_policy("eta", 2);
        let ask = |rig: &mut Rig, mut request: Request, seconds| {
            if !is_streamed {
                (request.delivery, request.max_tokens) = (Delivery::Whole, Some(1));
            }
            let sent = rig.send(request);
            rig.wait(seconds);
            (sent, move |rig: &mut Rig| {
                if is_streamed {
                    rig.workers[sent.worker]
                        .in_flight(sent.id)
                        .unwrap()
                        .first_token(rig.now);
                }
                let output_tokens = Some(1);
                rig.workers[sent.worker].close(sent.id, End::Answered { output_tokens }, rig.now);
            })
        };
        let long = || prompt(&[(1, 90_000)]);
        let (first, answer) = ask(&mut rig, long(), 9);
        answer(&mut rig);
        let rate = rig.loads()[&first.slot].prefill_rate;

        // The engine has lost the prompt, and takes as long again.
        let (second, answer) = ask(&mut rig, long(), 9);
        assert_eq!(second.slot, first.slot);
        assert!(rig.loads()[&first.slot].answer_due_micros > Some(0));
        let neighbour = rig.send(prompt(&[(1, 20_000), (2, 100)]));
        assert_eq!(neighbour.slot, first.slot);
        answer(&mut rig);
        let after = rig.loads()[&first.slot].prefill_rate;
        assert!(after >= 0.95 * rate, "{rate} to {after}");
    }
}

#[test]
fn a_prompt_that_was_refused_or_cancelled_is_not_believed_cached() {
    for end in [End::Declined, End::Failed, End::Cancelled] {
        let mut rig = Rig::with_policy("eta", 1);
        let (turn, next) = ([(1, 6400)], [(1, 6400), (2, 64_000)]);
        rig.serve(prompt(&turn));
        for unworked in [&next[..], &[(3, 6400)]] {
            let sent = rig.send(prompt(unworked));
            rig.workers[sent.worker].close(sent.id, end, rig.now);
        }
        assert_eq!(rig.loads()[&0].indexed_tokens, 6400);
        assert_eq!(rig.cached(prompt(&next)), 6400);
        assert_eq!(rig.cached(prompt(&[(3, 6400)])), 0);
    }
}

#[test]
fn a_cancelled_prompt_stays_cached_if_it_was_prefilled_or_sent_again() {
    let mut rig = Rig::with_policy("eta", 1);
    let [prefilled, cancelled, _twin] = [1, 2, 2].map(|name| rig.send(prompt(&[(name, 6400)])));
    rig.workers[prefilled.worker]
        .in_flight(prefilled.id)
        .unwrap()
        .first_token(rig.now);
    for (sent, name) in [(prefilled, 1), (cancelled, 2)] {
        rig.workers[sent.worker].close(sent.id, End::Cancelled, rig.now);
        assert_eq!(rig.cached(prompt(&[(name, 6400)])), 6400);
    }
}

#[test]
fn a_rejection_is_doubted_only_while_another_replica_rejects_nothing() {
    let mut rig = Rig::with_policy("round-robin", 2);
    let mut reject_on = |slot| loop {
        let sent = rig.send(prompt(&[(1, 64)]));
        let worker = &mut rig.workers[sent.worker];
        let retry = (sent.slot == slot).then(|| {
            worker
                .in_flight(sent.id)
                .unwrap()
                .retry(Fault::Rejected, rig.now)
        });
        worker.close(sent.id, End::Declined, rig.now);
        if let Some(retry) = retry {
            break retry.is_some();
        }
    };
    let doubted = [0, 0, 0, 1, 0, 0, 0].map(&mut reject_on);
    assert_eq!(doubted, [false, false, true, false, false, false, false]);
}

#[test]
fn a_long_attempt_is_followed_by_only_one_more() {
    for fault in [Fault::Unavailable, Fault::Failed] {
        let mut rig = Rig::with_policy("round-robin", 8);
        let mut request = prompt(&[(1, 64)]);
        let mut generations = 0;
        loop {
            let sent = rig.send(request.clone());
            generations += 1;
            rig.wait(20);
            let Some(retry) = rig.workers[sent.worker]
                .in_flight(sent.id)
                .unwrap()
                .retry(fault, rig.now)
            else {
                break;
            };
            request.runs = retry.runs;
        }
        assert_eq!(generations, 2);
    }
}

#[test]
fn a_waiter_is_not_granted_an_ejected_replica_but_is_its_trial() {
    let mut proxy = Proxy::new(
        json!({"policy": "round-robin", "max_ongoing_requests": 1, "hang_timeout": "1m"}),
        2,
    );
    proxy.send(8, &[]);
    for _ in 0..3 {
        let id = proxy.send(8, &[]);
        proxy.end(id, End::Failed);
    }
    let waiter = proxy.send(8, &[]);
    proxy.wait_millis(999);
    assert_eq!(proxy.waiters(), [waiter]);
    let now = proxy.rig.now;
    assert!(
        proxy
            .pool()
            .scheduler()
            .next_deadline()
            .is_some_and(|timer| timer.since(now).as_millis() <= 1)
    );
    proxy.wait_millis(2);
    assert_eq!(proxy.slot(waiter), 1);
}

#[test]
fn a_booking_moves_to_the_host_that_envoy_really_used() {
    let mut proxy = proxy();
    for (address, loads) in [("127.0.0.1:8001", [0, 1]), ("10.0.0.9:1", [0, 1])] {
        let id = proxy.send(8, &[]);
        let now = proxy.rig.now;
        proxy.rig.workers[crate::proxy::worker_of(id)]
            .in_flight(id)
            .unwrap()
            .served_by(address, now);
        assert_eq!([0, 1].map(|slot| proxy.rig.loads()[&slot].requests), loads);
    }
    proxy.drain();
    proxy.assert_idle();
}
