//! What holds after any sequence of operations.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::prelude::*;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Waiter, at, queue, seeded, waiter};

#[derive(Clone, Debug)]
enum Step {
    Push(u8, Waiter),
    Remove(u8),
    Move(u8, u8),
    /// With one bit for each lane of each class.
    Pop {
        open: u16,
    },
    Refund,
}

fn any_waiter() -> impl Strategy<Value = Waiter> {
    let tokens = || prop_oneof![0..500u32, Just(u32::MAX)];
    let place = (0..3u16, 0..3u8, 0..4u64, 0..60u64);
    (place, tokens(), tokens(), any::<i32>(), -1..2i64).prop_map(
        |((class, lane, tenant, second), raw, cached, priority, strict_priority)| Waiter {
            lane,
            tenant,
            arrived: at(second),
            priority,
            strict_priority,
            ..waiter(class, raw, cached)
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..24u8, any_waiter()).prop_map(|(key, waiter)| Step::Push(key, waiter)),
        1 => (0..24u8).prop_map(Step::Remove),
        1 => (0..24u8, 0..3u8).prop_map(|(key, lane)| Step::Move(key, lane)),
        3 => any::<u16>().prop_map(|open| Step::Pop { open }),
        1 => Just(Step::Refund),
    ]
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn each_waiter_leaves_once_and_none_waits_in_an_open_lane(steps in vec(any_step(), 0..150)) {
        let mut queue = queue(&[
            "quantum: 1, queue_policy: eta",
            "quantum: 300, queue_policy: wspt",
            "quantum: 18446744073709551615",
        ]);
        let mut waiting = BTreeMap::new();
        let mut granted = Vec::new();
        for (second, step) in (0..).zip(steps) {
            match step {
                Step::Push(key, waiter) => {
                    queue.push(key, waiter);
                    waiting.insert(key, waiter);
                }
                Step::Remove(key) => prop_assert_eq!(queue.remove(key), waiting.remove(&key)),
                Step::Move(key, lane) => {
                    queue.move_to_lane(key, lane);
                    waiting.entry(key).and_modify(|waiter| waiter.lane = lane);
                }
                Step::Pop { open } => {
                    let is_open = |class, lane| open >> (class * 3 + u16::from(lane)) & 1 == 1;
                    let mut ready = waiting.clone();
                    ready.retain(|_, waiter| is_open(waiter.class, waiter.lane));
                    let popped = queue.pop(at(second), |class, lane, _| is_open(class, lane));
                    prop_assert_eq!(popped.is_none(), ready.is_empty());
                    if let Some((key, waiter)) = popped {
                        prop_assert_eq!(ready.get(&key), Some(&waiter));
                        ready.retain(|_, other| other.class == waiter.class);
                        let highest = ready.values().map(|other| other.strict_priority).max();
                        prop_assert_eq!(highest, Some(waiter.strict_priority));
                        waiting.remove(&key);
                        granted.push((key, waiter));
                    }
                }
                Step::Refund => {
                    if let Some((key, waiter)) = granted.pop() {
                        queue.refund(key, waiter);
                        waiting.insert(key, waiter);
                    }
                }
            }
            prop_assert_eq!(queue.len(), waiting.len());
            let lanes: BTreeSet<_> = waiting.values().map(|w| (w.class, w.lane)).collect();
            prop_assert!(queue.lanes().eq(lanes));
            let raw: u64 = waiting.values().map(|waiter| u64::from(waiter.raw)).sum();
            let usages = (0..3).map(|class| queue.usage(class));
            prop_assert_eq!(usages.map(|usage| usage.cached + usage.uncached).sum::<u64>(), raw);
        }
        let rest: BTreeMap<_, _> = std::iter::from_fn(|| queue.pop(at(0), |_, _, _| true)).collect();
        prop_assert_eq!(rest, waiting);
        prop_assert!(queue.is_empty());
    }

    #[test]
    fn backlogged_classes_stay_within_a_quantum_and_a_request_of_their_weights(
        quanta in vec(prop_oneof![1..2000u32, 50..150u32], 2..5),
        costs in vec(1..=500u32, 400),
    ) {
        let settings: Vec<_> = quanta.iter().map(|quantum| format!("quantum: {quantum}")).collect();
        let mut queue = queue(&settings);
        let mut arrivals = costs.iter().copied().enumerate();
        for (class, (key, cost)) in (0..quanta.len() as u16).cycle().zip(&mut arrivals).take(8) {
            queue.push(key, waiter(class, cost, 0));
        }
        let mut served = vec![0.0; quanta.len()];
        for (key, cost) in arrivals {
            let (_, popped) = queue.pop(at(0), |_, _, _| true).unwrap();
            prop_assert_eq!(queue.pop(at(0), |_, _, _| false), None);
            queue.push(key, waiter(popped.class, cost, 0));
            served[usize::from(popped.class)] += f64::from(popped.raw);

            // Some one number of rounds must explain what every class was served.
            let (mut fewest, mut most) = (0.0, f64::INFINITY);
            for (served, &quantum) in served.iter().zip(&quanta) {
                let (quantum, slack) = (f64::from(quantum), f64::from(quantum + 500));
                fewest = ((served - slack) / quantum).max(fewest);
                most = ((served + slack) / quantum).min(most);
            }
            prop_assert!(fewest <= most, "{served:?}");
        }
    }
}
