//! Every booking ends exactly once, whatever becomes of its request or its owner.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::*;
use warmpath_core::model::BookingHolder;
use warmpath_core::shared::store::{Conflict, Entry, MemoryStore, Store};
use warmpath_core::{End, Outcome, Request, Router, Time};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Rig, RigExt, Sent, prompt, seeded};

#[derive(Clone, Debug)]
enum Step {
    Send { opening: u32, tokens: u32 },
    FirstToken(usize),
    Finish(usize),
    Cut(usize),
    Restart(usize),
    Wait,
    ClockStepsBack,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..3u32, 0..400u32).prop_map(|(opening, tokens)| Step::Send { opening, tokens }),
        2 => (0..40usize).prop_map(Step::FirstToken),
        2 => (0..40usize).prop_map(Step::Finish),
        2 => (0..40usize).prop_map(Step::Cut),
        1 => (0..10usize).prop_map(Step::Restart),
        1 => Just(Step::Wait),
        1 => Just(Step::ClockStepsBack),
    ]
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn the_ledger_counts_exactly_the_open_requests(steps in prop::collection::vec(step(), 1..60)) {
        let mut rig = Rig::with_policy("eta", 10);
        // Ended requests stay in the list, so steps also hit those a second time.
        let mut sent: Vec<(Sent, bool)> = Vec::new();
        for step in steps {
            match step {
                Step::Send { opening, tokens } => sent.push((rig.send(prompt(&[(opening, 128), (tokens, tokens)])), true)),
                Step::FirstToken(index) => if let Some((request, is_open)) = sent.get(index % sent.len().max(1)) {
                    let in_flight = rig.workers[request.worker].in_flight(request.id);
                    assert_eq!(in_flight.map(|mut request| request.first_token(rig.now)).is_some(), *is_open);
                },
                Step::Finish(index) | Step::Cut(index) => if let Some((request, is_open)) = { let count = sent.len().max(1); sent.get_mut(index % count) } {
                    let end = if matches!(step, Step::Cut(_)) { End::Cancelled } else { End::Answered { output_tokens: Some(9) } };
                    rig.workers[request.worker].close(request.id, end, rig.now);
                    *is_open = false;
                },
                Step::Restart(slot) => drop(rig.publish(|members| members[slot].cache_epoch += 1)),
                Step::Wait => drop(rig.wait(1)),
                Step::ClockStepsBack => rig.now = Time::after_origin(rig.now.since(Time::default()) - Duration::from_secs(3)),
            }
            for (slot, load) in rig.loads() {
                let open = sent.iter().filter(|(request, is_open)| *is_open && request.slot == slot).count();
                prop_assert_eq!(load.requests, open as u64);
                prop_assert!(load.prefill_rate.is_finite() && load.prefill_rate > 0.0);
            }
        }
        sent.into_iter().for_each(|(request, _)| rig.finish(request));
        for load in rig.loads().values() {
            prop_assert_eq!((load.requests, load.prefill_tokens, load.pinned_tokens), (0, 0, 0));
        }
    }
}

#[test]
fn the_first_token_ends_the_prefill_and_nothing_else() {
    let mut rig = Rig::with_policy("eta", 1);
    let sent = rig.send(prompt(&[(1, 640)]));
    let load = |rig: &Rig| {
        rig.loads()
            .values()
            .map(|load| (load.requests, load.prefill_tokens, load.pinned_tokens))
            .next()
    };
    assert_eq!(load(&rig), Some((1, 640, 640)));
    rig.workers[sent.worker]
        .in_flight(sent.id)
        .unwrap()
        .first_token(rig.now);
    assert_eq!(load(&rig), Some((1, 0, 640)));
}

#[test]
fn a_crashed_workers_bookings_are_reaped() {
    let mut rig = Rig::with_policy("eta", 2);
    rig.send(Request::default());
    rig.send(Request::default());
    rig.workers.pop();
    rig.wait(5);
    assert_eq!(rig.requests_in_flight(), 2);
    rig.wait(7);
    assert_eq!(rig.requests_in_flight(), 1);
}

#[test]
fn a_worker_that_was_only_stalled_puts_its_bookings_back() {
    let mut rig = Rig::with_policy("eta", 2);
    let sent = rig.send(Request::default());
    let stalled = rig.workers.remove(sent.worker);
    rig.wait(12);
    assert_eq!(rig.requests_in_flight(), 0);
    rig.workers.insert(sent.worker, stalled);
    rig.wait(2);
    assert_eq!(rig.requests_in_flight(), 1);
    rig.finish(sent);
    assert_eq!(rig.requests_in_flight(), 0);
}

#[test]
fn a_slots_new_occupant_inherits_neither_load_nor_cache() {
    let mut rig = Rig::with_policy("eta", 1);
    let old = rig.send(prompt(&[(1, 640)]));
    rig.publish(|members| members[0].generation += 1);
    assert_eq!(rig.requests_in_flight(), 0);
    rig.send(Request::default());
    rig.finish(old);
    assert_eq!(rig.requests_in_flight(), 1);
    assert_eq!(rig.cached(prompt(&[(1, 640)])), 0);
}

#[test]
fn only_its_owner_cancels_a_failed_attempt() {
    let mut rig = Rig::with_policy("eta", 2);
    let (first, second) = (rig.send(Request::default()), rig.send(Request::default()));
    let holder = BookingHolder {
        mailbox: 0,
        owner: rig.workers[first.worker].worker_id(),
        request: second.id,
    };
    rig.workers[second.worker].cancel_booking(holder, rig.now);
    assert_eq!(rig.requests_in_flight(), 2);
    rig.workers[first.worker].cancel_booking(
        BookingHolder {
            request: first.id,
            ..holder
        },
        rig.now,
    );
    assert_eq!(rig.requests_in_flight(), 1);
}

/// Lets another worker route a request between this worker's read and its write.
struct Racing {
    store: MemoryStore,
    rival: Rc<RefCell<Option<(Router, Time)>>>,
}

impl Store for Racing {
    fn get(&self, key: &str) -> Entry {
        self.store.get(key)
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        if let Some((mut rival, now)) = self.rival.take() {
            assert!(matches!(
                rival.route(1, Request::default(), &|_| None, now),
                Outcome::Forward(_)
            ));
        }
        self.store.swap(key, bytes, seen)
    }
}

#[test]
fn two_workers_that_race_for_one_replica_end_on_two() {
    let rig = Rig::with_policy("least-request", 2);
    let rival = Rc::default();
    let mut worker = rig.new_worker(Racing {
        store: rig.store.clone(),
        rival: Rc::clone(&rival),
    });
    rival.replace(Some((rig.new_worker(rig.store.clone()), rig.now)));
    worker.route(1, Request::default(), &|_| None, rig.now);
    assert!(rig.loads().values().all(|load| load.requests == 1));
    assert_eq!(
        [(); 2].map(|()| worker.take_report(rig.now).retries),
        [1, 0]
    );
}
