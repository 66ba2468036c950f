//! Validates an input file, and notes where each of its requests lies.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use warmpath_core::inspect::Inspector;
use warmpath_core::inspect::route::Path;
use xxhash_rust::xxh3::xxh3_128;

use crate::lines::Lines;
use crate::order::Prefix;
use crate::records::{InputError, Name};
use crate::store::{self, Store};

/// OpenAI's limit.
const MAX_REQUESTS: usize = 50_000;
/// The default of `max_body_bytes`.
const MAX_LINE_BYTES: usize = 32 << 20;
const MAX_CUSTOM_ID_BYTES: usize = 512;
const MAX_ERRORS: usize = 100;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Where a request lies in its file.
#[derive(Clone, Copy)]
pub struct Line {
    /// As an editor shows it.
    pub number: u32,
    pub offset: u64,
    pub length: usize,
}

/// An input file. It is valid if it has no errors.
#[derive(Default)]
pub struct Input {
    pub lines: Vec<(Prefix, Line)>,
    /// The model of the first line that names one.
    pub model: Option<String>,
    pub errors: Vec<InputError>,
}

/// One line of an input file.
pub struct Request<'a> {
    pub custom_id: String,
    pub body: &'a str,
}

#[derive(Deserialize)]
struct RawRequest<'a> {
    #[serde(borrow)]
    custom_id: Option<&'a RawValue>,
    method: Option<&'a RawValue>,
    url: Option<&'a RawValue>,
    body: Option<&'a RawValue>,
}

impl InputError {
    pub fn new(code: &str, param: Option<&str>, message: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            message: message.into(),
            param: param.map(Into::into),
            line: None,
        }
    }
}

impl<'a> Request<'a> {
    pub fn parse(line: &'a [u8], endpoint: &str) -> Result<Self, InputError> {
        let raw = RawRequest::parse(line)?;
        let invalid = |code, param, message: &str| InputError::new(code, Some(param), message);
        let text = |value: Option<&RawValue>| serde_json::from_str::<String>(value?.get()).ok();
        let custom_id = text(raw.custom_id).filter(|id| id.len() <= MAX_CUSTOM_ID_BYTES);
        let Some(custom_id) = custom_id else {
            let message =
                format!("`custom_id` must be a string of up to {MAX_CUSTOM_ID_BYTES} bytes.");
            return Err(invalid("invalid_custom_id", "custom_id", &message));
        };
        if !text(raw.method).is_some_and(|method| method.eq_ignore_ascii_case("POST")) {
            return Err(invalid(
                "invalid_method",
                "method",
                "`method` must be POST.",
            ));
        }
        if text(raw.url).as_deref() != Some(endpoint) {
            let message = format!("`url` must be the batch's endpoint, {endpoint}.");
            return Err(invalid("mismatched_url", "url", &message));
        }
        match raw.body.map(RawValue::get) {
            Some(body) if body.starts_with('{') => Ok(Self { custom_id, body }),
            _ => Err(invalid(
                "invalid_body",
                "body",
                "`body` must be a JSON object.",
            )),
        }
    }
}

impl<'a> RawRequest<'a> {
    fn parse(line: &'a [u8]) -> Result<Self, InputError> {
        let invalid = |cause: &str| {
            let message = format!("{cause}. Write one JSON object on each line, in UTF-8.");
            InputError::new("invalid_json_line", None, message)
        };
        let text = str::from_utf8(trim(line)).map_err(|_| invalid("This is not UTF-8"))?;
        if !text.starts_with('{') {
            return Err(invalid("This is not a JSON object"));
        }
        serde_json::from_str(text).map_err(|error| {
            let cause = error
                .to_string()
                .replace(" at line 1 column ", " at column ");
            invalid(&format!("The JSON is malformed: {cause}"))
        })
    }
}

/// Any line may start with a byte-order mark, since files get joined.
fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK)
        .unwrap_or(line)
        .trim_ascii()
}

impl Input {
    /// Reads a file that should be `bytes` long.
    pub async fn read(
        store: &dyn Store,
        name: &Name,
        bytes: u64,
        endpoint: &str,
    ) -> store::Result<Self> {
        let mut validator = Validator {
            endpoint,
            ..Validator::default()
        };
        let mut lines = Lines::new(store, name, MAX_LINE_BYTES);
        let (mut number, mut follows_cr) = (0, false);
        loop {
            let offset = lines.offset();
            let Some(text) = lines.next().await? else {
                break;
            };
            let ends_crlf = follows_cr && text == b"\n";
            follows_cr = text.ends_with(b"\r");
            number += u32::from(!ends_crlf);
            let length = text.len();
            if !validator.add(
                Line {
                    number,
                    offset,
                    length,
                },
                text,
            ) {
                return Ok(validator.input);
            }
        }
        let mut input = validator.input;
        if lines.offset() != bytes {
            let message = "The input file is no longer in the store.";
            input.errors = vec![InputError::new("file_not_found", None, message)];
        } else if input.lines.is_empty() && input.errors.is_empty() {
            let message = "The input file holds no requests.";
            input.errors = vec![InputError::new("empty_file", None, message)];
        }
        Ok(input)
    }
}

#[derive(Default)]
struct Validator<'a> {
    endpoint: &'a str,
    inspector: Inspector,
    /// The number of the line that has each `custom_id`, by its hash.
    custom_ids: HashMap<u128, u32>,
    input: Input,
}

impl Validator<'_> {
    /// Returns whether reading on is of any use.
    fn add(&mut self, line: Line, text: &[u8]) -> bool {
        let (mut error, goes_on) = if text.len() > MAX_LINE_BYTES {
            let message = format!("A line may have up to {} MiB.", MAX_LINE_BYTES >> 20);
            (InputError::new("line_too_long", None, message), false)
        } else if trim(text).is_empty() {
            return true;
        } else if self.input.lines.len() == MAX_REQUESTS {
            let message =
                format!("A batch may have up to {MAX_REQUESTS} requests. Split the file.");
            (InputError::new("too_many_requests", None, message), false)
        } else if let Err(error) = self.add_request(line, text) {
            (error, true)
        } else {
            return true;
        };
        error.line = Some(line.number);
        error.message = format!("Line {}: {}", line.number, error.message);
        self.input.errors.push(error);
        goes_on && self.input.errors.len() < MAX_ERRORS
    }

    fn add_request(&mut self, line: Line, text: &[u8]) -> Result<(), InputError> {
        let request = Request::parse(text, self.endpoint)?;
        let custom_id = self
            .custom_ids
            .entry(xxh3_128(request.custom_id.as_bytes()));
        let first = *custom_id.or_insert(line.number);
        if first != line.number {
            let message = format!("This `custom_id` is also on line {first}.");
            return Err(InputError::new(
                "duplicate_custom_id",
                Some("custom_id"),
                message,
            ));
        }
        let api = Path::new(self.endpoint.as_bytes()).api();
        // A body that cannot be inspected is left for the proxy to judge.
        let inspection = self.inspector.inspect(api, request.body.as_bytes());
        let inspection = inspection.unwrap_or_default();
        if inspection.stream || inspection.is_background {
            let message = "A batch holds whole replies, so leave out `stream` and `background`.";
            return Err(InputError::new("invalid_body", Some("body"), message));
        }
        self.input.model = self.input.model.take().or(inspection.model);
        self.input
            .lines
            .push((Prefix::of(&inspection.prompt), line));
        Ok(())
    }
}
