//! Classifies a collector's answer as the OTLP specification does.

use std::error::Error;
use std::time::Duration;

use http::header::RETRY_AFTER;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::system::net;

const RETRIED_STATUSES: [u16; 4] = [429, 502, 503, 504];
const RETRIED_CODES: [Code; 6] = [
    Code::Cancelled,
    Code::DeadlineExceeded,
    Code::Aborted,
    Code::OutOfRange,
    Code::Unavailable,
    Code::DataLoss,
];
const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_MESSAGE_CHARS: usize = 200;

/// Why a batch, or a part of it, did not arrive.
pub enum Failure {
    /// Retrying is useless. This many `spans` are lost, or with `None` all of them.
    Final { cause: String, spans: Option<u64> },
    /// The batch may be sent again, but no sooner than `delay`.
    Transient { cause: String, delay: Duration },
}

impl Failure {
    pub fn cause(&self) -> &str {
        let (Self::Final { cause, .. } | Self::Transient { cause, .. }) = self;
        cause
    }
}

/// An error that kept the collector from answering.
impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Transient {
            cause: format!("{:#}", error.into()),
            delay: Duration::ZERO,
        }
    }
}

pub async fn of_http(response: reqwest::Response) -> Result<(), Failure> {
    let status = response.status();
    if status.is_success() {
        // The spans have arrived, whatever becomes of the body.
        let body = net::read_body(response, MAX_REPLY_BYTES).await;
        return of_success(Message::decode(&*body.unwrap_or_default()).unwrap_or_default());
    }
    let cause = format!("the collector answers {status}");
    if !RETRIED_STATUSES.contains(&status.as_u16()) {
        return Err(Failure::Final { cause, spans: None });
    }
    let seconds = response.headers().get(RETRY_AFTER);
    let seconds = seconds.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
    let delay = Duration::from_secs(seconds.unwrap_or(0));
    Err(Failure::Transient { cause, delay })
}

pub fn of_grpc(called: Result<ExportTraceServiceResponse, Status>) -> Result<(), Failure> {
    let status = match called {
        Ok(response) => return of_success(response),
        Err(status) => status,
    };
    let cause = format!("{:?}: {}", status.code(), quote(status.message()));
    let advice = status.get_details_retry_info();
    // A status with a source comes from a broken connection, and not from the collector.
    let is_transient = RETRIED_CODES.contains(&status.code())
        || (status.code() == Code::ResourceExhausted && advice.is_some())
        || status.source().is_some();
    let delay = advice.and_then(|it| it.retry_delay).unwrap_or_default();
    Err(match is_transient {
        true => Failure::Transient { cause, delay },
        false => Failure::Final { cause, spans: None },
    })
}

fn of_success(response: ExportTraceServiceResponse) -> Result<(), Failure> {
    match response.partial_success {
        Some(partial) if partial.rejected_spans > 0 => Err(Failure::Final {
            cause: format!(
                "the collector rejects some: {}",
                quote(&partial.error_message)
            ),
            spans: Some(partial.rejected_spans.unsigned_abs()),
        }),
        _ => Ok(()),
    }
}

fn quote(message: &str) -> String {
    let printable = message.chars().filter(|c| !c.is_control());
    printable.take(MAX_MESSAGE_CHARS).collect()
}
