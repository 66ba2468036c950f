//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, sleep_until};

const BAR_PERIOD: Duration = Duration::from_millis(200);
const LINE_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct Progress {
    /// `None` if standard error is no terminal.
    bar: Option<ProgressBar>,
    started: Instant,
    shown: Instant,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        let style = ProgressStyle::with_template("{elapsed:>4} {bar:30} {wide_msg}");
        let bar = io::stderr().is_terminal().then(|| {
            ProgressBar::new(total as u64)
                .with_style(style.expect("the template is valid"))
                .with_finish(ProgressFinish::AndClear)
        });
        Self {
            bar,
            started: Instant::now(),
            shown: Instant::now(),
        }
    }

    /// Waits until it is time to [`show`](Self::show) again.
    pub async fn due(&self) {
        sleep_until(self.shown + self.bar.as_ref().map_or(LINE_PERIOD, |_| BAR_PERIOD)).await;
    }

    pub fn show(&mut self, done: usize, status: String) {
        self.shown = Instant::now();
        if let Some(bar) = &self.bar {
            bar.set_position(done as u64);
            bar.set_message(status);
        } else {
            let seconds = self.started.elapsed().as_secs();
            // A closed standard error is no reason to lose the run.
            let _ = writeln!(io::stderr(), "{seconds:>4}s {status}");
        }
    }
}
