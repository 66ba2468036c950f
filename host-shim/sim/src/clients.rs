//! The clients of a simulation: a workload's requests, and beside them the users of a closed loop
//! or a batch job.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use warmpath_core::model::BatchMark;
use warmpath_loadgen::{ClosedLoop, Failure, Request, Sample, Tokens, Users, Workload};

use crate::dispatcher::{Call, Destination};
use crate::job::JobClient;
use crate::simulation::{Error, Run};

/// The router runs for this long before the first request, to learn its fleet and its peers. Of a
/// longer pause in the traffic only this much is simulated, since a trace may pause for years.
pub const LEAD_TIME: Duration = Duration::from_secs(1);

/// A request that a client sends.
pub struct Sent {
    pub index: usize,
    pub call: Call,
    /// The segment that stands for its reply.
    pub reply_id: u64,
}

pub struct Clients<'a> {
    requests: &'a [Request],
    sent: usize,
    unfinished: usize,
    stream: bool,
    users: Option<Users>,
    pub job: Option<JobClient<'a>>,
    /// When the users stop.
    end: Duration,
    /// The turn of each try that is under way, by the try's index.
    turns: HashMap<usize, u64>,
    tries: usize,
    run: Run,
}

impl<'a> Clients<'a> {
    pub fn new(
        workload: &'a Workload,
        users: Option<&ClosedLoop>,
        stream: bool,
    ) -> Result<Self, Error> {
        let requests = workload.requests();
        let samples = requests.iter().map(|request| Sample {
            arrival: request.arrival.as_secs_f64(),
            lateness: 0.0,
            first_token: None,
            end_to_end: 0.0,
            result: Ok(Tokens::default()),
        });
        Ok(Self {
            requests,
            sent: 0,
            unfinished: requests.len(),
            stream,
            users: users.map(Users::new).transpose()?,
            end: users.map_or(Duration::ZERO, |users| users.duration + LEAD_TIME),
            job: None,
            turns: HashMap::new(),
            tries: 0,
            run: Run {
                samples: samples.collect(),
                replicas: vec![None; requests.len()],
                prefillers: vec![None; requests.len()],
                prefilled: vec![0.0; requests.len()],
                ..Run::default()
            },
        })
    }

    pub fn are_done(&self, now: Duration) -> bool {
        self.unfinished == 0 && now >= self.end
    }

    /// When the next request is sent, or the users stop.
    pub fn next_deadline(&self, now: Duration) -> Option<Duration> {
        let request = self.requests.get(self.sent).map(|request| request.arrival);
        let turn = self.users.as_ref().and_then(Users::next_deadline);
        let line = self.job.as_ref().and_then(|job| Some(job.next()?.0));
        let arrivals = [request, turn, line]
            .into_iter()
            .flatten()
            .map(|time| time + LEAD_TIME);
        arrivals.chain((now < self.end).then_some(self.end)).min()
    }

    /// Takes a request that is due by `now`.
    pub fn poll(&mut self, now: Duration) -> Option<Sent> {
        let now = now.checked_sub(LEAD_TIME)?;
        if let Some(request) = self.requests.get(self.sent).filter(|it| it.arrival <= now) {
            let index = self.sent;
            self.sent += 1;
            let call = Call {
                request: Rc::new(request.clone()),
                user: None,
                agent: None,
                headers: Vec::new(),
                is_streamed: self.stream,
            };
            // An open loop's prompts are written before any reply, so none quotes this one.
            let reply_id = u64::MAX - index as u64;
            return Some(Sent {
                index,
                call,
                reply_id,
            });
        }
        let index = self.requests.len() + self.tries;
        if let Some(client) = &mut self.job
            && let Some(line) = client.poll(index, now)
        {
            self.tries += 1;
            let mark = client
                .job
                .is_marked
                .then(|| (BatchMark::HEADER, "true".into()));
            let call = Call {
                request: Rc::new(line.clone()),
                user: None,
                agent: None,
                headers: Vec::from_iter(mark),
                is_streamed: false,
            };
            let reply_id = u64::MAX - index as u64;
            return Some(Sent {
                index,
                call,
                reply_id,
            });
        }
        let attempt = self.users.as_mut()?.poll(now)?;
        self.tries += 1;
        self.turns.insert(index, attempt.turn);
        let call = Call {
            request: Rc::new(attempt.request),
            user: Some(attempt.user),
            agent: Some(attempt.agent),
            headers: attempt.headers,
            is_streamed: self.stream,
        };
        let reply_id = attempt.reply.id;
        Some(Sent {
            index,
            call,
            reply_id,
        })
    }

    pub fn routed(&mut self, index: usize, destination: Destination) {
        if index < self.requests.len() {
            self.run.replicas[index] = Some(destination.replica);
            self.run.prefillers[index] = destination.prefiller;
        }
    }

    pub fn evicted(&mut self) {
        self.run.evictions += 1;
    }

    pub fn first_token(&mut self, index: usize, at: Duration) {
        if let Some((users, turn)) = self.users.as_mut().zip(self.turns.get(&index)) {
            return users.first_token(*turn, at - LEAD_TIME);
        } else if self.job.as_ref().is_some_and(|job| job.has(index)) {
            return;
        }
        let elapsed = self.elapsed(index, at);
        self.run.prefilled[index] = elapsed;
        self.run.samples[index].first_token = self.stream.then_some(elapsed);
    }

    pub fn end(&mut self, index: usize, at: Duration, result: Result<Tokens, Failure>) {
        if let Some((users, turn)) = self.users.as_mut().zip(self.turns.remove(&index)) {
            return users.end(turn, at - LEAD_TIME, result);
        } else if let Some(job) = self.job.as_mut().filter(|job| job.has(index)) {
            return job.end(index, at - LEAD_TIME, &result);
        }
        self.run.samples[index].end_to_end = self.elapsed(index, at);
        self.run.samples[index].result = result;
        self.unfinished -= 1;
    }

    pub fn finish(self) -> Run {
        Run {
            turns: self.users.map(Users::finish).unwrap_or_default(),
            lines_answered: self.job.map(|job| job.answered).unwrap_or_default(),
            ..self.run
        }
    }

    fn elapsed(&self, index: usize, at: Duration) -> f64 {
        (at - LEAD_TIME - self.requests[index].arrival).as_secs_f64()
    }
}
