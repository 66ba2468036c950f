//! Streamed replies. The body owns the [`Generation`], so a client that leaves aborts it.

use std::io;

use axum::{
    body::Body,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, future, stream};

use super::format::ReplyFormat;
use crate::process::{Generation, Usage};

/// Server-sent events: the first token alone, then `interval` tokens an event.
pub(super) fn events(
    generation: Generation,
    mut format: Box<dyn ReplyFormat>,
    interval: u32,
    cut_after: Option<u32>,
) -> Response {
    let mut accepted = String::new();
    format.accepted(&mut accepted);
    let accepted = stream::iter((!accepted.is_empty()).then_some(Ok(accepted)));

    let last = generation.usage().output.min(cut_after.unwrap_or(u32::MAX));
    let events = Events {
        generation,
        format,
        interval,
        sent: 0,
        last,
        cut: cut_after.is_some(),
    };
    let tokens = stream::unfold(events, |mut events| async move {
        events.next_chunk().await.map(|chunk| (Ok(chunk), events))
    });
    let ending = stream::iter(cut_after).then(|_| cut());
    let body = Body::from_stream(accepted.chain(tokens).chain(ending));
    ([(CONTENT_TYPE, "text/event-stream; charset=utf-8")], body).into_response()
}

/// The start of an unstreamed reply, then a broken connection.
pub(super) fn truncated_json() -> Response {
    let start = stream::once(future::ok("{".to_owned()));
    let body = Body::from_stream(start.chain(stream::once(cut())));
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

async fn cut() -> io::Result<String> {
    // Hyper discards what it has buffered when a body fails, so let it flush first.
    tokio::task::yield_now().await;
    Err(io::ErrorKind::ConnectionAborted.into())
}

struct Events {
    generation: Generation,
    format: Box<dyn ReplyFormat>,
    interval: u32,
    sent: u32,
    last: u32,
    cut: bool,
}

impl Events {
    /// Every event that is due, in one write: a stream that falls behind gets cheaper.
    async fn next_chunk(&mut self) -> Option<String> {
        if self.sent == self.last {
            return None;
        }
        let usage = self.generation.wait_for(self.next_boundary()).await;
        let mut chunk = String::with_capacity(512);
        if self.sent == 0 {
            self.format.prefilled(usage, &mut chunk);
        }
        while self.sent < self.last && self.next_boundary() <= usage.generated {
            let generated = self.next_boundary();
            self.format
                .delta(self.sent, Usage { generated, ..usage }, &mut chunk);
            self.sent = generated;
        }
        if self.sent == self.last && !self.cut {
            self.format.finished(usage, &mut chunk);
        }
        Some(chunk)
    }

    fn next_boundary(&self) -> u32 {
        match self.sent {
            0 => 1,
            sent => sent.saturating_add(self.interval).min(self.last),
        }
    }
}
