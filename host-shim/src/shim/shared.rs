//! The control under a lock, with a clock, and the way from its outputs to the tasks that carry them out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::sync::{Notify, broadcast, mpsc, oneshot, watch};
use warmpath_control::{Assignment, Control, Output, Pool, PoolEvent, StreamId};
use warmpath_core::Time;
use warmpath_core::model::messages::{CommandResult, ServedRequest, Task, ToFilterKind};

use crate::system::lock;

/// How many requests a recording may fall behind.
const RECORDING_BACKLOG: usize = 16_384;

/// The messages for one filter. A filter that does not read them is soon disconnected.
pub type Mailbox = mpsc::UnboundedReceiver<ToFilterKind>;

pub struct Shared {
    /// What Envoy's cluster must hold.
    pub hosts: watch::Sender<Assignment>,
    /// Changes when followers' long polls may have an answer.
    pub board: watch::Sender<()>,
    /// The requests for recordings, each with its pool.
    pub served: broadcast::Sender<Arc<(String, ServedRequest)>>,
    control: Mutex<Control>,
    /// Locked after `control`, so that messages keep their order.
    recipients: Mutex<Recipients>,
    /// The outputs that the background tasks carry out.
    work: mpsc::UnboundedSender<Output>,
    changed: Notify,
    deadline_moved: Notify,
}

#[derive(Default)]
struct Recipients {
    filters: HashMap<StreamId, mpsc::UnboundedSender<ToFilterKind>>,
    commands: HashMap<u64, oneshot::Sender<Option<CommandResult>>>,
    /// When the timer's task wakes.
    wake_at: Time,
}

impl Shared {
    /// Also returns the work for the background tasks.
    pub fn new(control: Control) -> (Arc<Self>, mpsc::UnboundedReceiver<Output>) {
        let (work, receiver) = mpsc::unbounded_channel();
        let shared = Self {
            hosts: watch::Sender::default(),
            board: watch::Sender::default(),
            served: broadcast::Sender::new(RECORDING_BACKLOG),
            control: Mutex::new(control),
            recipients: Mutex::default(),
            work,
            changed: Notify::new(),
            deadline_moved: Notify::new(),
        };
        (Arc::new(shared), receiver)
    }

    /// For reads, and for changes that nobody must hear of.
    pub fn lock(&self) -> MutexGuard<'_, Control> {
        lock(&self.control)
    }

    /// Changes the control, and passes on whatever follows from that.
    pub fn update<T>(&self, change: impl FnOnce(&mut Control, Time) -> T) -> T {
        let (mut control, now) = (self.lock(), now());
        let result = change(&mut control, now);
        let mut recipients = lock(&self.recipients);
        for output in control.poll(now) {
            match output {
                Output::Send(stream, message) => recipients.send(stream, message),
                Output::CommandEnded(id, result) => {
                    if let Some(caller) = recipients.commands.remove(&id) {
                        let _ = caller.send(result);
                    }
                }
                Output::Hosts(assignment) => drop(self.hosts.send_replace(assignment)),
                Output::BoardChanged => self.board.send_replace(()),
                Output::ServedRequest(pool, served) => {
                    drop(self.served.send(Arc::new((pool, served))))
                }
                output => drop(self.work.send(output)),
            }
        }
        let deadline = control.next_deadline();
        if deadline < recipients.wake_at {
            recipients.wake_at = deadline;
            self.deadline_moved.notify_one();
        }
        self.changed.notify_waiters();
        result
    }

    /// Polls the control whenever its deadline comes.
    pub async fn keep_time(self: Arc<Self>) {
        loop {
            let delay = {
                let control = self.lock();
                let deadline = control.next_deadline();
                lock(&self.recipients).wake_at = deadline;
                deadline.since(now())
            };
            if tokio::time::timeout(delay, self.deadline_moved.notified())
                .await
                .is_err()
            {
                self.update(|_, _| {});
            }
        }
    }

    /// Returns once `condition` holds. It is checked after every change.
    pub async fn wait_until(&self, condition: impl Fn(&Control) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(&self.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Gives the stream that `open` makes a mailbox.
    pub fn connect(
        &self,
        open: impl FnOnce(&mut Control, Time) -> StreamId,
    ) -> (StreamId, Mailbox) {
        let (sender, mailbox) = mpsc::unbounded_channel();
        self.update(|control, now| {
            let stream = open(control, now);
            lock(&self.recipients).filters.insert(stream, sender);
            (stream, mailbox)
        })
    }

    pub fn disconnect(&self, stream: StreamId) {
        self.update(|control, now| control.disconnect(stream, now));
        lock(&self.recipients).filters.remove(&stream);
    }

    /// Sends a filter a message that the control has no part in.
    pub fn send(&self, stream: StreamId, message: ToFilterKind) {
        lock(&self.recipients).send(stream, message);
    }

    /// `None` while no filter is connected.
    pub fn command(&self, task: Task) -> Option<Command<'_>> {
        let (caller, result) = oneshot::channel();
        self.update(|control, now| {
            let id = control.send_command(task, now)?;
            lock(&self.recipients).commands.insert(id, caller);
            Some(Command {
                shared: self,
                id,
                result,
            })
        })
    }
}

impl Recipients {
    fn send(&self, stream: StreamId, message: ToFilterKind) {
        if let Some(mailbox) = self.filters.get(&stream) {
            let _ = mailbox.send(message);
        }
    }
}

/// A command that a filter has been sent. Dropping it before its result ends whatever it holds.
pub struct Command<'a> {
    shared: &'a Shared,
    id: u64,
    result: oneshot::Receiver<Option<CommandResult>>,
}

impl Command<'_> {
    /// `None` if the filter has left.
    pub async fn result(mut self) -> Option<CommandResult> {
        (&mut self.result).await.ok()?
    }
}

impl Drop for Command<'_> {
    fn drop(&mut self) {
        lock(&self.shared.recipients).commands.remove(&self.id);
        self.shared
            .update(|control, _| control.abandon_command(self.id));
    }
}

/// One pool, for the tasks that work for it. The pool may be gone before they are stopped.
pub struct PoolHandle {
    pub shared: Arc<Shared>,
    pub name: String,
}

impl PoolHandle {
    pub fn handle(&self, event: PoolEvent) {
        self.shared
            .update(|control, now| control.handle(&self.name, event, now));
    }

    pub fn read<T>(&self, read: impl FnOnce(&Pool) -> T) -> Option<T> {
        self.shared.lock().pool(&self.name).map(read)
    }

    pub async fn wait_until(&self, condition: impl Fn(&Pool) -> bool) {
        let holds = |control: &Control| control.pool(&self.name).is_some_and(&condition);
        self.shared.wait_until(holds).await;
    }
}

pub fn now() -> Time {
    Time::after_origin(
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default(),
    )
}

/// From the operating system, so that it can serve as a secret.
pub fn random() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    u128::from_le_bytes(bytes)
}
