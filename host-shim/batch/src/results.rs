//! A job's output file and error file. They are also its journal: each result's id ends in the number
//! of its line, so a job that starts again reads them to learn what is done. A result and the record
//! of it are thus one write, and no crash can leave a line with two results or none.

use std::collections::HashSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::catalog::Catalog;
use crate::delivery::{MAX_REPLY_BYTES, Outcome, header};
use crate::lines::Lines;
use crate::records::{Batch, Job, Name, RequestCounts, Usage, to_json};
use crate::store::{Lease, Result};

pub const EXPIRED: &str = "batch_expired";
/// How much is kept of a reply that is not JSON, and of a request id.
const MAX_TEXT_BYTES: usize = 4096;

/// One line of either file.
#[derive(Serialize, Deserialize)]
pub struct LineResult {
    id: String,
    custom_id: String,
    response: Option<Reply>,
    error: Option<Failure>,
}

#[derive(Serialize, Deserialize)]
struct Reply {
    status_code: u16,
    request_id: String,
    body: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    code: String,
    message: String,
}

impl LineResult {
    /// A result that has yet to be given a reply or an error.
    pub fn new(batch: &Name, line: u32, custom_id: String) -> Self {
        let batch = batch.id().trim_start_matches(Batch::ID_PREFIX);
        Self {
            id: format!("batch_req_{batch}_{line}"),
            custom_id,
            response: None,
            error: None,
        }
    }

    pub fn with_error(mut self, code: &str, message: &str) -> Self {
        let (code, message) = (code.into(), message.into());
        self.error = Some(Failure { code, message });
        self
    }

    pub fn with_outcome(mut self, outcome: Outcome) -> Self {
        let reply = match outcome {
            Ok(reply) => reply,
            Err(message) => return self.with_error("request_failed", &message),
        };
        let text = String::from_utf8_lossy(reply.body());
        // In valid JSON, a line break is only ever white space.
        let json = serde_json::from_str::<&RawValue>(&text).ok();
        let json = json.map(|json| json.get().replace(['\n', '\r'], " "));
        let json = json.and_then(|json| RawValue::from_string(json).ok());
        let is_json = json.is_some();
        let as_string = || to_raw_value(shorten(&text)).expect("any text is a JSON string");
        self.response = Some(Reply {
            status_code: reply.status().as_u16(),
            request_id: shorten(header(&reply, "x-request-id").unwrap_or(&self.id)).into(),
            body: json.unwrap_or_else(as_string),
        });
        match reply.status().is_success() && !is_json {
            true => self.with_error("invalid_response", "The reply is not JSON."),
            false => self,
        }
    }

    fn line(&self) -> Option<u32> {
        self.id.rsplit_once('_')?.1.parse().ok()
    }

    fn is_success(&self) -> bool {
        let status = self.response.as_ref().map(|reply| reply.status_code);
        self.error.is_none() && matches!(status, Some(200..300))
    }
}

fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// One of the two files.
pub struct ResultFile {
    pub name: Name,
    pub bytes: u64,
}

/// What the results so far add up to.
#[derive(Default)]
pub struct Totals {
    pub counts: RequestCounts,
    pub usage: Usage,
    pub has_expired: bool,
    /// The numbers of the lines that have a result.
    pub lines: HashSet<u32>,
}

pub struct Results {
    pub output: ResultFile,
    pub errors: ResultFile,
    pub totals: Totals,
}

impl Results {
    /// Reads what earlier runs of the job have written.
    pub async fn recover(catalog: &Catalog, name: &Name, job: &Job) -> Result<Self> {
        let mut totals = Totals::default();
        let [output, errors] = [&job.output_file_id, &job.error_file_id].map(|id| name.sibling(id));
        Ok(Self {
            output: ResultFile::recover(catalog, output, &mut totals).await?,
            errors: ResultFile::recover(catalog, errors, &mut totals).await?,
            totals,
        })
    }

    /// Waits for as long as the store is full, which holds the job's other lines back.
    pub async fn append(
        &mut self,
        catalog: &Catalog,
        lease: &Lease,
        results: Vec<LineResult>,
    ) -> Result<()> {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        for result in results {
            self.totals.add(&result);
            let lines = if result.is_success() {
                &mut output
            } else {
                &mut errors
            };
            lines.extend(to_json(&result));
            lines.push(b'\n');
        }
        self.output.append(catalog, lease, output.into()).await?;
        self.errors.append(catalog, lease, errors.into()).await
    }
}

impl ResultFile {
    /// The file ends before the first line that is not whole.
    async fn recover(catalog: &Catalog, name: Name, totals: &mut Totals) -> Result<Self> {
        // Each byte of a reply that is not UTF-8 has become three.
        let mut lines = Lines::new(&*catalog.store, &name, 4 * MAX_REPLY_BYTES);
        let mut bytes = 0;
        while let Some(line) = lines.next().await?
            && line.ends_with(b"\n")
            && let Ok(result) = serde_json::from_slice(line)
        {
            totals.add(&result);
            bytes += line.len() as u64;
        }
        Ok(Self { name, bytes })
    }

    async fn append(&mut self, catalog: &Catalog, lease: &Lease, lines: Bytes) -> Result<()> {
        if !lines.is_empty() {
            let (name, offset) = (self.name.as_str(), self.bytes);
            let append = || {
                catalog
                    .store
                    .append(name, offset, lines.clone(), Some(lease))
            };
            catalog.retry(append).await?;
            self.bytes += lines.len() as u64;
        }
        Ok(())
    }
}

impl Totals {
    fn add(&mut self, result: &LineResult) {
        self.lines.extend(result.line());
        self.has_expired |= result.error.as_ref().is_some_and(|it| it.code == EXPIRED);
        match &result.response {
            Some(reply) if result.is_success() => {
                self.counts.completed += 1;
                add_usage(&mut self.usage, &reply.body);
            }
            _ => self.counts.failed += 1,
        }
    }
}

/// Chat calls the two sides of a request `prompt` and `completion`, and newer APIs `input` and `output`.
fn add_usage(sum: &mut Usage, body: &RawValue) {
    #[derive(Deserialize)]
    struct Body {
        usage: Value,
    }
    let Ok(Body { usage }) = serde_json::from_str(body.get()) else {
        return;
    };
    let add = |sum: &mut u64, sides: [&str; 2], field: &str| {
        let read = |side| usage.pointer(&format!("/{side}_{field}"))?.as_u64();
        *sum = sum.saturating_add(sides.into_iter().find_map(read).unwrap_or(0));
    };
    let (input, output) = (["prompt", "input"], ["completion", "output"]);
    add(&mut sum.input_tokens, input, "tokens");
    add(&mut sum.output_tokens, output, "tokens");
    let cached = &mut sum.input_tokens_details.cached_tokens;
    add(cached, input, "tokens_details/cached_tokens");
    let reasoning = &mut sum.output_tokens_details.reasoning_tokens;
    add(reasoning, output, "tokens_details/reasoning_tokens");
    sum.total_tokens = sum.input_tokens.saturating_add(sum.output_tokens);
}
