//! The limit on all the bodies that Envoy holds, and the minimum speed of an upload.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use proptest::prelude::*;
use serde_json::json;
use warmpath_core::admission::bodies::Progress;
use warmpath_core::shared::store::{Conflict, Entry, MemoryStore, Store};
use warmpath_core::{End, Outcome, Refusal, RequestId, TICK};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Proxy, worker_of};
use crate::rig::{Rig, RigExt, prompt, seeded};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const LIMIT: u64 = 64 * MIB;

/// Two workers and the uploads that they have aborted. A request id's parity picks the worker.
struct Uploads {
    rig: Rig,
    ended: BTreeMap<RequestId, Refusal>,
}

impl Uploads {
    fn new() -> Self {
        let mut rig = Rig::configured(json!({"max_queued_bytes": LIMIT}), 1);
        rig.publish(|_| {});
        Self {
            rig,
            ended: BTreeMap::new(),
        }
    }

    fn send(&mut self, id: RequestId, arrived: u64, announced: u64) -> Result<(), Refusal> {
        let progress = Progress {
            announced,
            arrived,
            is_over: arrived == announced,
        };
        self.rig.workers[worker_of(id)].hold_body(id, progress)
    }

    /// Whether a whole body finds room. It keeps the room until `finish`.
    fn takes(&mut self, id: RequestId, bytes: u64) -> bool {
        let is_taken = self.send(id, bytes, bytes).is_ok();
        if !is_taken {
            self.finish(id);
        }
        is_taken
    }

    fn finish(&mut self, id: RequestId) {
        self.rig.workers[worker_of(id)].close(id, End::Cancelled, self.rig.now);
    }

    fn wait_ticks(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.rig.now = self.rig.now + TICK;
            let mut ended = Vec::new();
            for worker in &mut self.rig.workers {
                worker.tick(self.rig.now);
                ended.extend(worker.review_uploads(self.rig.now));
            }
            for (id, outcome) in ended {
                let Outcome::Refuse(refusal) = outcome else {
                    panic!("{outcome:?}");
                };
                assert_eq!(self.ended.insert(id, refusal), None);
                self.finish(id);
            }
        }
    }

    fn codes(&self) -> Vec<(RequestId, &str)> {
        let ended = self.ended.iter();
        ended.map(|(id, refusal)| (*id, refusal.code())).collect()
    }
}

#[test]
fn the_workers_share_one_limit_and_a_finished_request_frees_its_part() {
    let mut uploads = Uploads::new();
    assert!(uploads.takes(1, 30 * MIB) && uploads.takes(2, 30 * MIB));
    assert!(!uploads.takes(3, 3 * MIB) && !uploads.takes(4, 3 * MIB));
    uploads.finish(1);
    assert!(uploads.takes(6, 30 * MIB));
}

#[test]
fn an_announced_length_takes_no_room() {
    let mut uploads = Uploads::new();
    for id in 1..=1000 {
        uploads.send(id, 10, 30 * MIB).unwrap();
    }
    assert!(uploads.takes(1001, 30 * MIB) && uploads.takes(1002, 30 * MIB));
}

#[test]
fn an_upload_that_cannot_fit_is_refused_before_it_takes_anothers_room() {
    let mut uploads = Uploads::new();
    assert!(uploads.takes(1, 30 * MIB));
    uploads.send(2, 29 * MIB, 30 * MIB).unwrap();
    let refusal = uploads.send(3, 0, 30 * MIB).unwrap_err();
    assert_eq!(refusal.code(), "queue_bytes_full");
    assert_eq!(uploads.send(3, 2 * MIB, 30 * MIB), Err(refusal));
    assert!(uploads.takes(2, 30 * MIB));

    // The client never finishes its upload, and still gets the refusal.
    uploads.wait_ticks(19);
    assert_eq!(uploads.codes(), []);
    uploads.wait_ticks(1);
    assert_eq!(uploads.codes(), [(3, "queue_bytes_full")]);
    assert_eq!(uploads.ended[&3].status(), 429);
}

#[test]
fn a_body_that_could_never_fit_is_too_large() {
    let mut uploads = Uploads::new();
    uploads.rig.tap.membership.settings = json!({"max_queued_bytes": "8MiB"}).to_string();
    uploads.rig.publish(|_| {});
    uploads.wait_ticks(1);
    let refusal = uploads.send(1, 0, 8 * MIB).unwrap_err();
    assert_eq!(refusal.status(), 413);
    assert!(refusal.to_string().contains("max_queued_bytes"));
    assert!(uploads.takes(2, 7 * MIB));
}

#[test]
fn no_flood_of_stalled_uploads_keeps_a_small_body_out() {
    for size in [30 * MIB, MIB, 200 * KIB, 10 * KIB] {
        for flooded in [[0, 1], [1, 1]] {
            let mut uploads = Uploads::new();
            for number in 0..LIMIT / size + 100 {
                let id = 100 + 2 * number + flooded[number as usize % 2];
                let _ = uploads.send(id, size - 1, size);
            }
            for id in [1, 2] {
                assert!(uploads.takes(id, 50 * KIB), "{size} {flooded:?}");
            }
            uploads.send(3, KIB, 50 * KIB).unwrap();
            uploads.send(3, 49 * KIB, 50 * KIB).unwrap();
        }
    }
}

#[test]
fn stalled_uploads_go_when_memory_is_short_and_not_before() {
    let mut uploads = Uploads::new();
    uploads.send(1, 29 * MIB, 30 * MIB).unwrap();
    uploads.wait_ticks(100);
    assert_eq!(uploads.codes(), []);
    assert!(uploads.takes(2, 30 * MIB));
    uploads.wait_ticks(1);
    assert_eq!(uploads.codes(), [(1, "upload_timeout")]);
    assert!(uploads.takes(4, 30 * MIB));
}

#[test]
fn a_body_that_finds_no_room_has_stalled_uploads_ended_on_every_worker() {
    for stalled in [1, 2] {
        let mut uploads = Uploads::new();
        uploads.send(stalled, 31 * MIB, 32 * MIB).unwrap();
        uploads.wait_ticks(20);
        // The body's own worker makes room at once. Another worker does so before the client retries.
        assert_eq!(uploads.takes(4, 32 * MIB), stalled == 2);
        uploads.finish(4);
        uploads.wait_ticks(1);
        assert_eq!(uploads.codes(), [(stalled, "upload_timeout")]);
        assert!(uploads.takes(6, 32 * MIB));
    }
}

#[test]
fn a_trickle_does_not_keep_much_memory_from_others() {
    let mut uploads = Uploads::new();
    for tick in 0..30 {
        for id in [1, 2] {
            if !uploads.ended.contains_key(&id) {
                uploads.send(id, 29 * MIB + tick * KIB, 30 * MIB).unwrap();
            }
        }
        uploads.wait_ticks(1);
    }
    assert!(uploads.takes(3, 30 * MIB));
}

#[test]
fn a_trickle_times_out_and_a_slow_line_does_not() {
    let mut uploads = Uploads::new();
    uploads.send(1, 0, MIB).unwrap();
    for second in 0..300 {
        if !uploads.ended.contains_key(&2) {
            uploads.send(2, 100 * KIB + 10 * second, MIB).unwrap();
        }
        uploads.send(3, 2 * KIB * second, MIB).unwrap();
        uploads.wait_ticks(10);
        assert_eq!(uploads.ended.contains_key(&1), second >= 29);
        assert_eq!(uploads.ended.contains_key(&2), second >= 30);
    }
    assert_eq!(uploads.ended[&2].status(), 408);
    assert!(uploads.takes(3, MIB));
    uploads.wait_ticks(600);
    assert_eq!(uploads.ended.len(), 2);
}

#[test]
fn a_crashed_workers_bodies_are_reaped() {
    let mut uploads = Uploads::new();
    assert!(uploads.takes(1, 30 * MIB) && uploads.takes(3, 30 * MIB));
    uploads.rig.workers[1] = uploads.rig.new_worker(uploads.rig.store.clone());
    assert!(!uploads.takes(2, 30 * MIB));
    uploads.wait_ticks(110);
    assert!(uploads.takes(2, 30 * MIB) && uploads.takes(5, 30 * MIB));
}

#[test]
fn a_pool_with_no_replica_answers_503_to_a_body_without_room() {
    let mut uploads = Uploads::new();
    uploads.rig.publish(Vec::clear);
    assert!(uploads.takes(1, 32 * MIB));
    uploads.send(2, 0, 32 * MIB).unwrap_err();
    uploads.wait_ticks(20);
    assert_eq!(uploads.codes(), [(2, "no_replica")]);
}

#[test]
fn waiters_leave_room_to_read_a_request_that_need_not_wait() {
    let mut proxy = Proxy::full(json!({"max_queued_bytes": LIMIT}));
    let mut request = prompt(&[(1, 8)]);
    request.body_bytes = MIB;
    for _ in 0..64 {
        proxy.route(request.clone(), &[]);
    }
    assert_eq!(proxy.waiters().len(), 62);
}

struct Counting(MemoryStore, Rc<Cell<u32>>);

impl Store for Counting {
    fn get(&self, key: &str) -> Entry {
        self.1.update(|reads| reads + 1);
        self.0.get(key)
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        self.0.swap(key, bytes, seen)
    }
}

#[test]
fn small_bodies_come_and_go_without_shared_data() {
    let (mut uploads, reads) = (Uploads::new(), Rc::<Cell<u32>>::default());
    let store = Counting(uploads.rig.store.clone(), reads.clone());
    uploads.rig.workers[0] = uploads.rig.new_worker(store);
    assert!(uploads.takes(2, 10 * KIB));
    reads.set(0);
    for id in (4..2000).step_by(2) {
        assert!(uploads.takes(id, 50 * KIB));
        uploads.finish(id - 2);
    }
    assert_eq!(reads.get(), 0);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn bodies_never_exceed_the_limit_and_leave_nothing_behind(
        steps in prop::collection::vec((1..12u64, 0..25u32, 0..8u8), 1..200),
    ) {
        let mut uploads = Uploads::new();
        let mut arrived = BTreeMap::<RequestId, u64>::new();
        for (id, magnitude, action) in steps {
            let bytes = arrived.remove(&id).unwrap_or(0) + (1 << magnitude);
            if action == 0 || bytes > 32 * MIB || uploads.send(id, bytes, 0).is_err() {
                uploads.finish(id);
            } else {
                arrived.insert(id, bytes);
            }
            uploads.wait_ticks(u32::from(action) + 1);
            for id in std::mem::take(&mut uploads.ended).keys() {
                arrived.remove(id);
            }
            prop_assert!(arrived.values().sum::<u64>() <= LIMIT);
        }
        arrived.keys().for_each(|id| uploads.finish(*id));
        uploads.wait_ticks(10);
        prop_assert!(uploads.takes(20, 31 * MIB) && uploads.takes(22, 31 * MIB));
    }
}
