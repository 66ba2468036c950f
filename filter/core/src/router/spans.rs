//! A span for each traced request, under the W3C's trace context. The shim exports them.

use hashbrown::HashMap;
use rand::RngExt;

use super::Router;
use crate::config::Config;
use crate::model::messages::Span;
use crate::model::{Headers, Refusal, Request, RequestId, Time};

/// The header that names a request's trace, and the span that sent it.
pub const TRACE_HEADER: &str = "traceparent";
const SAMPLED: u8 = 1;
/// As much as the standard asks to have passed on.
const MAX_STATE_BYTES: usize = 512;
/// The most that are kept for a shim that is away.
const MAX_UNREPORTED: usize = 10_000;

#[derive(Default)]
pub(super) struct Spans {
    /// `None` while tracing is off.
    sample_ratio: Option<f64>,
    open: HashMap<RequestId, Span>,
    pub ended: Vec<Span>,
    pub dropped: u64,
}

impl Spans {
    pub fn new(config: &Config) -> Self {
        Self {
            sample_ratio: config.tracing.as_ref().map(|tracing| tracing.sample_ratio),
            ..Self::default()
        }
    }
}

/// A [`TRACE_HEADER`].
struct Parent {
    trace: u128,
    id: u64,
    flags: u8,
}

impl Parent {
    /// A later version may have more fields.
    fn parse(header: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(header).ok()?.split('-');
        let mut hexadecimal = |digits: usize| {
            let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let field = fields
                .next()
                .filter(|field| field.len() == digits && field.bytes().all(is_digit))?;
            u128::from_str_radix(field, 16).ok()
        };
        let version = hexadecimal(2).filter(|version| *version != 0xff)?;
        let parent = Self {
            trace: hexadecimal(32).filter(|trace| *trace != 0)?,
            id: hexadecimal(16).filter(|id| *id != 0)? as u64,
            flags: hexadecimal(2)? as u8,
        };
        (version > 0 || fields.next().is_none()).then_some(parent)
    }
}

impl Router {
    /// Starts the request's span if it is traced, and returns the [`TRACE_HEADER`] for its replica.
    pub fn open_span(
        &mut self,
        id: RequestId,
        request: &Request,
        headers: Headers<'_>,
        now: Time,
    ) -> Option<String> {
        let sample_ratio = self.spans.sample_ratio?;
        let parent = headers(TRACE_HEADER).and_then(|header| Parent::parse(&header));
        let (trace, flags) = match &parent {
            Some(parent) if parent.flags & SAMPLED == 0 => return None,
            Some(parent) => (parent.trace, parent.flags),
            None if self.rng.random::<f64>() >= sample_ratio => return None,
            None => (self.rng.random_range(1..=u128::MAX), SAMPLED),
        };
        let state = parent.as_ref().and_then(|_| headers("tracestate"));
        let state = state.filter(|state| state.len() <= MAX_STATE_BYTES);
        let span = Span {
            trace: trace.to_be_bytes().into(),
            id: self.rng.random_range(1..=u64::MAX),
            parent: parent.map(|parent| parent.id),
            state: state
                .and_then(|state| String::from_utf8(state).ok())
                .unwrap_or_default(),
            started_nanos: now.as_nanos(),
            model: request.model.clone(),
            ..Span::default()
        };
        let header = format!("00-{trace:032x}-{:016x}-{flags:02x}", span.id);
        self.spans.open.insert(id, span);
        Some(header)
    }

    /// The request leaves, for a replica or with its `refusal`. The clock is read only if it has a span.
    pub fn close_span(
        &mut self,
        id: RequestId,
        refusal: Option<&Refusal>,
        now: impl FnOnce() -> Time,
    ) {
        let span = self
            .spans
            .sample_ratio
            .and_then(|_| self.spans.open.remove(&id));
        match span {
            Some(span) if self.spans.ended.len() < MAX_UNREPORTED => {
                let span = Span {
                    ended_nanos: now().as_nanos(),
                    label: self.label(id),
                    refusal: refusal.map(|refusal| refusal.code().into()),
                    ..span
                };
                self.spans.ended.push(span);
            }
            Some(_) => self.spans.dropped += 1,
            None => {}
        }
    }
}
