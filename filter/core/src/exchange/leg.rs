//! The steps of a [relayed](super::relay) exchange: a leg starts, replies, and ends or breaks.

use std::mem;
use std::time::Duration;

use super::context::Context;
use super::downstream::Downstream;
use super::host::{Action, Event, Headers, Property, StreamId};
use super::relay::Relay;
use super::state::{Exchange, RetryState, State};
use crate::inspect::reply::Fault;
use crate::lifecycle::{Outcome, Retry};
use crate::model::{Attempt, End};

/// After a call has found no relay listener, or a worker there that did not expect it, none is tried
/// for this long.
const RELAY_RETRY: Duration = Duration::from_secs(10);
/// How often a stream that cannot move is looked at again, which means reading its request.
const MOVE_RETRY: Duration = Duration::from_secs(3);

/// Does what had to wait for an event that belongs to no stream.
pub fn on_wake(exchange: &mut Exchange, cx: &mut Context) {
    if let RetryState::Marked(retry) = exchange.retry
        && exchange.relay.is_some()
        && !restart(exchange, cx, retry)
    {
        fail(exchange, cx);
    }
    let Some(relay) = &mut exchange.relay else {
        return;
    };
    relay.downstream.on_wake(cx);
    if let State::Calling(next) = &mut exchange.state
        && !next.is_calling
        && relay.call(cx, next).is_none()
    {
        fail(exchange, cx);
    }
}

/// The relay's call with this number has ended. A leg that came back has nothing to say here.
pub fn on_call_reply(
    exchange: &mut Exchange,
    cx: &mut Context,
    number: u32,
    status: u16,
    body: &[u8],
) {
    let (Some(relay), State::Calling(next)) = (&mut exchange.relay, &mut exchange.state) else {
        return;
    };
    if number != relay.calls || !next.is_calling {
        return;
    }
    if let Some(continuation) = &mut next.continuation {
        // The adviser may have gone together with the stream's replica.
        match matches!(status, 0 | 500..) && next.advisers.len() > 1 {
            true => _ = next.advisers.pop(),
            false => continuation.answer(status, body),
        }
        next.is_calling = false;
        cx.wake_later();
    } else if let Some(forward) = next.forward.take() {
        // The client's request is still whole, and goes to its replica directly.
        relay.cancel_leg(cx);
        cx.relay_from
            .insert(relay.cluster.clone(), cx.ticked_at + RELAY_RETRY);
        (exchange.relay, exchange.may_relay, cx.stream) = (None, false, cx.client);
        if exchange.apply(cx, Outcome::Forward(forward)) == Action::Continue {
            cx.request().resume();
        }
    } else {
        fail(exchange, cx);
    }
}

/// A call has come back as the stream `leg`. Returns `None` if the exchange does not expect it.
pub fn adopt(
    exchange: &mut Exchange,
    cx: &mut Context,
    leg: StreamId,
    headers: Headers,
    attempt: Attempt,
) -> Option<Action> {
    let (Some(relay), State::Calling(next)) = (&mut exchange.relay, &exchange.state) else {
        return None;
    };
    cx.stream = leg;
    // A request for another cluster than the relay listener's would miss its replica.
    if relay.leg.is_some() || cx.property(Property::ClusterName) != relay.cluster {
        return None;
    }
    relay.leg = Some(leg);
    if next.forward.is_some() {
        return Some(Action::Pause);
    }
    let has_headers = relay.downstream.has_headers();
    // It is a new decision, as on the re-entry listener.
    let earlier = mem::replace(exchange, *Exchange::new(leg));
    (exchange.relay, exchange.usage) = (earlier.relay, earlier.usage);
    exchange.recorder = earlier.recorder;
    (exchange.rejection, exchange.alias, cx.id) = (earlier.rejection, earlier.alias, leg);
    // One reply never comes from two models.
    if let Some(alias) = exchange.alias.as_mut().filter(|_| has_headers) {
        alias.settle();
    }
    Some(exchange.on_request_headers(cx, headers, Some(attempt), true))
}

/// Handles an event of the exchange's leg. Nothing of the reply goes on in the leg itself.
pub fn on_event(exchange: &mut Exchange, cx: &mut Context, event: Event) -> Action {
    let is_over = |exchange: &Exchange| {
        matches!(exchange.retry, RetryState::Marked(_))
            || matches!(exchange.state, State::Calling(_))
            || exchange
                .relay
                .as_ref()
                .is_none_or(|relay| relay.downstream.is_ended())
    };
    match event {
        Event::RequestBody { length, is_last } => {
            return on_request_body(exchange, cx, length, is_last);
        }
        Event::End => {
            if let Some(relay) = &mut exchange.relay {
                relay.leg = None;
            }
            if !is_over(exchange) {
                end_reply(exchange, cx, true);
            }
            return Action::Continue;
        }
        _ if is_over(exchange) => {}
        Event::ReplyHeaders { has_body } => {
            exchange.on_reply_headers(cx, true);
            if !is_over(exchange)
                && let Some(relay) = &mut exchange.relay
            {
                relay.begin_reply(cx.reply().headers());
                // The call would wait for those bytes for ever.
                cx.reply().remove_header("content-length");
                on_chunk(exchange, cx, &[], !has_body);
            }
        }
        Event::ReplyBody { length, is_last } => {
            let chunk = cx.reply().body(0..length);
            if length > 0 {
                cx.reply().splice_body(0..length, &[]);
            }
            let renamed = exchange.alias.as_mut().and_then(|it| it.rename(&chunk));
            on_chunk(exchange, cx, &renamed.unwrap_or(chunk), is_last);
        }
        Event::RequestHeaders { .. } | Event::RequestTrailers => {}
    }
    // A leg that was cancelled must not go on.
    match exchange.relay.as_ref().and_then(|relay| relay.leg) {
        Some(_) => Action::Continue,
        None => Action::Pause,
    }
}

/// Moves a stream that has stalled or is drained, and keeps the client's stream alive.
pub fn check_for_stall(exchange: &mut Exchange, cx: &mut Context) {
    let Some(relay) = exchange
        .relay
        .as_mut()
        .filter(|relay| !relay.downstream.is_ended())
    else {
        return;
    };
    relay.keep_alive(cx);
    let outputs = match &exchange.state {
        State::Replying(reader) if reader.has_succeeded => reader.progress.outputs(),
        State::Replying(_) => {
            exchange.check_for_stall(cx);
            return deliver_unless_held(exchange, cx);
        }
        _ => return exchange.check_for_stall(cx),
    };
    let now = cx.ticked_at;
    let silence = relay.silence(outputs, now);
    let (should_move, is_lost) = cx.in_flight(|request| {
        let (must_leave, is_frozen) = (request.must_leave(now), request.is_on_a_frozen_replica());
        let is_silent = silence >= request.patience() && (is_frozen || !relay.has_moved_in_vain());
        let is_lost = (must_leave || is_frozen) && silence >= request.stall_timeout();
        (must_leave || is_silent, is_lost)
    });
    if !should_move || now < relay.stays_until {
        return;
    }
    relay.stays_until = now + MOVE_RETRY;
    let retry = cx.in_flight(|request| request.carry_on(Fault::Hung, outputs, now));
    // A stream that cannot move is better left running, unless it is certain to be lost.
    if !retry.is_some_and(|retry| restart(exchange, cx, retry)) && is_lost {
        fail(exchange, cx);
    }
}

/// Queues a batch request again. One that has shown output is continued from there, if it can be.
pub fn evict(exchange: &mut Exchange, cx: &mut Context) {
    let outputs = match &exchange.state {
        State::Replying(reader) if reader.has_succeeded => reader.progress.outputs(),
        _ => return exchange.evict(cx),
    };
    let now = cx.host.now();
    let retry = cx.in_flight(|request| request.carry_on(Fault::Evicted, outputs, now));
    if let Some(retry) = retry.filter(|_| !exchange.is_reply_complete) {
        restart(exchange, cx, retry);
    }
}

fn on_request_body(
    exchange: &mut Exchange,
    cx: &mut Context,
    length: usize,
    is_last: bool,
) -> Action {
    let State::Calling(next) = &mut exchange.state else {
        return exchange.on_request_body(cx, length, is_last);
    };
    let Some(forward) = next.forward.take_if(|_| is_last) else {
        return Action::Pause;
    };
    Downstream::open(cx, &forward.attempt);
    exchange.apply(cx, Outcome::Forward(forward))
}

fn on_chunk(exchange: &mut Exchange, cx: &mut Context, chunk: &[u8], is_last: bool) {
    let Some(relay) = &mut exchange.relay else {
        return;
    };
    exchange.objects.read(cx, chunk);
    let mut reader = match &mut exchange.state {
        State::Replying(reader) => Some(reader),
        _ => None,
    };
    // Nearly every chunk ends here.
    if let Some(reader) = &mut reader
        && reader.has_succeeded
        && !is_last
        && relay.take_token(chunk)
    {
        reader.progress.count_output();
        cx.was_token = true;
        exchange.usage.read(cx, chunk);
        return relay.downstream.write(cx, chunk);
    }
    if !relay.read(reader, chunk) {
        exchange.state = State::Settled(End::Declined);
        return fail(exchange, cx);
    }
    if relay.has_last_words() {
        return on_fault(exchange, cx);
    } else if is_last {
        return end_reply(exchange, cx, false);
    }
    let held_bytes = relay.held_bytes();
    if !exchange.is_streaming() {
        exchange.await_output(cx, held_bytes);
    }
    deliver_unless_held(exchange, cx);
}

/// The leg's reply is over. `is_broken` says that it lacks the end that HTTP marks.
fn end_reply(exchange: &mut Exchange, cx: &mut Context, is_broken: bool) {
    let Some(relay) = &mut exchange.relay else {
        return;
    };
    exchange.is_reply_complete = true;
    match &mut exchange.state {
        State::Replying(reader) if reader.is_stream => {
            relay.end_reply(reader, is_broken);
            if reader
                .progress
                .fault()
                .is_some_and(|fault| fault != Fault::Rejected)
            {
                return on_fault(exchange, cx);
            }
        }
        _ if is_broken => return fail(exchange, cx),
        _ => {}
    }
    if !exchange.is_streaming() {
        exchange.await_output(cx, 0);
    }
    if matches!(exchange.retry, RetryState::Marked(_)) {
        return;
    }
    deliver(exchange, cx);
    match &mut exchange.relay {
        Some(relay) if !relay.drops_reply() => relay.downstream.end(cx),
        _ => fail(exchange, cx),
    }
}

/// The leg has failed. Another follows if that is allowed and safe.
fn on_fault(exchange: &mut Exchange, cx: &mut Context) {
    let State::Replying(reader) = &exchange.state else {
        return fail(exchange, cx);
    };
    if reader.has_succeeded {
        let (fault, outputs) = (reader.progress.fault(), reader.progress.outputs());
        let (fault, now) = (fault.unwrap_or(Fault::Failed), cx.host.now());
        exchange.state = State::Settled(End::Failed);
        exchange.recorder.fault(cx, fault);
        let retry = cx.in_flight(|request| request.carry_on(fault, outputs, now));
        exchange.retry = retry.map_or(RetryState::Impossible, RetryState::Marked);
    } else {
        exchange.await_output(cx, 0);
    }
    let is_restarted = match exchange.retry {
        RetryState::Marked(retry) => restart(exchange, cx, retry),
        _ => false,
    };
    if !is_restarted {
        fail(exchange, cx);
    }
}

/// Replaces the leg with another. Returns false, and leaves the leg, if the reply cannot be continued.
fn restart(exchange: &mut Exchange, cx: &mut Context, retry: Retry) -> bool {
    if exchange
        .relay
        .as_ref()
        .is_some_and(|relay| relay.has_begun())
    {
        deliver(exchange, cx);
    }
    let next = exchange.relay.as_ref().and_then(|relay| relay.next_leg(cx));
    let Some(next) = next else {
        return false;
    };
    exchange.end_attempt(cx, retry);
    if let Some(relay) = &mut exchange.relay {
        relay.drop_leg(cx);
        retry.note_in(&mut relay.attempt);
        // The client's own record keeps its place at the gates until the reply ends.
        match exchange.id == cx.client {
            true => cx
                .router
                .cancel_booking(relay.attempt.holder, cx.host.now()),
            false => cx.router.close(exchange.id, End::Declined, cx.host.now()),
        }
    }
    exchange.state = State::Calling(next.into());
    cx.wake_later();
    true
}

/// Gives up, so that the client gets an error after all that can be delivered.
fn fail(exchange: &mut Exchange, cx: &mut Context) {
    let has_words = |relay: &Relay| relay.has_begun() || relay.has_last_words();
    if exchange.relay.as_deref().is_some_and(has_words) {
        deliver(exchange, cx);
    }
    if let State::Calling(_) | State::Queued | State::Prefilling = exchange.state {
        exchange.state = State::Settled(End::Declined);
    } else if !matches!(exchange.state, State::Settled(_)) {
        exchange.state = State::Settled(End::Failed);
    }
    exchange.retry = RetryState::Impossible;
    if let Some(relay) = &mut exchange.relay {
        relay.fail(cx);
    }
}

fn deliver_unless_held(exchange: &mut Exchange, cx: &mut Context) {
    let has_begun = exchange
        .relay
        .as_ref()
        .is_some_and(|relay| relay.has_begun());
    let is_held = matches!(
        exchange.retry,
        RetryState::HoldingHeaders { .. } | RetryState::Marked(_)
    );
    if has_begun || !is_held {
        deliver(exchange, cx);
    }
}

fn deliver(exchange: &mut Exchange, cx: &mut Context) {
    if let Some(relay) = &mut exchange.relay {
        let had_headers = relay.downstream.has_headers();
        let bytes = relay.release();
        if !bytes.is_empty() || relay.downstream.has_headers() != had_headers {
            exchange.usage.read(cx, &bytes);
            relay.downstream.write(cx, &bytes);
        }
    }
}
