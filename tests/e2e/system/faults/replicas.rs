//! One router's simulated replicas, with a record of their faults and of the requests that they got.

use std::cell::RefCell;
use std::collections::HashMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use warmpath_fleet::{Fault as EngineFault, Fleet, ReplicaConfig};

const REPLICAS: usize = 4;
/// How long an engine that has had SIGTERM keeps its port open, and aborts all that it gets.
const SHUTDOWN: Duration = Duration::from_millis(200);
/// How long after a replica has stopped a request that was on its way there may go on, or end.
const IN_TRANSIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Freeze,
    /// SIGTERM, to a replica.
    Abort,
    Kill,
}

/// A fault, and when it lasted.
type Strike = (Fault, Range<Instant>);

pub struct Replicas {
    fleet: Fleet,
    logs: Vec<mpsc::Receiver<(String, Instant)>>,
    /// By replica.
    faults: RefCell<[Vec<Strike>; REPLICAS]>,
    /// When a replica stopped, and which.
    stops: RefCell<Vec<(Instant, usize)>>,
}

/// For each request's id, when it reached a replica and which, in order.
pub type Arrivals = HashMap<String, Vec<(Instant, usize)>>;

impl Replicas {
    pub async fn start() -> Self {
        let mut config = ReplicaConfig::default();
        config.engine.step_base = Duration::from_millis(40);
        // So that a count of events is not a count of tokens.
        config.engine.stream_interval = NonZeroU32::new(2).unwrap();
        let (configs, logs): (Vec<_>, _) = (0..REPLICAS)
            .map(|_| {
                let (sender, log) = mpsc::channel();
                let mut config = config.clone();
                config.request_log = Some(sender);
                (config, log)
            })
            .unzip();
        Self {
            fleet: Fleet::start_each(configs).await.unwrap(),
            logs,
            faults: RefCell::default(),
            stops: RefCell::default(),
        }
    }

    pub fn urls(&self) -> Vec<String> {
        self.fleet.urls()
    }

    /// Returns once the replica works again.
    pub async fn strike(&self, index: usize, fault: Fault, length: Duration) {
        let (replica, began) = (&self.fleet[index], Instant::now());
        if fault == Fault::Abort {
            replica.set_fault(EngineFault::Abort { after_tokens: 0 });
            sleep(SHUTDOWN).await;
        }
        match fault {
            Fault::Freeze => replica.set_fault(EngineFault::Freeze),
            Fault::Abort | Fault::Kill => {
                self.stops.borrow_mut().push((Instant::now(), index));
                replica.stop().await;
            }
        }
        sleep(length).await;
        match fault {
            Fault::Freeze => replica.set_fault(None),
            Fault::Abort | Fault::Kill => replica.restart().await.unwrap(),
        }
        self.faults.borrow_mut()[index].push((fault, began..Instant::now()));
    }

    /// Empties the logs.
    pub fn take_arrivals(&self) -> Arrivals {
        let mut arrivals = Arrivals::new();
        for (index, log) in self.logs.iter().enumerate() {
            for (id, at) in log.try_iter() {
                arrivals.entry(id).or_default().push((at, index));
            }
        }
        arrivals.values_mut().for_each(|list| list.sort_unstable());
        arrivals
    }

    /// The replicas that stopped just before `time`. One that stops as a request arrives does not log it.
    pub fn stopped_just_before(&self, time: Instant) -> Vec<usize> {
        let stops = self.stops.borrow();
        let recent = (stops.iter()).filter(|(at, _)| (*at..*at + IN_TRANSIT).contains(&time));
        recent.map(|(_, index)| *index).collect()
    }

    /// The worst fault that the replica had at some time in `span`.
    pub fn fault_during(&self, index: usize, span: &Range<Instant>) -> Option<Fault> {
        let faults = &self.faults.borrow()[index];
        let met = faults.iter().filter(|(_, lasted)| overlap(lasted, span));
        met.map(|(fault, _)| *fault).max()
    }
}

pub fn overlap(one: &Range<Instant>, other: &Range<Instant>) -> bool {
    one.start <= other.end && other.start <= one.end
}
