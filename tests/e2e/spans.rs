//! OpenTelemetry spans, from the caller's `traceparent` to a collector.

use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::{BodyExt, Full};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::json;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::harness::{ANY_PORT, FakeFleet, Port, Proxy, Reply, eventually};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

impl Collector {
    /// Serves both transports, to callers with the key.
    async fn start() -> (Self, String) {
        let over_http = async |State(it): State<Self>, headers: HeaderMap, body: Bytes| {
            it.take(&headers, &body)
        };
        let over_grpc = async |State(it): State<Self>, headers: HeaderMap, body: Bytes| {
            it.take(&headers, &body[5..]);
            let status =
                HeaderMap::from_iter([("grpc-status".parse().unwrap(), HeaderValue::from(0))]);
            let body =
                Full::new(Bytes::from_static(&[0; 5])).with_trailers(async { Some(Ok(status)) });
            let response = Response::builder().header("content-type", "application/grpc");
            response.body(axum::body::Body::new(body)).unwrap()
        };
        let collector = Self::default();
        let routes = axum::Router::new()
            .route("/v1/traces", post(over_http))
            .route(
                "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
                post(over_grpc),
            )
            .with_state(collector.clone());
        let listener = tokio::net::TcpListener::bind(ANY_PORT).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        (collector, url)
    }

    fn take(&self, headers: &HeaderMap, body: &[u8]) {
        assert_eq!(headers["x-key"], "secret");
        let resources = ExportTraceServiceRequest::decode(body)
            .unwrap()
            .resource_spans;
        let scopes = resources
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        self.0
            .lock()
            .unwrap()
            .extend(scopes.flat_map(|scope| scope.spans));
    }

    async fn next(&self) -> Span {
        eventually("a span", async || !self.0.lock().unwrap().is_empty()).await;
        self.0.lock().unwrap().remove(0)
    }
}

fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn attribute(span: &Span, key: &str) -> Option<Value> {
    span.attributes
        .iter()
        .find(|pair| pair.key == key)?
        .value
        .clone()?
        .value
}

fn string(text: impl ToString) -> Option<Value> {
    Some(Value::StringValue(text.to_string()))
}

#[tokio::test]
async fn a_span_stands_between_the_callers_and_the_replicas() {
    for protocol in ["http/protobuf", "grpc"] {
        let (mut engines, (collector, endpoint)) = (FakeFleet::start(1), Collector::start().await);
        let tracing = json!({"endpoint": endpoint, "protocol": protocol, "headers": {"x-key": {"env": "KEY"}}});
        let document = engines.one_at_a_time(json!({"tracing": tracing}));
        let up = Proxy::start_with(document, 2, &[("KEY", "secret")]).await;
        let traced = |flags| {
            up.client
                .named("traced")
                .header("traceparent", format!("00-{TRACE}-{CALLER}-{flags}"))
        };

        let unsampled = engines.run(traced("00")).await;
        assert_eq!(
            unsampled.call.header("traceparent").unwrap(),
            format!("00-{TRACE}-{CALLER}-00")
        );
        let _line = up
            .admin
            .enqueue([traced("01").header("tracestate", "a=b")])
            .await;
        let refused = Reply::to(traced("01").header("x-warmpath-no-queue", "true")).await;
        let span = collector.next().await;
        assert_eq!(
            attribute(&span, "error.type"),
            string(refused.json()["error"]["code"].as_str().unwrap())
        );
        assert_eq!(span.status.unwrap().code, 2);

        unsampled.call.answer("done");
        let (call, span) = (engines.next_call().await, collector.next().await);
        let ids = [&span.trace_id, &span.parent_span_id].map(|id| hexadecimal(id));
        assert_eq!(
            (ids, &*span.trace_state),
            ([TRACE, CALLER].map(String::from), "a=b")
        );
        assert_eq!(
            call.header("traceparent").unwrap(),
            format!("00-{TRACE}-{}-01", hexadecimal(&span.span_id))
        );
        assert_eq!(
            attribute(&span, "warmpath.replica"),
            string(engines[0].address)
        );
        assert_eq!(attribute(&span, "warmpath.queue.cause"), string("full"));
        let Some(Value::DoubleValue(waited)) = attribute(&span, "warmpath.queue.seconds") else {
            panic!()
        };
        assert!(
            waited > 0.0
                && waited <= (span.end_time_unix_nano - span.start_time_unix_nano) as f64 / 1e9
        );
        call.answer("done");

        let (_, arrived) = engines.relay(up.client.named("untraced")).await;
        let root = collector.next().await;
        assert!(root.parent_span_id.is_empty());
        assert!(
            arrived.headers()["traceparent"]
                .to_str()
                .unwrap()
                .contains(&hexadecimal(&root.trace_id))
        );
        up.admin
            .metric_becomes("warmpath_spans_exported_total", 3)
            .await;
    }
}

#[tokio::test]
async fn a_collector_that_is_down_is_reported_and_fails_no_request() {
    let (mut engines, nobody) = (FakeFleet::start(1), Port::reserve());
    let up =
        Proxy::start(json!({"replicas": engines.urls(), "tracing": {"endpoint": nobody.url()}}))
            .await;
    engines.relay(up.client.named("traced")).await;
    up.admin
        .metric_becomes("warmpath_problems{part=\"tracing\"}", 1)
        .await;
    up.admin
        .metric_becomes("warmpath_spans_dropped_total", 1)
        .await;
    engines.relay(up.client.named("traced")).await;
}

/// Exports one span to a collector that gives `first` as its first answer and takes all else.
/// Returns whether the span came a second time, and was then counted as exported.
async fn is_sent_again(
    up: &Proxy,
    engines: &mut FakeFleet,
    answers: &Answers,
    first: Answer,
) -> bool {
    let counts = async || {
        let exported = up.admin.metric("warmpath_spans_exported_total").await;
        (
            exported,
            up.admin.metric("warmpath_spans_dropped_total").await,
        )
    };
    let before = counts().await;
    *answers.lock().unwrap() = Some(first);
    engines.relay(up.client.named("traced")).await;
    eventually("the span's fate", async || counts().await != before).await;
    counts().await.0 > before.0
}

type Answer = Response<axum::body::Body>;
type Answers = Arc<Mutex<Option<Answer>>>;

async fn scripted(protocol: &str, usual: fn() -> Answer) -> (Proxy, FakeFleet, Answers) {
    let (engines, answers) = (FakeFleet::start(1), Answers::default());
    let next = answers.clone();
    let answer = async move |_: Bytes| next.lock().unwrap().take().unwrap_or_else(usual);
    let listener = tokio::net::TcpListener::bind(ANY_PORT).await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    let tracing = json!({"endpoint": endpoint, "protocol": protocol});
    let up = Proxy::start(json!({"replicas": engines.urls(), "tracing": tracing})).await;
    (up, engines, answers)
}

#[tokio::test]
async fn only_the_http_statuses_that_otlp_names_are_retried() {
    let (up, mut engines, answers) = scripted("http/protobuf", Answer::default).await;
    for (status, is_retried) in [
        (400, false),
        (413, false),
        (500, false),
        (429, true),
        (503, true),
    ] {
        let first = Response::builder().status(status).body("".into()).unwrap();
        let found = is_sent_again(&up, &mut engines, &answers, first).await;
        assert_eq!(found, is_retried, "{status}");
    }
    // A partial success that rejects one span.
    let partial = Response::new(b"\x0a\x02\x08\x01"[..].into());
    assert!(!is_sent_again(&up, &mut engines, &answers, partial).await);
}

#[tokio::test]
async fn only_the_grpc_codes_that_otlp_names_are_retried() {
    let taken = || {
        let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), HeaderValue::from(0))]);
        let body = Full::new(Bytes::from_static(&[0; 5])).with_trailers(async { Some(Ok(status)) });
        Response::new(axum::body::Body::new(body))
    };
    let (up, mut engines, answers) = scripted("grpc", taken).await;
    let advice = ErrorDetails::with_retry_info(Some(std::time::Duration::from_millis(1)));
    for (status, is_retried) in [
        (Status::invalid_argument("bad"), false),
        (Status::internal("broken"), false),
        (Status::resource_exhausted("too large"), false),
        (
            Status::with_error_details(Code::ResourceExhausted, "busy", advice),
            true,
        ),
        (Status::unavailable("restarting"), true),
    ] {
        let found = is_sent_again(&up, &mut engines, &answers, status.clone().into_http()).await;
        assert_eq!(found, is_retried, "{status}");
    }
}
