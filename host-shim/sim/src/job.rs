//! The client that sends a batch job. It keeps some lines open, and sends a refused line again.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use warmpath_loadgen::{Failure, Request, Tokens};

/// The pause before a refused line is sent again.
const RESEND_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub lines: &'a [Request],
    pub start: Duration,
    /// The most lines that are open or wait to be sent again.
    pub concurrency: usize,
    /// Whether the lines say that they are batch work.
    pub is_marked: bool,
}

pub struct JobClient<'a> {
    pub job: Job<'a>,
    /// When each line was answered, in seconds.
    pub answered: Vec<f64>,
    sent: usize,
    /// The line of each open try, by the try's index.
    open: HashMap<usize, usize>,
    refused: BTreeSet<(Duration, usize)>,
}

impl<'a> JobClient<'a> {
    pub fn new(job: Job<'a>) -> Self {
        Self {
            job,
            answered: Vec::new(),
            sent: 0,
            open: HashMap::new(),
            refused: BTreeSet::new(),
        }
    }

    /// When a line is next sent, and which.
    pub fn next(&self) -> Option<(Duration, usize)> {
        let has_room = self.open.len() + self.refused.len() < self.job.concurrency;
        let new = (has_room && self.sent < self.job.lines.len()).then_some(self.sent);
        (new.map(|line| (self.job.start, line))).or(self.refused.first().copied())
    }

    /// Takes a line that is due by `now`, as the try `index`.
    pub fn poll(&mut self, index: usize, now: Duration) -> Option<&'a Request> {
        let (due, line) = self.next().filter(|(due, _)| *due <= now)?;
        self.refused.remove(&(due, line));
        self.sent = self.sent.max(line + 1);
        self.open.insert(index, line);
        self.job.lines.get(line)
    }

    pub fn has(&self, index: usize) -> bool {
        self.open.contains_key(&index)
    }

    pub fn end(&mut self, index: usize, at: Duration, result: &Result<Tokens, Failure>) {
        match (self.open.remove(&index), result) {
            (Some(_), Ok(_)) => self.answered.push(at.as_secs_f64()),
            (Some(line), Err(_)) => _ = self.refused.insert((at + RESEND_DELAY, line)),
            (None, _) => {}
        }
    }
}
