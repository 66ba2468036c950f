//! Runs one worker: passes it the events of its streams and its timer, and carries out its actions.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tonic::{Code, Status, Streaming};
use warmpath_core::config::Config;
use warmpath_core::exchange::{Action, Event, Side, StreamId, Worker};
use warmpath_core::{TICK, Time};

use super::host::{Deferred, Gateway, Notice};
use super::messages::{ProcessingRequest, ProcessingResponse};
use super::shared_data::SharedData;
use super::stream::Stream;
use crate::shim::ShimHandle;

/// How long a request whose reply is not shown counts as load. By then its engine reports it.
const OUT_OF_SIGHT: Duration = Duration::from_secs(1);
/// What a message may have beside its body.
const MESSAGE_OVERHEAD: usize = 1 << 20;

/// A configuration, with its source for the shim.
pub struct Settings {
    pub config: Config,
    pub document: Vec<u8>,
    pub configured_at: Time,
}

pub struct Driver {
    host: Rc<Gateway>,
    worker: RefCell<Worker>,
    fallbacks: usize,
    pub max_message_bytes: usize,
    /// Whether a newer configuration takes the new requests.
    pub is_replaced: Cell<bool>,
    last_stream: Cell<StreamId>,
    /// The streams that the gateway has left and the worker still has, each with the time of its end.
    out_of_sight: RefCell<VecDeque<(Instant, StreamId)>>,
}

impl Driver {
    /// Also returns the task that runs it, until it has been replaced and its last request has ended.
    pub fn new(
        settings: &Settings,
        data: SharedData,
        shim: ShimHandle,
    ) -> (Rc<Self>, impl Future<Output = ()> + use<>) {
        let Settings {
            config,
            document,
            configured_at,
        } = settings;
        let (sender, notices) = mpsc::unbounded_channel();
        let host = Rc::new(Gateway::new(data, shim, config.ca_file.clone(), sender));
        let worker = Worker::new(
            host.clone(),
            config.clone(),
            document.clone(),
            *configured_at,
        );
        let driver = Rc::new(Self {
            host,
            worker: worker.into(),
            fallbacks: config.picker.fallbacks,
            max_message_bytes: config.max_body_bytes + MESSAGE_OVERHEAD,
            is_replaced: Cell::default(),
            last_stream: Cell::default(),
            out_of_sight: RefCell::default(),
        });
        (driver.clone(), driver.run(notices))
    }

    /// Handles a gateway's stream, as far as its answers are read.
    pub fn process(self: Rc<Self>, messages: Streaming<ProcessingRequest>) -> Answers {
        self.last_stream.update(|id| id + 1);
        let (id, stream) = (self.last_stream.get(), Stream::new(self.fallbacks));
        self.host.streams.borrow_mut().insert(id, stream.into());
        Answers {
            driver: self,
            id,
            messages: Some(messages),
        }
    }

    async fn run(self: Rc<Self>, mut notices: mpsc::UnboundedReceiver<Notice>) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !(self.is_replaced.get() && self.is_idle()) {
            tokio::select! {
                Some(notice) = notices.recv() => self.notify(notice),
                () = self.host.queue_ready.notified() => self.worker.borrow_mut().on_queue_ready(),
                _ = ticks.tick() => self.tick(),
            }
            self.settle();
        }
        // The tick sends the last report.
        self.tick();
        self.worker.borrow_mut().shut_down();
    }

    fn is_idle(&self) -> bool {
        self.host.streams.borrow().is_empty() && self.worker.borrow().is_idle()
    }

    fn notify(&self, notice: Notice) {
        let mut worker = self.worker.borrow_mut();
        match notice {
            Notice::LinkMessage(message) => worker.on_link_message(&message),
            Notice::LinkClosed(link) => worker.on_link_closed(link, Code::Ok as u32, ""),
            Notice::CallReply {
                token,
                status,
                body,
            } => worker.on_call_reply(token, status, &body),
        }
    }

    fn tick(&self) {
        let (mut out_of_sight, now) = (self.out_of_sight.borrow_mut(), Instant::now());
        while let Some((_, id)) = out_of_sight.pop_front_if(|(ends_at, _)| *ends_at <= now) {
            self.remove(id);
        }
        self.worker.borrow_mut().on_tick();
    }

    /// Has a stream take what the gateway did, and passes the events that follow to the worker.
    fn deliver(&self, id: StreamId, take: impl FnOnce(&mut Stream) -> Vec<Event>) {
        for event in self.host.with(id, take) {
            if self.host.with(id, |stream| stream.is_finished) {
                break;
            }
            let side = match event {
                Event::ReplyHeaders { .. } | Event::ReplyBody { .. } => Side::Reply,
                _ => Side::Request,
            };
            if self.worker.borrow_mut().on_stream_event(id, event) == Action::Continue {
                self.host.with(id, |stream| stream.pass(side));
            }
        }
        self.end_if_finished(id);
        self.settle();
    }

    /// Carries out what the worker has asked for.
    fn settle(&self) {
        let next = || self.host.deferred.borrow_mut().pop_front();
        while let Some((id, action)) = next() {
            if let Deferred::Resume(side) = action {
                self.host.with(id, |stream| stream.pass(side));
            }
            self.end_if_finished(id);
        }
    }

    fn end_if_finished(&self, id: StreamId) {
        if (self.host).with(id, |stream| stream.is_finished && !stream.is_out_of_sight()) {
            self.end(id);
        }
    }

    fn end(&self, id: StreamId) {
        if (self.host).with(id, |stream| std::mem::take(&mut stream.is_open)) {
            self.worker.borrow_mut().on_stream_event(id, Event::End);
        }
    }

    fn remove(&self, id: StreamId) {
        self.end(id);
        self.host.streams.borrow_mut().remove(&id);
    }

    /// The gRPC stream is gone, whatever the cause.
    fn close(&self, id: StreamId) {
        if self.host.with(id, |stream| stream.is_out_of_sight()) {
            let ends_at = Instant::now() + OUT_OF_SIGHT;
            return self.out_of_sight.borrow_mut().push_back((ends_at, id));
        }
        self.remove(id);
        self.settle();
    }
}

/// The answers on one gRPC stream. A message is read only once the earlier answers have been taken,
/// so a slow client holds its replica back, and nothing piles up here.
pub struct Answers {
    driver: Rc<Driver>,
    id: StreamId,
    /// `None` once the gateway has sent its last.
    messages: Option<Streaming<ProcessingRequest>>,
}

impl futures::Stream for Answers {
    type Item = Result<ProcessingResponse, Status>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self {
            driver,
            id,
            messages,
        } = self.get_mut();
        let set_waker = |waker| driver.host.with(*id, |stream| stream.set_waker(waker));
        // This task need not be woken for the answers that it causes itself.
        set_waker(None);
        loop {
            let answer = driver.host.with(*id, |stream| Some(stream.poll_answer()));
            if let Poll::Ready(answer) = answer.unwrap_or(Poll::Ready(None)) {
                return Poll::Ready(answer.map(Ok));
            }
            let message = messages
                .as_mut()
                .map_or(Poll::Pending, |messages| messages.poll_next_unpin(cx));
            if message.is_pending() {
                set_waker(Some(cx.waker().clone()));
            }
            match ready!(message).transpose()? {
                Some(message) => driver.deliver(*id, |stream| stream.receive(message)),
                None => {
                    *messages = None;
                    driver.deliver(*id, Stream::half_close);
                }
            }
        }
    }
}

impl Drop for Answers {
    fn drop(&mut self) {
        self.driver.close(self.id);
    }
}
