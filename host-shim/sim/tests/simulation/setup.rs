//! Runs in which every request must succeed, and the figures that the tests compare.

use warmpath_core::Delivery;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Latency, Workload};
use warmpath_sim::{Router, Simulation};

pub struct Setup<'a> {
    /// The document's keys besides `replicas`, as YAML.
    pub settings: &'a str,
    pub engines: Vec<EngineConfig>,
    pub delivery: Delivery,
}

pub struct Run(pub warmpath_sim::Run);

impl Setup<'_> {
    pub fn run(&self, workload: &Workload) -> Run {
        self.run_in_classes(workload, &|_| None)
    }

    /// `class` names a request's policy class, by the request's index.
    pub fn run_in_classes(
        &self,
        workload: &Workload,
        class: &dyn Fn(usize) -> Option<&'static str>,
    ) -> Run {
        let router = Router::warmpath(&format!("queue_timeout: 20m\n{}", self.settings)).unwrap();
        let headers = |index, name: &str| {
            class(index)
                .filter(|_| name == "x-dynamo-meta-policy-class")
                .map(Into::into)
        };
        let mut simulation = Simulation::new(self.engines.clone());
        (simulation.stream, simulation.headers) = (self.delivery != Delivery::Whole, &headers);
        let run = simulation.run(&router, workload).unwrap();
        assert_eq!(run.report().errors, Default::default());
        Run(run)
    }
}

impl Run {
    pub fn first_token(&self) -> Latency {
        Latency::of(self.0.prefilled.clone()).unwrap()
    }

    pub fn end_to_end(&self) -> Latency {
        self.0.report().end_to_end.unwrap()
    }

    /// When the last answer ended.
    pub fn makespan(&self) -> f64 {
        self.0.report().duration
    }

    pub fn cached(&self) -> u64 {
        let cached = self
            .0
            .samples
            .iter()
            .filter_map(|sample| sample.result.as_ref().ok()?.cached);
        cached.map(u64::from).sum()
    }

    /// The share of the requests that went to `replica`.
    pub fn share(&self, replica: usize) -> f64 {
        let all = &self.0.replicas;
        all.iter()
            .filter(|chosen| **chosen == Some(replica))
            .count() as f64
            / all.len() as f64
    }
}
