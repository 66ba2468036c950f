//! Exports the filters' spans to an OpenTelemetry collector, over HTTP or gRPC.
//!
//! The crate `opentelemetry-otlp` is not used because it exports only the SDK's own spans.

mod outcome;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1 as trace;
use prost::Message;
use tonic::metadata::MetadataMap;
use warmpath_core::config::{OtlpProtocol, Tracing};
use warmpath_core::model::messages::Span;

pub use self::outcome::Failure;
use crate::system::{net, secret};

const HTTP_PATH: &str = "/v1/traces";
const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Exporter<'a> {
    settings: &'a Tracing,
    transport: Transport,
}

enum Transport {
    Http(reqwest::Client),
    Grpc(tonic::transport::Channel),
}

impl<'a> Exporter<'a> {
    pub fn new(settings: &'a Tracing, ca_file: Option<&str>) -> Result<Self> {
        let url = &settings.endpoint;
        let transport = match settings.protocol {
            OtlpProtocol::Grpc => Transport::Grpc(net::grpc_channel(url, ca_file)?),
            _ => Transport::Http(net::http_client(url, ca_file)?.build()?),
        };
        let exporter = Self {
            settings,
            transport,
        };
        exporter.headers().map(|_| exporter)
    }

    pub async fn export(&self, spans: &[Span]) -> Result<(), Failure> {
        let sent = tokio::time::timeout(TIMEOUT, self.send(self.request(spans))).await;
        sent.map_err(|_| anyhow!("the collector does not answer"))?
    }

    async fn send(&self, request: ExportTraceServiceRequest) -> Result<(), Failure> {
        match &self.transport {
            Transport::Http(client) => {
                let base = self.settings.endpoint.trim_end_matches('/');
                let post = client.post(format!("{}{HTTP_PATH}", base.trim_end_matches(HTTP_PATH)));
                let post = post
                    .headers(self.headers()?)
                    .header("content-type", "application/x-protobuf");
                let sent = post.body(request.encode_to_vec()).send().await;
                outcome::of_http(sent.map_err(reqwest::Error::without_url)?).await
            }
            Transport::Grpc(channel) => {
                let mut request = tonic::Request::new(request);
                *request.metadata_mut() = MetadataMap::from_headers(self.headers()?);
                outcome::of_grpc(net::grpc_call(channel, GRPC_METHOD, request).await)
            }
        }
    }

    /// The headers are read for each call, so that a rotated file takes effect.
    fn headers(&self) -> Result<HeaderMap> {
        let header = |(name, named)| {
            let key = format!("tracing.headers.{name}");
            let mut value = HeaderValue::try_from(secret::read(named, &key)?)
                .with_context(|| format!("{key} holds a control character"))?;
            value.set_sensitive(true);
            Ok((HeaderName::try_from(name)?, value))
        };
        self.settings.headers.iter().map(header).collect()
    }

    fn request(&self, spans: &[Span]) -> ExportTraceServiceRequest {
        let scope = InstrumentationScope {
            name: "warmpath".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        };
        let resource = Resource {
            attributes: vec![text("service.name", &self.settings.service_name)],
            ..Default::default()
        };
        let scope_spans = trace::ScopeSpans {
            scope: Some(scope),
            spans: spans.iter().map(convert).collect(),
            ..Default::default()
        };
        ExportTraceServiceRequest {
            resource_spans: vec![trace::ResourceSpans {
                resource: Some(resource),
                scope_spans: vec![scope_spans],
                ..Default::default()
            }],
        }
    }
}

fn convert(span: &Span) -> trace::Span {
    let model = span.model.iter();
    let mut attributes = Vec::from_iter(model.map(|model| text("gen_ai.request.model", model)));
    match (&span.refusal, &span.label) {
        (Some(code), _) => attributes.push(text("error.type", code)),
        (None, Some(label)) => {
            let count = |key, tokens: u32| attribute(key, Value::IntValue(tokens.into()));
            let waited = Value::DoubleValue(label.waited_micros as f64 / 1e6);
            attributes.extend([
                text("warmpath.pool", &label.pool),
                text("warmpath.replica", &label.replica),
                text("warmpath.reason", &label.reason),
                count("warmpath.prompt_tokens", label.tokens),
                count("warmpath.cached_tokens", label.cached_tokens),
                attribute("warmpath.queue.seconds", waited),
            ]);
            let cause = label.waited_for.iter();
            attributes.extend(cause.map(|cause| text("warmpath.queue.cause", cause)));
        }
        (None, None) => attributes.push(text("warmpath.reason", "client_left")),
    }
    trace::Span {
        trace_id: span.trace.clone(),
        span_id: span.id.to_be_bytes().into(),
        parent_span_id: span.parent.into_iter().flat_map(u64::to_be_bytes).collect(),
        trace_state: span.state.clone(),
        name: "warmpath.route".into(),
        kind: trace::span::SpanKind::Server.into(),
        start_time_unix_nano: span.started_nanos,
        end_time_unix_nano: span.ended_nanos.max(span.started_nanos),
        attributes,
        status: span.refusal.clone().map(|message| trace::Status {
            message,
            code: trace::status::StatusCode::Error.into(),
        }),
        ..Default::default()
    }
}

fn text(key: &str, value: &str) -> KeyValue {
    attribute(key, Value::StringValue(value.into()))
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue { value: Some(value) }),
        ..Default::default()
    }
}
