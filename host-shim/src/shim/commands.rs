//! Commands on their way to a filter and back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::oneshot;
use warmpath_core::model::messages::{self, CommandResult, Task, ToFilterKind};

use super::{Shared, now};

#[derive(Default)]
pub struct Commands(Mutex<Pending>);

#[derive(Default)]
struct Pending {
    last_id: u64,
    /// Each with the stream of its filter.
    callers: HashMap<u64, (u64, oneshot::Sender<CommandResult>)>,
}

impl Commands {
    pub fn conclude(&self, result: CommandResult) {
        if let Some((_, caller)) = self.pending().callers.remove(&result.id) {
            let _ = caller.send(result);
        }
    }

    /// Fails the commands of a filter that has left.
    pub fn detach(&self, stream: u64) {
        self.pending()
            .callers
            .retain(|_, (filter, _)| *filter != stream);
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        crate::system::lock(&self.0)
    }
}

/// A command that a filter has been sent. Dropping it before its result ends whatever it holds.
pub struct Command {
    shared: Arc<Shared>,
    id: u64,
    stream: u64,
    result: oneshot::Receiver<CommandResult>,
    is_done: bool,
}

impl Command {
    /// `None` while no filter is attached.
    pub fn send(shared: &Arc<Shared>, task: Task) -> Option<Self> {
        let stream = shared.state().newest_filter()?;
        let (caller, result) = oneshot::channel();
        let id = {
            let mut pending = shared.commands.pending();
            // From the clock, so that it also exceeds those of shims that came before.
            let id = now().as_nanos().max(pending.last_id + 1);
            pending.last_id = id;
            pending.callers.insert(id, (stream, caller));
            id
        };
        let command = Self {
            shared: shared.clone(),
            id,
            stream,
            result,
            is_done: false,
        };
        command.tell(task).map(|()| command)
    }

    /// `None` if the filter has left.
    pub async fn result(mut self) -> Option<CommandResult> {
        let result = (&mut self.result).await.ok();
        self.is_done = true;
        result
    }

    fn tell(&self, task: Task) -> Option<()> {
        let command = messages::Command {
            id: self.id,
            task: Some(task),
        };
        self.shared
            .mailboxes()
            .get(&self.stream)?
            .send(ToFilterKind::Command(command))
            .ok()
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        if !self.is_done {
            self.shared.commands.pending().callers.remove(&self.id);
            self.tell(Task::Cancel(()));
        }
    }
}
