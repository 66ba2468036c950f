//! llm-d-async's requests and results, as JSON.

use std::collections::BTreeMap;

use http::Uri;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use crate::delivery::Outcome;
use crate::host::Host;
use crate::records::{Sender, to_json};

/// llm-d-async's defaults.
const RESULT_LIST: &str = "result-list";
const ENDPOINT: &str = "/v1/completions";
/// More would not fit in a request anyway.
const MAX_HEADERS: usize = 1000;

/// As much of a message as it takes to answer it.
pub struct Message<'a> {
    pub id: String,
    pub routing: Routing,
    data: &'a RawValue,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Routing {
    /// Tells apart the requests that reuse an id.
    pub request_token: String,
    result_queue_name: String,
    pub result_ttl_seconds: i64,
    /// The key of a payload that is stored apart from its message.
    pub payload_ref: String,
}

pub struct Request {
    pub path: Uri,
    /// In Unix seconds.
    pub deadline: u64,
    pub sender: Sender,
    pub payload: Option<Vec<u8>>,
}

/// A reply, or else an error.
#[derive(Default, Serialize)]
pub struct Answer {
    #[serde(skip_serializing_if = "Option::is_none")]
    status_code: Option<u16>,
    payload: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_code: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_message: Option<String>,
}

#[derive(Deserialize)]
struct RawMessage<'a> {
    #[serde(default)]
    internal: Routing,
    #[serde(borrow)]
    data: &'a RawValue,
}

#[derive(Deserialize)]
struct RawId {
    id: String,
}

#[derive(Deserialize)]
struct RawRequest<'a> {
    deadline: u64,
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
    endpoint: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    metadata: Option<BTreeMap<String, String>>,
}

#[derive(Serialize)]
struct RawResult<'a> {
    id: &'a str,
    #[serde(flatten)]
    answer: Answer,
    #[serde(skip_serializing_if = "str::is_empty")]
    request_token: &'a str,
}

impl<'a> Message<'a> {
    pub fn parse(member: &'a [u8]) -> Option<Self> {
        let RawMessage { internal, data } = serde_json::from_slice(member).ok()?;
        let RawId { id } = serde_json::from_str(data.get()).ok()?;
        (!id.is_empty()).then_some(Self {
            id,
            routing: internal,
            data,
        })
    }

    /// An error is a sentence for the producer.
    pub fn request(&self, host: &dyn Host) -> Result<Request, &'static str> {
        let raw: RawRequest = serde_json::from_str(self.data.get()).or(Err(
            "`deadline` must be in Unix seconds, and `headers` and `metadata` must hold strings.",
        ))?;
        let endpoint = raw.endpoint.as_deref().filter(|path| !path.is_empty());
        let path = Some(endpoint.unwrap_or(ENDPOINT)).filter(|path| path.starts_with('/'));
        let path = path.and_then(|path| path.parse().ok());
        let headers = raw.headers.unwrap_or_default();
        if headers.len() > MAX_HEADERS {
            return Err("The request has too many headers.");
        }
        let metadata = raw.metadata.unwrap_or_default();
        let lookup = |wanted: &str| {
            let mut pairs = headers.iter().chain(&metadata);
            let (_, value) = pairs.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
            Some(value.clone().into_bytes())
        };
        let tenant = host.tenant(&lookup).unwrap_or_default();
        Ok(Request {
            path: path.ok_or("`endpoint` must be a path, such as /v1/completions.")?,
            deadline: raw.deadline,
            sender: Sender { headers, tenant },
            payload: raw.payload.map(|payload| payload.get().into()),
        })
    }

    pub fn result_list(&self) -> &str {
        match &*self.routing.result_queue_name {
            "" => RESULT_LIST,
            list => list,
        }
    }

    pub fn result(&self, answer: Answer) -> Vec<u8> {
        to_json(&RawResult {
            id: &self.id,
            answer,
            request_token: &self.routing.request_token,
        })
    }
}

impl Answer {
    pub fn of(outcome: Outcome) -> Self {
        match outcome {
            Ok(reply) => Self {
                status_code: Some(reply.status().as_u16()),
                payload: String::from_utf8_lossy(reply.body()).into(),
                ..Self::default()
            },
            Err(message) => Self::error("INFERENCE_ERROR", &message),
        }
    }

    pub fn error(code: &'static str, message: &str) -> Self {
        Self {
            status_code: None,
            payload: json!({"error": message}).to_string(),
            error_code: Some(code),
            error_message: Some(message.into()),
        }
    }
}
