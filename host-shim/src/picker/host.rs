//! The picker's services as a [`Host`], for one worker.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use prost::Message;
use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_local;
use warmpath_core::Time;
use warmpath_core::exchange::{Call, Headers, Host, Property, Side, StreamId, Visibility};
use warmpath_core::model::messages::ToShim;
use warmpath_core::shared::store::Store;

use super::calls::{self, Caller};
use super::shared_data::SharedData;
use super::stream::Stream;
use crate::shim::{ShimHandle, now, random};

/// An event for the worker that belongs to no stream.
pub enum Notice {
    LinkMessage(Vec<u8>),
    LinkClosed(u32),
    CallReply {
        token: u32,
        status: u16,
        body: Vec<u8>,
    },
}

/// What happens to a stream once the worker's event has returned.
pub enum Deferred {
    Resume(Side),
    /// The worker has answered or reset the stream, and is yet to hear of its end.
    End,
}

pub struct Gateway {
    pub streams: RefCell<HashMap<StreamId, Box<Stream>>>,
    pub deferred: RefCell<VecDeque<(StreamId, Deferred)>>,
    pub queue_ready: Arc<Notify>,
    queue: u32,
    notices: mpsc::UnboundedSender<Notice>,
    data: SharedData,
    shim: ShimHandle,
    caller: Caller,
    link: RefCell<Option<mpsc::UnboundedSender<ToShim>>>,
    /// The id of the last call or link.
    last_token: Cell<u32>,
}

impl Gateway {
    pub fn new(
        data: SharedData,
        shim: ShimHandle,
        ca_file: Option<String>,
        notices: mpsc::UnboundedSender<Notice>,
    ) -> Self {
        let queue_ready = Arc::<Notify>::default();
        Self {
            streams: RefCell::default(),
            deferred: RefCell::default(),
            queue: data.open_queue(queue_ready.clone()),
            queue_ready,
            notices,
            data,
            caller: Caller::new(shim.clone(), ca_file),
            shim,
            link: RefCell::default(),
            last_token: Cell::default(),
        }
    }

    /// Returns the default if the stream is gone.
    pub fn with<T: Default>(&self, stream: StreamId, visit: impl FnOnce(&mut Stream) -> T) -> T {
        let mut streams = self.streams.borrow_mut();
        streams
            .get_mut(&stream)
            .map_or_else(T::default, |stream| visit(stream))
    }

    fn defer(&self, stream: StreamId, action: Deferred) {
        self.deferred.borrow_mut().push_back((stream, action));
    }

    fn next_token(&self) -> u32 {
        self.last_token.update(|token| token.wrapping_add(1));
        self.last_token.get()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.data.close_queue(self.queue);
    }
}

impl Host for Gateway {
    fn now(&self) -> Time {
        now()
    }

    fn random(&self) -> [u8; 16] {
        random().to_le_bytes()
    }

    fn headers(&self, stream: StreamId, side: Side) -> Headers {
        self.with(stream, |stream| {
            let headers = stream.message(side).headers.iter();
            headers.map(|(name, value)| (&**name, &**value)).collect()
        })
    }

    fn set_header(&self, stream: StreamId, side: Side, name: &str, value: Option<&str>) {
        let value = value.map(str::as_bytes);
        self.with(stream, |it| it.message(side).set_header(name, value));
    }

    fn set_headers(&self, stream: StreamId, side: Side, headers: &[(&str, &[u8])]) {
        self.with(stream, |it| it.message(side).set_headers(headers));
    }

    fn body(&self, stream: StreamId, side: Side, range: Range<usize>) -> Vec<u8> {
        self.with(stream, |it| it.message(side).body(range).into())
    }

    fn splice_body(&self, stream: StreamId, side: Side, range: Range<usize>, bytes: &[u8]) {
        self.with(stream, |it| it.message(side).splice_body(range, bytes));
    }

    fn resume(&self, stream: StreamId, side: Side) {
        self.defer(stream, Deferred::Resume(side));
    }

    fn send_local_reply(
        &self,
        stream: StreamId,
        status: u16,
        headers: &[(&str, &str)],
        body: &str,
    ) {
        self.with(stream, |it| it.answer_locally(status, headers, body.into()));
        self.defer(stream, Deferred::End);
    }

    fn reset(&self, stream: StreamId) {
        self.with(stream, Stream::reset);
        self.defer(stream, Deferred::End);
    }

    fn property(&self, stream: StreamId, property: Property) -> Option<Vec<u8>> {
        self.with(stream, |it| it.property(property).map(Into::into))
    }

    fn reply_visibility(&self, stream: StreamId) -> Visibility {
        self.with(stream, |it| it.reply_visibility())
    }

    fn set_log_field(&self, stream: StreamId, key: &str, value: &str) {
        self.with(stream, |it| it.set_log_field(key, value));
    }

    /// Only a relay keeps a body, and the picker has none.
    fn keep_body(&self, _: StreamId, _: &[u8]) {}

    /// The gateway is always asked to, since its route may depend on the destination.
    fn clear_route_cache(&self, _: StreamId) {}

    fn call(&self, call: &Call) -> Option<u32> {
        let request = self.caller.prepare(call)?;
        let (token, notices) = (self.next_token(), self.notices.clone());
        spawn_local(async move {
            let (status, body) = calls::send(request).await;
            let _ = notices.send(Notice::CallReply {
                token,
                status,
                body,
            });
        });
        Some(token)
    }

    fn shared_data(&self) -> impl Store + 'static {
        self.data.clone()
    }

    fn open_queue(&self, _: &str) -> u32 {
        self.queue
    }

    fn enqueue(&self, queue: u32, message: &[u8]) {
        self.data.enqueue(queue, message);
    }

    fn dequeue(&self, queue: u32) -> Option<Vec<u8>> {
        self.data.dequeue(queue)
    }

    fn open_link(&self, _: &str) -> Option<u32> {
        let (sender, mut messages) = self.shim.open_link();
        let (link, notices) = (self.next_token(), self.notices.clone());
        self.link.replace(Some(sender));
        spawn_local(async move {
            while let Some(Ok(message)) = messages.recv().await {
                let _ = notices.send(Notice::LinkMessage(message.encode_to_vec()));
            }
            let _ = notices.send(Notice::LinkClosed(link));
        });
        Some(link)
    }

    fn send_on_link(&self, _: u32, message: &[u8]) -> bool {
        let link = self.link.borrow();
        (link.as_ref().zip(ToShim::decode(message).ok()))
            .is_some_and(|(link, message)| link.send(message).is_ok())
    }

    fn close_link(&self, _: u32) {
        self.link.take();
    }
}
