//! Traces in Mooncake's format: one JSON object a line, with an id for each block of the prompt.

use std::{num::NonZeroU32, path::Path, str::FromStr, time::Duration};

use serde_json::{Map, Value};

use super::request::{MAX_REQUESTS, MAX_TOKENS, Message, Request, Role, Segment};
use crate::error::Error;

/// Tokens for each id in the traces that Mooncake published.
pub const MOONCAKE_BLOCK_SIZE: NonZeroU32 = NonZeroU32::new(512).unwrap();

/// Well past any Unix time in milliseconds, and short of one in microseconds.
const MAX_TIMESTAMP: f64 = 1e14;

/// One line of a trace.
pub(super) struct TracedRequest {
    pub request: Request,
    /// From its arrival to the end of its reply. Zero if that is not known, or was not read.
    pub duration: Duration,
}

/// Reads the text of the file at `path`, and sorts it. The earliest request arrives at time zero.
pub(super) fn parse(
    path: &Path,
    text: &str,
    block_size: NonZeroU32,
    reads_durations: bool,
) -> Result<Vec<TracedRequest>, Error> {
    let mut requests = Vec::new();
    let lines = text
        .lines()
        .flat_map(|line| line.trim_end_matches('\r').split('\r'));
    for (line, record) in (1..).zip(lines) {
        // Concatenated files have a byte-order mark at the start of each part.
        let record = record.trim_start_matches('\u{feff}').trim();
        if record.is_empty() {
            continue;
        }
        if requests.len() == MAX_REQUESTS {
            let cause = format!("more than {MAX_REQUESTS} requests; split the trace");
            return Err(Error::trace(path, cause));
        }
        let in_line = |cause| Error::TraceLine {
            path: path.to_owned(),
            line,
            cause,
        };
        let record = Record::parse(record).map_err(in_line)?;
        let duration = match record.0.get("duration_ms") {
            Some(value) if reads_durations && !value.is_null() => record.time("duration_ms"),
            _ => Ok(Duration::ZERO),
        };
        requests.push(TracedRequest {
            request: parse_request(&record, line, block_size).map_err(in_line)?,
            duration: duration.map_err(in_line)?,
        });
    }
    requests.sort_by_key(|traced| traced.request.arrival);
    let start = requests.first().map(|traced| traced.request.arrival);
    let start = start.ok_or_else(|| Error::trace(path, "the trace holds no requests"))?;
    for traced in &mut requests {
        traced.request.arrival -= start;
    }
    Ok(requests)
}

fn parse_request(record: &Record, line: usize, block_size: NonZeroU32) -> Result<Request, String> {
    let arrival = record.time("timestamp")?;
    let input_tokens = record.tokens("input_length", 1)?;
    // Servers reject a request for zero tokens.
    let output_tokens = record.tokens("output_length", 0)?.max(1);

    let mut ids = record.hash_ids()?;
    let blocks = input_tokens.div_ceil(block_size.get());
    if ids.len() != blocks as usize {
        if ids.len() != (input_tokens / block_size) as usize {
            return Err(format!(
                "`hash_ids` has {} ids, but {input_tokens} tokens make {blocks} blocks of \
                 {block_size}; if the trace uses another size, give it with --trace-block-size",
                ids.len(),
            ));
        }
        // Some traces give the partial last block no id. It is then shared with nothing.
        ids.push((1 << 63) + line as u64);
    }
    let starts = (0..input_tokens).step_by(block_size.get() as usize);
    let segments = ids.into_iter().zip(starts).map(|(id, start)| Segment {
        id,
        tokens: (input_tokens - start).min(block_size.get()),
    });
    Ok(Request {
        arrival,
        messages: vec![Message {
            role: Role::User,
            segments: segments.collect(),
        }],
        output_tokens,
    })
}

struct Record(Map<String, Value>);

impl Record {
    fn parse(text: &str) -> Result<Self, String> {
        serde_json::from_str(text).map(Self).map_err(|error| {
            // The parser saw one line, so the line number that it adds would mislead.
            let cause = error.to_string().replace(" line 1 column", " column");
            format!("expected one JSON object a line: {cause}")
        })
    }

    fn field(&self, key: &str) -> Result<&Value, String> {
        self.0.get(key).ok_or_else(|| format!("`{key}` is missing"))
    }

    fn number(&self, key: &str, wanted: &str, valid: impl Fn(f64) -> bool) -> Result<f64, String> {
        let value = self.field(key)?;
        value
            .as_f64()
            .or_else(|| quoted(value))
            .filter(|&number| valid(number))
            .ok_or_else(|| mismatch(key, value, wanted))
    }

    fn time(&self, key: &str) -> Result<Duration, String> {
        let millis = self.number(key, "milliseconds, from 0 to 1e14", |millis| {
            (0.0..=MAX_TIMESTAMP).contains(&millis)
        })?;
        Ok(Duration::from_secs_f64(millis / 1e3))
    }

    fn tokens(&self, key: &str, least: u32) -> Result<u32, String> {
        let range = f64::from(least)..=f64::from(MAX_TOKENS);
        let wanted = format!("a whole number from {least} to {MAX_TOKENS}");
        Ok(self.number(key, &wanted, |count| {
            range.contains(&count) && count.fract() == 0.0
        })? as u32)
    }

    fn hash_ids(&self) -> Result<Vec<u64>, String> {
        let value = self.field("hash_ids")?;
        let ids = value
            .as_array()
            .and_then(|ids| ids.iter().map(hash_id).collect());
        ids.ok_or_else(|| mismatch("hash_ids", value, "a list of 64-bit integers"))
    }
}

fn hash_id(value: &Value) -> Option<u64> {
    // A larger float has lost digits, and distinct ids could have become equal.
    let exact = |id: &f64| id.fract() == 0.0 && id.abs() < 2f64.powi(53);
    let float = || value.as_f64().filter(exact).map(|id| id as i64);
    let signed = || value.as_i64().or_else(float).or_else(|| quoted(value));
    value
        .as_u64()
        .or_else(|| quoted(value))
        .or_else(|| signed().map(i64::cast_unsigned))
}

/// A number in a string, which is how many exporters write 64-bit integers.
fn quoted<T: FromStr>(value: &Value) -> Option<T> {
    value.as_str()?.parse().ok()
}

fn mismatch(key: &str, value: &Value, wanted: &str) -> String {
    let text = value.to_string();
    let ellipsis = if text.chars().count() > 40 { "..." } else { "" };
    format!("`{key}` is {text:.40}{ellipsis}; it must be {wanted}")
}
