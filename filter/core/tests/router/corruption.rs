//! Corrupt shared data and forged messages cause no panic, no endless loop and no leaked booking.

use serde_json::json;
use warmpath_core::End;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::BookingHolder;
use warmpath_core::model::messages::{
    Debit, PageLoad, PoolReport, QueueReport, ReplicaLoad, Report, ShimCall, Task, Ticket,
};
use warmpath_core::shared::store::{Conflict, Entry, MemoryStore, Store};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::proxy::{Proxy, one_at_a_time, worker_of};
use crate::rig::{POOL, RigExt, prompt};

/// A store whose values are all read with `word` at index `place`.
struct Damaged {
    store: MemoryStore,
    place: usize,
    word: u64,
}

impl Store for Damaged {
    fn get(&self, key: &str) -> Entry {
        let mut entry = self.store.get(key);
        if let Some(word) = entry.bytes.as_chunks_mut().0.get_mut(self.place) {
            *word = self.word.to_le_bytes();
        }
        entry
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        self.store.swap(key, bytes, seen)
    }
}

#[test]
fn every_request_is_answered_whatever_word_of_shared_data_is_damaged() {
    let gate = gate("local-max-concurrency", json!({"limit": 100}));
    let settings = json!({"max_ongoing_requests": 3, "late_binding": false, "gate": gate});
    // As a float the first is NaN. The places cover a page's head and its first row.
    for word in [u64::MAX, f64::INFINITY.to_bits()] {
        for place in 0..56 {
            let mut proxy = Proxy::new(settings.clone(), 1);
            proxy.stop_shim();
            proxy.rig.workers = Vec::from_iter([(); 2].map(|()| {
                let store = proxy.rig.store.clone();
                proxy.rig.new_worker(Damaged { store, place, word })
            }));
            let ids = [(); 6].map(|()| proxy.route(prompt(&[(1, 600)]), &[]));
            let output_tokens = Some(8);
            let ends = [End::Cancelled, End::Failed, End::Answered { output_tokens }];
            for (id, end) in ids.into_iter().zip(ends) {
                let usage = Usage {
                    prompt_tokens: Some(600),
                    cached_tokens: Some(0),
                    output_tokens,
                };
                if !proxy.refused.contains_key(&id) {
                    let request = proxy.rig.workers[worker_of(id)].in_flight(id);
                    request.unwrap().record_usage(usage);
                }
                proxy.end(id, end);
            }
            if let Some(&id) = proxy.running.keys().next() {
                proxy.retry(id);
            }
            proxy.wait_millis(3_600_000);
            assert_eq!(proxy.waiters(), [0; 0], "{word:x} at {place}");
        }
    }
}

#[test]
fn a_plan_that_can_never_be_booked_waits_instead_of_spinning() {
    // Both legs go to a replica that has room for one.
    let mut proxy = Proxy::new(one_at_a_time(json!({})), 1);
    proxy.publish(|members| (members[0].bootstraps, members[0].prefills) = (true, true));
    let id = proxy.send(40, &[]);
    assert_eq!(
        (proxy.waiters(), proxy.rig.requests_in_flight()),
        (vec![id], 0)
    );
}

#[test]
fn a_command_cannot_take_the_id_of_a_request_or_of_another_command() {
    let mut proxy = Proxy::full(json!({}));
    let waiter = proxy.send(8, &[]);
    proxy.command_as(waiter, Task::Cancel(()));
    let occupy = Task::CountLoad(ShimCall {
        pool: "default".into(),
        slot: 0,
    });
    let command = proxy.command(occupy.clone());
    proxy.command_as(command, occupy);
    proxy.command_as(command, Task::Cancel(()));
    proxy.drain();
    assert_eq!(proxy.started, [1, waiter]);
    proxy.assert_idle();
}

#[test]
fn a_cancellation_from_another_worker_cannot_end_a_wait() {
    let mut proxy = Proxy::full(json!({}));
    let request = proxy.send(8, &[]);
    let worker = &mut proxy.rig.workers[worker_of(request)];
    let holder = BookingHolder {
        mailbox: 0,
        owner: worker.worker_id(),
        request,
    };
    worker.cancel_booking(holder, proxy.rig.now);
    proxy.drain();
    assert_eq!(proxy.started, [1, request]);
}

#[test]
fn the_scheduler_survives_the_largest_numbers() {
    let mut proxy = Proxy::new(
        json!({"gate": gate("local-max-concurrency", json!({"limit": 9}))}),
        1,
    );
    let check = proxy.rig.config.pools[0].admission.gates.checks()[0].clone();
    let load = ReplicaLoad {
        generation: 1,
        requests: u64::MAX,
        active_prefill_tokens: u64::MAX,
        ..ReplicaLoad::default()
    };
    let debit = Debit {
        epoch: u64::MAX,
        count: u64::MAX,
    };
    let first = QueueReport {
        tickets: vec![ticket(1)],
        ..QueueReport::default()
    };
    let second = QueueReport {
        tickets: vec![ticket(2)],
        debits: [(check.id, debit)].into(),
        ..QueueReport::default()
    };
    report(&mut proxy, 0, Vec::new(), first);
    report(&mut proxy, 0, vec![load], second.clone());
    report(&mut proxy, 1, vec![load], second);
    assert_eq!(proxy.pool().scheduler().room(&check), Some(0));
}

fn ticket(request: u64) -> Ticket {
    Ticket {
        request,
        tokens: 8,
        ..Ticket::default()
    }
}

/// Has the shim read a report that no worker wrote.
fn report(proxy: &mut Proxy, worker: usize, replicas: Vec<ReplicaLoad>, queue: QueueReport) {
    let page = PageLoad {
        page: 0,
        version: u64::MAX,
        replicas,
    };
    let pool = PoolReport {
        pages: Vec::from_iter((!page.replicas.is_empty()).then_some(page)),
        queue,
        ..PoolReport::default()
    };
    let report = Report {
        pools: [(POOL.into(), pool)].into(),
        ..Report::default()
    };
    let stream = proxy.rig.stream(worker).unwrap();
    proxy.rig.read_report(stream, report);
}

#[test]
fn a_ticket_that_a_report_repeats_gets_one_grant() {
    let mut proxy = Proxy::new(json!({"late_binding": false}), 1);
    let queue = QueueReport {
        tickets: vec![ticket(1), ticket(1)],
        ..QueueReport::default()
    };
    report(&mut proxy, 0, Vec::new(), queue);
    assert_eq!(proxy.rig.tap.grants, 1);
}
