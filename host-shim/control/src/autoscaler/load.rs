//! A pool's queued and running requests, averaged over the look-back window, here and at followers.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use warmpath_core::Time;

use crate::discovery::{LoadReport, Series};

/// About this many samples fill a window.
const SAMPLES: u32 = 60;
const MAX_FOLLOWERS: usize = 10_000;
/// A follower's report counts for two of its intervals, within these bounds.
const REPORT_SECONDS: (f64, f64) = (10.0, 7200.0);

#[derive(Debug, Default)]
pub struct Load {
    samples: VecDeque<(Time, Sample)>,
    followers: BTreeMap<String, Follower>,
}

/// The counts at one moment.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub queued: u64,
    /// By the replica's id, for the replicas that have requests.
    pub running: BTreeMap<String, u64>,
}

impl Sample {
    pub fn total_running(&self) -> u64 {
        self.running.values().copied().fold(0, u64::saturating_add)
    }
}

#[derive(Debug)]
struct Follower {
    timestamp: f64,
    expires: Time,
    average: Averages,
    has_waiters: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Averages {
    pub queued: f64,
    pub running: f64,
}

impl Load {
    /// Keeps `sample` if one is due, and forgets what is too old.
    pub fn sample(&mut self, window: Duration, now: Time, sample: Sample) {
        if self
            .samples
            .back()
            .is_none_or(|(at, _)| now.since(*at) >= window / SAMPLES || now < *at)
        {
            self.samples.push_back((now, sample));
        }
        self.samples
            .retain(|(at, _)| *at <= now && now.since(*at) < window);
        self.followers.retain(|_, follower| follower.expires > now);
    }

    /// The window's series, ending with `current`.
    ///
    /// A replica's sum is divided by the number of all samples, so a newcomer is not overweighted.
    pub fn report(&self, current: &Sample) -> LoadReport {
        let samples = || {
            self.samples
                .iter()
                .map(|(_, sample)| sample)
                .chain([current])
        };
        let series = |samples: Vec<u64>| Series {
            average: samples.iter().sum::<u64>() as f64 / samples.len() as f64,
            samples,
        };
        let mut running = BTreeMap::new();
        for id in samples().flat_map(|sample| sample.running.keys()) {
            if !running.contains_key(id) {
                let counts = samples().map(|sample| sample.running.get(id).copied().unwrap_or(0));
                running.insert(id.clone(), series(counts.collect()));
            }
        }
        LoadReport {
            queued: series(samples().map(|sample| sample.queued).collect()),
            running,
            ..LoadReport::default()
        }
    }

    /// Takes a follower's report, unless the follower has sent a newer report.
    pub fn accept(&mut self, report: LoadReport, now: Time) -> Result<(), &'static str> {
        let is_count = |series: &Series| (0.0..=1e9).contains(&series.average);
        if !is_count(&report.queued)
            || !report.running.values().all(is_count)
            || report.router.len() > 512
        {
            return Err("averages must be from 0 to 1e9, and `router` at most 512 bytes");
        }
        match self.followers.get(&report.router) {
            Some(last) if last.timestamp > report.timestamp => return Ok(()),
            None if self.followers.len() >= MAX_FOLLOWERS => {
                return Err("10000 routers already report to this controller");
            }
            _ => {}
        }
        let lifetime = (2.0 * report.interval_s).clamp(REPORT_SECONDS.0, REPORT_SECONDS.1);
        let follower = Follower {
            timestamp: report.timestamp,
            expires: now + Duration::from_secs_f64(lifetime),
            average: Averages {
                queued: report.queued.average,
                running: report.running.values().map(|series| series.average).sum(),
            },
            has_waiters: report
                .queued
                .samples
                .last()
                .is_some_and(|queued| *queued > 0),
        };
        self.followers.insert(report.router, follower);
        Ok(())
    }

    /// Over this proxy and its followers.
    pub fn averages(&self) -> Averages {
        let weight = 1.0 / self.samples.len() as f64;
        let own = self.samples.iter().map(|(_, sample)| Averages {
            queued: sample.queued as f64 * weight,
            running: sample.total_running() as f64 * weight,
        });
        let all = own.chain(self.followers.values().map(|follower| follower.average));
        all.fold(Averages::default(), |sum, part| Averages {
            queued: sum.queued + part.queued,
            running: sum.running + part.running,
        })
    }

    pub fn waits_at_a_follower(&self) -> bool {
        self.followers.values().any(|follower| follower.has_waiters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(30);

    fn at(second: u64) -> Time {
        Time::after_origin(Duration::from_secs(second))
    }

    #[test]
    fn example_11_a_new_replica_is_averaged_over_the_whole_window() {
        let sample = |queued, running| Sample {
            queued,
            running: BTreeMap::from_iter((running > 0).then(|| ("new".into(), running))),
        };
        let mut load = Load::default();
        for (second, (queued, running)) in (0..).zip([(6, 0), (6, 0), (0, 0), (0, 4), (0, 4)]) {
            load.sample(WINDOW, at(second), sample(queued, running));
        }
        let report = load.report(&sample(0, 4));
        assert_eq!(
            (report.queued.average, report.running["new"].average),
            (2.0, 2.0)
        );

        let mut controller = Load::default();
        controller.accept(report, at(5)).unwrap();
        let Averages { queued, running } = controller.averages();
        assert_eq!((queued, running), (2.0, 2.0));

        load.sample(WINDOW, at(40), Sample::default());
        assert_eq!(load.averages(), Averages::default());
    }

    #[test]
    fn a_followers_newest_report_counts_until_it_falls_silent() {
        let report = |timestamp, average| LoadReport {
            timestamp,
            interval_s: 10.0,
            queued: Series {
                average,
                samples: vec![],
            },
            ..LoadReport::default()
        };
        let mut load = Load::default();
        load.accept(report(2.0, 5.0), at(0)).unwrap();
        load.accept(report(1.0, 9.0), at(0)).unwrap();
        assert!(load.accept(report(3.0, -1.0), at(0)).is_err());
        for (second, queued) in [(19, 5.0), (20, 0.0)] {
            load.sample(WINDOW, at(second), Sample::default());
            assert_eq!(load.averages().queued, queued);
        }
    }
}
