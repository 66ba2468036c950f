//! A span for each traced request, in the W3C's trace context. The shim exports them.

use rand::RngExt;

use crate::model::messages::Span;
use crate::model::{Headers, Request, Rng, Time};

/// The header that names a request's trace, and the span that sent the request.
pub const TRACE_HEADER: &str = "traceparent";
const SAMPLED: u8 = 1;
/// As much of `tracestate` as the standard asks a proxy to pass on.
const MAX_STATE_BYTES: usize = 512;
/// The most spans that are kept for a shim that is away.
const MAX_UNREPORTED: usize = 10_000;

#[derive(Default)]
pub(crate) struct Tracer {
    /// `None` while tracing is off.
    pub sample_ratio: Option<f64>,
    pub ended: Vec<Span>,
    pub dropped: u64,
}

impl Tracer {
    /// If the request is traced: its span, and the [`TRACE_HEADER`] for its replica.
    pub fn start(
        &self,
        request: &Request,
        headers: Headers<'_>,
        now: Time,
        rng: &mut Rng,
    ) -> Option<(Span, String)> {
        let sample_ratio = self.sample_ratio?;
        let parent = headers(TRACE_HEADER).and_then(|header| TraceParent::parse(&header));
        let (trace, flags) = match &parent {
            Some(parent) if parent.flags & SAMPLED == 0 => return None,
            Some(parent) => (parent.trace, parent.flags),
            None if rng.random::<f64>() >= sample_ratio => return None,
            None => (rng.random_range(1..=u128::MAX), SAMPLED),
        };
        let state = parent.as_ref().and_then(|_| headers("tracestate"));
        let state = state.filter(|state| state.len() <= MAX_STATE_BYTES);
        let span = Span {
            trace: trace.to_be_bytes().into(),
            id: rng.random_range(1..=u64::MAX),
            parent: parent.map(|parent| parent.id),
            state: state
                .and_then(|state| String::from_utf8(state).ok())
                .unwrap_or_default(),
            started_nanos: now.as_nanos(),
            model: request.model.clone(),
            ..Span::default()
        };
        let header = format!("00-{trace:032x}-{:016x}-{flags:02x}", span.id);
        Some((span, header))
    }

    pub fn end(&mut self, span: Span) {
        match self.ended.len() < MAX_UNREPORTED {
            true => self.ended.push(span),
            false => self.dropped += 1,
        }
    }
}

struct TraceParent {
    trace: u128,
    id: u64,
    flags: u8,
}

impl TraceParent {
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
        // A later version of the standard may have more fields.
        (version > 0 || fields.next().is_none()).then_some(parent)
    }
}
