//! Figures that no sound worker or shim would write cost no panic, no endless loop and no booking.

use serde_json::json;
use warmpath_control::scheduler::{Action, Event};
use warmpath_core::End;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::BookingHolder;
use warmpath_core::model::messages::{Debit, QueueReport, ReplicaLoad, ShimCall, Task, Ticket};
use warmpath_core::shared::store::{Conflict, Entry, MemoryStore, Store};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::rig::prompt;
use crate::site::{Site, one_at_a_time, worker_of};

/// Every value that is read from it has `word` at one place.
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
            let mut site = Site::new(settings.clone(), 1);
            site.stop_shim();
            site.rig.workers = Vec::from_iter([(); 2].map(|()| {
                let store = site.rig.store.clone();
                site.rig.worker(Damaged { store, place, word })
            }));
            let ids = [(); 6].map(|()| site.route(prompt(&[(1, 600)]), &[]));
            let output_tokens = Some(8);
            let ends = [End::Cancelled, End::Failed, End::Answered { output_tokens }];
            for (id, end) in ids.into_iter().zip(ends) {
                let usage = Usage {
                    prompt_tokens: Some(600),
                    cached_tokens: Some(0),
                    output_tokens,
                };
                site.rig.workers[worker_of(id)]
                    .in_flight(id)
                    .unwrap()
                    .record_usage(usage);
                site.end(id, end);
            }
            if let Some(&id) = site.running.keys().next() {
                site.bounce(id);
            }
            site.wait_millis(3_600_000);
            assert_eq!(site.waiters(), [0; 0], "{word:x} at {place}");
        }
    }
}

#[test]
fn a_plan_that_can_never_be_booked_waits_instead_of_spinning() {
    // Both legs go to a replica that has room for one.
    let mut site = Site::new(one_at_a_time(json!({})), 1);
    site.publish(|members| (members[0].bootstraps, members[0].prefills) = (true, true));
    let id = site.send(40, &[]);
    assert_eq!(
        (site.waiters(), site.rig.requests_in_flight()),
        (vec![id], 0)
    );
}

#[test]
fn a_command_cannot_take_the_id_of_a_request_or_of_another_command() {
    let mut site = Site::full(json!({}));
    let waiter = site.send(8, &[]);
    site.command_as(waiter, Task::Cancel(()));
    let occupy = Task::CountLoad(ShimCall {
        pool: "default".into(),
        slot: 0,
    });
    let command = site.command(occupy.clone());
    site.command_as(command, occupy);
    site.command_as(command, Task::Cancel(()));
    site.drain();
    assert_eq!(site.started, [1, waiter]);
    site.assert_idle();
}

#[test]
fn mail_cannot_end_a_wait() {
    let mut site = Site::full(json!({}));
    let request = site.send(8, &[]);
    let worker = &mut site.rig.workers[worker_of(request)];
    let holder = BookingHolder {
        mailbox: 0,
        owner: worker.worker_id(),
        request,
    };
    worker.cancel_booking(holder, site.rig.now);
    site.drain();
    assert_eq!(site.started, [1, request]);
}

#[test]
fn the_scheduler_outlasts_the_largest_figures() {
    let mut site = Site::new(
        json!({"gate": gate("local-max-concurrency", json!({"limit": 9}))}),
        1,
    );
    let check = site.rig.config.pools[0].admission.gates.checks()[0].clone();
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
    report(&mut site, 0, Vec::new(), first);
    report(&mut site, 0, vec![load], second.clone());
    report(&mut site, 1, vec![load], second);
    assert_eq!(site.shim.unwrap().scheduler.room(&check), Some(0));
}

fn ticket(request: u64) -> Ticket {
    Ticket {
        request,
        tokens: 8,
        ..Ticket::default()
    }
}

fn report(
    site: &mut Site,
    filter: u64,
    loads: Vec<ReplicaLoad>,
    queue: QueueReport,
) -> Vec<Action> {
    let (scheduler, mut actions) = (&mut site.shim.as_mut().unwrap().scheduler, Vec::new());
    let event = Event::Report {
        filter,
        loads,
        queue,
    };
    scheduler.handle(site.rig.now, event, &mut actions);
    actions
}

#[test]
fn a_ticket_that_a_report_repeats_gets_one_grant() {
    let mut site = Site::new(json!({"late_binding": false}), 1);
    let queue = QueueReport {
        tickets: vec![ticket(1), ticket(1)],
        ..QueueReport::default()
    };
    assert_eq!(report(&mut site, 0, Vec::new(), queue).len(), 1);
}
