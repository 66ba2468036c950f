//! The event loop: time jumps to the next arrival, the next end of a step, or the router's next timer.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_core::Rng;
use warmpath_fleet::engine::{Event, EventKind};
use warmpath_loadgen::{Failure, Request, Sample, Tokens};

use crate::fleet::Fleet;
use crate::{Dispatcher, Run, Simulation};

struct Course<'a> {
    dispatcher: &'a mut dyn Dispatcher,
    fleet: Fleet,
    requests: &'a [Request],
    simulation: &'a Simulation<'a>,
    /// When each reaches its engine, with its index and its replica.
    under_way: BTreeSet<(Duration, usize, usize)>,
    rng: Rng,
    run: Run,
    unfinished: usize,
}

pub fn run(
    dispatcher: &mut dyn Dispatcher,
    fleet: Fleet,
    requests: &[Request],
    simulation: &Simulation<'_>,
) -> Run {
    let samples = requests.iter().map(|request| Sample {
        arrival: request.arrival.as_secs_f64(),
        lateness: 0.0,
        first_token: None,
        end_to_end: 0.0,
        result: Ok(Tokens::default()),
    });
    let run = Run {
        samples: samples.collect(),
        replicas: vec![None; requests.len()],
        prefilled: vec![0.0; requests.len()],
        predicted_cached_tokens: 0,
    };
    let mut course = Course {
        dispatcher,
        fleet,
        requests,
        simulation,
        under_way: BTreeSet::new(),
        rng: Rng::seed_from_u64(1),
        run,
        unfinished: requests.len(),
    };
    let mut arrivals = requests.iter().enumerate().peekable();
    let mut now = Duration::ZERO;
    while course.unfinished > 0 {
        let arrival = arrivals.peek().map(|(_, request)| request.arrival);
        let timer = course.dispatcher.next_deadline();
        // An idle router's timers do nothing, and a trace may pause for years.
        let is_idle = course.unfinished == arrivals.len();
        let next = [
            arrival,
            course.fleet.next_deadline(),
            course.under_way.first().map(|(due, ..)| *due),
            Some(timer).filter(|_| !is_idle),
        ];
        now = next.into_iter().flatten().min().unwrap_or(timer).max(now);

        course
            .fleet
            .advance(now)
            .into_iter()
            .for_each(|event| course.observe(event));
        if timer <= now {
            course.dispatcher.wake(now, &course.fleet);
        }
        while let Some((index, request)) = arrivals.next_if(|(_, request)| request.arrival <= now) {
            course.dispatcher.arrive(now, index, request, &course.fleet);
            course.dispatch(now);
        }
        course.dispatch(now);
    }
    Run {
        predicted_cached_tokens: course.dispatcher.predicted_cached_tokens(),
        ..course.run
    }
}

impl Course<'_> {
    fn dispatch(&mut self, now: Duration) {
        for (index, verdict) in self.dispatcher.take_verdicts() {
            match verdict {
                Ok(replica) => {
                    self.run.replicas[index] = Some(replica);
                    self.under_way.insert((
                        now + self.simulation.jitter.mul_f64(self.rng.random()),
                        index,
                        replica,
                    ));
                }
                Err(failure) => self.fail(index, failure, now),
            }
        }
        while let Some(&(_, index, replica)) =
            self.under_way.first().filter(|(due, ..)| *due <= now)
        {
            self.under_way.pop_first();
            if let Err(rejection) =
                self.fleet
                    .submit(now, replica, index as u64, &self.requests[index])
            {
                self.dispatcher.finish(now, index, None);
                self.fail(
                    index,
                    Failure {
                        cause: "HTTP 400".into(),
                        detail: rejection.to_string(),
                    },
                    now,
                );
            }
        }
    }

    fn fail(&mut self, index: usize, failure: Failure, now: Duration) {
        self.run.samples[index].result = Err(failure);
        self.end(index, now);
    }

    fn observe(&mut self, Event { at, request, kind }: Event) {
        let index = request as usize;
        let request = &self.requests[index];
        let EventKind::FirstToken { cached_tokens } = kind else {
            self.dispatcher
                .finish(at, index, Some(request.output_tokens));
            return self.end(index, at);
        };
        let (sample, elapsed) = (
            &mut self.run.samples[index],
            (at - request.arrival).as_secs_f64(),
        );
        sample.result = Ok(Tokens {
            prompt: request.prompt_tokens(),
            cached: Some(cached_tokens),
            output: request.output_tokens,
        });
        self.run.prefilled[index] = elapsed;
        if self.simulation.stream {
            sample.first_token = Some(elapsed);
            self.dispatcher.first_token(at, index);
        }
    }

    fn end(&mut self, index: usize, at: Duration) {
        self.run.samples[index].end_to_end = (at - self.requests[index].arrival).as_secs_f64();
        self.unfinished -= 1;
    }
}
