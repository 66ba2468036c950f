//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use crate::Sample;

const BAR_PERIOD: Duration = Duration::from_millis(200);
const LINE_PERIOD: Duration = Duration::from_secs(5);

enum Display {
    Off,
    Bar(ProgressBar),
    Lines,
}

pub(super) struct Progress {
    display: Display,
    total: usize,
    started: Instant,
    ticks: Interval,
}

impl Progress {
    pub fn new(total: usize, wanted: bool) -> Self {
        let (display, period) = match (wanted, io::stderr().is_terminal()) {
            (true, true) => (Display::Bar(bar(total)), BAR_PERIOD),
            (true, false) => (Display::Lines, LINE_PERIOD),
            (false, _) => (Display::Off, LINE_PERIOD),
        };
        let started = Instant::now();
        let mut ticks = interval_at(started + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        Self {
            display,
            total,
            started,
            ticks,
        }
    }

    /// Waits until it is time to [`show`](Self::show) again.
    pub async fn due(&mut self) {
        self.ticks.tick().await;
    }

    pub fn show(&self, samples: &[Sample], in_flight: usize) {
        let (done, total) = (samples.len(), self.total);
        let status = format!(
            "{done}/{total} done, {in_flight} in flight, {} failed",
            samples
                .iter()
                .filter(|sample| sample.result.is_err())
                .count()
        );
        match &self.display {
            Display::Off => {}
            Display::Bar(bar) => {
                bar.set_position(done as u64);
                bar.set_message(status);
            }
            Display::Lines => {
                // A closed standard error is no reason to lose the run.
                let _ = writeln!(
                    io::stderr(),
                    "{:>4}s {status}",
                    self.started.elapsed().as_secs()
                );
            }
        }
    }
}

fn bar(total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{elapsed:>4} {bar:30} {wide_msg}");
    ProgressBar::new(total as u64)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
