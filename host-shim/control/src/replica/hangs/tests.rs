use std::ops::Range;

use super::*;

const LIMITS: Limits = Limits {
    hang_timeout: Duration::from_secs(5),
    is_slow: false,
};

fn at(second: u64) -> Time {
    Time::after_origin(Duration::from_secs(second))
}

fn counters(pulse: u64) -> Option<Counters> {
    Some(Counters {
        pulse: Some(pulse as f64),
        tokens: 0,
        finished: 0,
        cache_usage: 0.0,
    })
}

/// A replica that was given a request at second 100, with its output due so many seconds later.
fn owing(due: Option<u64>) -> HangDetector {
    let load = ReplicaLoad {
        requests: 1,
        active_prefill_tokens: 1000,
        prefill_rate: 4000.0,
        answer_due_micros: due.map(|seconds| seconds * 1_000_000),
        ..ReplicaLoad::default()
    };
    let mut detector = HangDetector::default();
    detector.booked(&load, at(100));
    detector
}

/// Polls once a second, and returns each change of state with its second.
fn poll(
    detector: &mut HangDetector,
    limits: Limits,
    seconds: Range<u64>,
    shows: impl Fn(u64) -> Option<Counters>,
) -> Vec<(u64, &'static str)> {
    let mut changes = Vec::new();
    for second in seconds {
        let before = detector.state;
        detector.answered(shows(second), limits, at(second));
        match detector.state {
            state if state == before => {}
            State::Working => changes.push((second, "working")),
            State::Suspect(_) => changes.push((second, "suspect")),
            State::Frozen(_) => changes.push((second, "frozen")),
        }
    }
    changes
}

#[test]
fn an_overdue_replica_is_probed_and_stays_frozen_until_a_probe_is_answered() {
    let mut detector = owing(Some(5));
    let changes = poll(&mut detector, LIMITS, 100..5000, |_| counters(1));
    assert_eq!(changes, [(105, "suspect"), (108, "frozen")]);
    detector.probed(ProbeOutcome::Failed, at(5000));
    assert_eq!(poll(&mut detector, LIMITS, 5000..5010, counters), []);
    detector.probed(ProbeOutcome::Worked, at(5010));
    assert_eq!((detector.is_frozen(), detector.epoch), (false, 1));
}

#[test]
fn an_overdue_replica_whose_counters_move_is_left_alone() {
    let cache_grows = |second| {
        counters(1).map(|counters| Counters {
            cache_usage: second as f64 / 1000.0,
            ..counters
        })
    };
    assert_eq!(poll(&mut owing(Some(5)), LIMITS, 100..900, cache_grows), []);
    let every_fourth_second = |second| counters(second / 4);
    let changes = poll(&mut owing(Some(5)), LIMITS, 100..900, every_fourth_second);
    assert_eq!(changes, []);
}

#[test]
fn a_reply_that_the_ledger_does_not_time_needs_counters_to_be_missed() {
    let changes = poll(&mut owing(None), LIMITS, 100..900, |_| counters(1));
    assert_eq!(changes, [(111, "suspect"), (114, "frozen")]);
    assert_eq!(poll(&mut owing(None), LIMITS, 100..900, |_| None), []);
}

#[test]
fn a_cache_miss_that_is_prefilled_in_one_step_is_no_hang() {
    let load = ReplicaLoad {
        requests: 1,
        active_prefill_tokens: 1,
        pinned_tokens: 100_000,
        prefill_rate: 4000.0,
        ..ReplicaLoad::default()
    };
    let mut detector = HangDetector::default();
    detector.booked(&load, at(100));
    assert_eq!(poll(&mut detector, LIMITS, 100..200, |_| counters(1)), []);
}

#[test]
fn an_engine_without_counters_gets_longer_and_a_slow_one_minutes() {
    let changes = poll(&mut owing(Some(5)), LIMITS, 100..900, |_| None);
    assert_eq!(changes, [(105, "suspect"), (115, "frozen")]);
    let slow = Limits {
        is_slow: true,
        ..LIMITS
    };
    let changes = poll(&mut owing(Some(5)), slow, 100..900, |_| None);
    assert_eq!(changes, [(105, "suspect"), (225, "frozen")]);
}

#[test]
fn a_client_that_gives_up_clears_the_replica_only_if_it_leaves_in_good_time() {
    for (leaves, is_suspect) in [(104, false), (105, true)] {
        let mut detector = owing(Some(5));
        detector.booked(&ReplicaLoad::default(), at(leaves));
        assert_eq!(detector.wants_poll(LIMITS, at(106)), is_suspect);
        detector.answered(None, LIMITS, at(106));
        assert_eq!(detector.is_suspect(), is_suspect);
    }
}

#[test]
fn a_replica_that_takes_no_probe_is_let_back_ever_more_rarely_or_when_its_counters_move() {
    let refuse =
        |detector: &mut HangDetector| detector.probed(ProbeOutcome::Refused("401".into()), at(0));
    let mut detector = owing(Some(5));
    poll(&mut detector, LIMITS, 100..106, |_| counters(1));
    refuse(&mut detector);
    let changes = poll(&mut detector, LIMITS, 106..152, |_| counters(1));
    assert_eq!(
        changes,
        [(110, "frozen"), (140, "working"), (151, "suspect")]
    );
    refuse(&mut detector);
    let changes = poll(&mut detector, LIMITS, 152..215, |_| counters(1));
    assert_eq!(changes, [(156, "frozen")]);
    let changes = poll(&mut detector, LIMITS, 215..216, |_| counters(2));
    assert_eq!(changes, [(215, "working")]);
}

#[test]
fn silence_freezes_a_replica_until_it_answers_unless_it_serves_meanwhile() {
    let silent = |detector: &mut HangDetector, second: u64| {
        let waited = Duration::from_secs(second - 100);
        let is_lost = detector.silent(waited, LIMITS.hang_timeout, at(second));
        (is_lost, detector.is_frozen())
    };
    let mut detector = HangDetector::default();
    assert_eq!(silent(&mut detector, 102), (true, false));
    assert_eq!(silent(&mut detector, 105), (true, true));
    let doubts = [134, 135].map(|second| detector.is_last_resort(LIMITS.hang_timeout, at(second)));
    assert_eq!(doubts, [false, true]);
    detector.served(at(140));
    assert_eq!(silent(&mut detector, 141), (false, false));
    assert_eq!(silent(&mut detector, 200), (true, false));

    detector.answered(None, LIMITS, at(201));
    assert_eq!(silent(&mut detector, 300), (true, true));
    detector.answered(None, LIMITS, at(301));
    assert_eq!((detector.is_frozen(), detector.epoch), (false, 2));
}
