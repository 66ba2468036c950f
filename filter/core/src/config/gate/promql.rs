//! Builds llm-d's PromQL queries. Label values are quoted, so they cannot change a query.

use std::collections::BTreeMap;
use std::fmt::Write;

/// One of the endpoint picker's metrics.
struct Metric {
    /// The name in llm-d's router, and the name in its older releases and the Gateway API's picker.
    names: [&'static str; 2],
    pool_label: &'static str,
}

const SATURATION: Metric = Metric {
    names: [
        "llm_d_epp_flow_control_pool_saturation",
        "inference_extension_flow_control_pool_saturation",
    ],
    pool_label: "inference_pool",
};
const QUEUE: Metric = Metric {
    names: [
        "llm_d_epp_flow_control_queue_size",
        "inference_extension_flow_control_queue_size",
    ],
    pool_label: "inference_pool",
};
const READY_PODS: Metric = Metric {
    names: ["llm_d_epp_ready_endpoints", "inference_pool_ready_pods"],
    pool_label: "name",
};
const POD_QUEUE: Metric = Metric {
    names: [
        "llm_d_epp_per_endpoint_queue_size",
        "inference_pool_per_pod_queue_size",
    ],
    pool_label: "name",
};
const AVERAGE_QUEUE: Metric = Metric {
    names: [
        "llm_d_epp_average_queue_size",
        "inference_pool_average_queue_size",
    ],
    pool_label: "name",
};

/// `metric{label="value",…}`, with the labels sorted.
pub fn selector(metric: &str, matchers: &BTreeMap<&str, &str>) -> String {
    let matchers: Vec<String> = matchers
        .iter()
        .map(|(label, value)| format!("{label}={}", quote(value)))
        .collect();
    match matchers.is_empty() {
        true => metric.into(),
        false => format!("{metric}{{{}}}", matchers.join(",")),
    }
}

/// An InferencePool, as the endpoint picker's metrics name it.
pub(super) struct InferencePool {
    pub name: String,
    pub namespace: Option<String>,
}

impl InferencePool {
    pub fn saturation(&self) -> String {
        format!("1 - ({})", self.either(SATURATION, |series| series))
    }

    /// Queries to try in order: the picker's queue, the pods' queues, and the pods' running
    /// requests.
    pub fn cascade(&self, max_concurrency: f64) -> Vec<String> {
        let each = number(max_concurrency);
        // Each replica of the picker counts the same pods, and has a queue of its own.
        let pods = self.either(READY_PODS, |series| format!("max({series})"));
        let queued = self.either(QUEUE, |series| format!("sum({series})"));
        let queued_in_pods = self.either(POD_QUEUE, |series| format!("avg({series})"));
        let running = self.select("vllm:num_requests_running", "inference_pool");
        vec![
            format!("1 - ({queued}) / (({pods}) * {each})"),
            format!("1 - ({queued_in_pods}) / {each}"),
            format!("1 - sum({running}) / (({pods}) * {each})"),
        ]
    }

    /// 1 if at least `least` endpoints are ready, or else 0.
    pub fn is_ready(&self, least: f64) -> String {
        let ready = self.either(READY_PODS, |series| format!("max({series})"));
        let is_ready = format!("({ready}) >= bool {}", number(least));
        if self.namespace.is_some() {
            return is_ready;
        }
        // A ready pool of the same name in another namespace must not open the gate.
        let series = self.either(READY_PODS, |series| series);
        format!("{is_ready} and on() count(count by(namespace) ({series})) == 1")
    }

    pub fn average_queue(&self) -> String {
        self.either(AVERAGE_QUEUE, |series| series)
    }

    /// Some pickers export both names, so each is aggregated by itself.
    fn either(&self, metric: Metric, aggregate: impl Fn(String) -> String) -> String {
        let select = |name| aggregate(self.select(name, metric.pool_label));
        metric.names.map(select).join(" or ")
    }

    fn select(&self, metric: &str, label: &str) -> String {
        let namespace = self.namespace.as_deref().map(|name| ("namespace", name));
        let matchers = namespace.into_iter().chain([(label, &*self.name)]);
        selector(metric, &matchers.collect())
    }
}

/// Quotes a string as Go does, which is PromQL's syntax.
fn quote(value: &str) -> String {
    const NAMED: [(char, char); 9] = [
        ('"', '"'),
        ('\\', '\\'),
        ('\x07', 'a'),
        ('\x08', 'b'),
        ('\x0c', 'f'),
        ('\n', 'n'),
        ('\r', 'r'),
        ('\t', 't'),
        ('\x0b', 'v'),
    ];
    let mut quoted = String::from('"');
    for character in value.chars() {
        let named = NAMED.iter().find(|(plain, _)| *plain == character);
        let is_printable = character == '\'' || character.escape_debug().len() == 1;
        let _ = match (named, u32::from(character)) {
            (Some((_, name)), _) => write!(quoted, "\\{name}"),
            _ if is_printable => write!(quoted, "{character}"),
            (_, code @ ..0x80) => write!(quoted, "\\x{code:02x}"),
            (_, code @ ..0x1_0000) => write!(quoted, "\\u{code:04x}"),
            (_, code) => write!(quoted, "\\U{code:08x}"),
        };
    }
    quoted + "\""
}

/// Formats a number as Go's `%g` does, which is how llm-d writes it.
fn number(value: f64) -> String {
    let scientific = format!("{value:e}");
    let parts = scientific.split_once('e');
    match parts.and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) if !(-4..6).contains(&power) => format!("{digits}e{power:+03}"),
        _ => value.to_string(),
    }
}
