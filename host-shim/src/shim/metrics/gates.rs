//! The gates' series, under llm-d's names.

use std::fmt;

use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::family;
use crate::shim::snapshot::{GateSnapshot, Snapshot};

type GateMetric = (&'static str, &'static str, fn(&GateSnapshot) -> Option<f64>);

#[rustfmt::skip]
const GAUGES: &[GateMetric] = &[
    ("dispatch_budget", "The share of the pool that the gate admits.", |g| Some(g.budget)),
    ("gate_room", "How many more requests the gate admits now.", |g| g.room.map(|room| room as f64)),
    ("gate_metric_value", "The gate's last reading of spare capacity.", |g| g.value),
    ("gate_metric_threshold", "The reading at which the gate closes.", |g| g.threshold),
    ("gate_metric_source_available", "Whether the gate has its source, or falls back.", |g| g.source_available.map(f64::from)),
];

pub fn encode(snapshot: &Snapshot, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let gates = snapshot.pools.iter().flat_map(|pool| {
        pool.gates.iter().map(move |gate| {
            let labels = vec![
                ("pool", &*pool.name),
                ("profile", gate.profile.as_deref().unwrap_or_default()),
                (
                    "policy_class",
                    gate.policy_class.as_deref().unwrap_or_default(),
                ),
                ("gate", &*gate.name),
            ];
            (labels, gate)
        })
    });
    for &(name, help, value) in GAUGES {
        let mut series = encoder.encode_descriptor(name, help, None, Gauge)?;
        for (mut labels, gate) in gates.clone() {
            if name.starts_with("gate_metric") {
                labels.push(("inference_pool", &gate.inference_pool));
            }
            if let Some(value) = value(gate) {
                series.encode_family(&labels)?.encode_gauge(&value)?;
            }
        }
    }
    let decisions = gates.flat_map(|(labels, gate)| {
        let totals = gate.decisions.iter();
        totals.map(move |(reason, total)| ([&*labels, &[("reason", *reason)]].concat(), *total))
    });
    family(
        encoder,
        (
            "gate_decisions",
            Counter,
            "Requests that the gate held or refused.",
        ),
        decisions,
    )
}
