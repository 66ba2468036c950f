//! The control's metrics in the OpenMetrics text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use warmpath_control::metrics::{Kind, METRICS, PREFIX, Value};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The value of each of [`METRICS`].
#[derive(Debug)]
struct Values(Vec<Value>);

pub fn render(values: Vec<Value>) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix(PREFIX);
    registry.register_collector(Box::new(Values(values)));
    let mut output = String::new();
    text::encode(&mut output, &registry)?;
    Ok(output)
}

impl Collector for Values {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (metric, value) in METRICS
            .iter()
            .zip(&self.0)
            .filter(|(_, value)| has_series(value))
        {
            let kind = match metric.kind {
                Kind::Counter => MetricType::Counter,
                Kind::Gauge => MetricType::Gauge,
                Kind::Histogram => MetricType::Histogram,
            };
            let mut family = encoder.encode_descriptor(metric.name, metric.help, None, kind)?;
            encode(
                &mut family,
                metric.kind,
                value,
                &metric.labels(),
                &mut Vec::new(),
            )?;
        }
        Ok(())
    }
}

fn has_series(value: &Value) -> bool {
    match value {
        Value::ByLabel(series) => series.iter().any(|(_, value)| has_series(value)),
        _ => true,
    }
}

/// Encodes the series under `value`. `labels` has the values of the first of `names`.
fn encode<'a>(
    encoder: &mut MetricEncoder<'_>,
    kind: Kind,
    value: &'a Value,
    names: &[&'static str],
    labels: &mut Vec<(&'static str, &'a str)>,
) -> fmt::Result {
    match value {
        Value::ByLabel(series) => series.iter().try_for_each(|(label, value)| {
            labels.push((names[labels.len()], label));
            encode(encoder, kind, value, names, labels)?;
            labels.pop();
            Ok(())
        }),
        _ if !labels.is_empty() => encode(
            &mut encoder.encode_family(labels)?,
            kind,
            value,
            &[],
            &mut Vec::new(),
        ),
        Value::Count(count) if kind == Kind::Counter => {
            encoder.encode_counter::<NoLabelSet, _, u64>(count, None)
        }
        Value::Count(count) => encoder.encode_gauge(count),
        Value::Number(number) => encoder.encode_gauge(number),
        Value::Histogram(all) => {
            encoder.encode_histogram::<NoLabelSet>(all.sum, all.count, &all.buckets, None)
        }
    }
}
