//! The shim's end of the filters' streams: which filters are connected, and what each has been sent.

use std::collections::BTreeMap;
use std::sync::Arc;

use warmpath_core::Time;
use warmpath_core::config::Config;
use warmpath_core::model::messages::{
    AliasUpdate, CacheChanges, Command, CommandResult, Hello, Membership, Task, ToFilterKind,
    VERSION,
};

use crate::output::{Output, StreamId};

/// Why a filter cannot work with this shim.
#[derive(Debug)]
pub struct Mismatch {
    /// For the operator.
    pub cause: String,
    /// The filter's configuration, if the shim understands it.
    pub config: Option<Arc<Config>>,
}

/// The configuration of a filter that can work with this shim.
pub fn read_hello(hello: &Hello) -> Result<Config, Mismatch> {
    match (Config::parse(&hello.configuration), hello.version) {
        (Ok(config), VERSION) => Ok(config),
        (Err(error), VERSION) => Err(Mismatch {
            cause: format!(
                "the shim does not understand the filter's configuration ({error}); run the shim of the filter's release"
            ),
            config: None,
        }),
        (config, version) => Err(Mismatch {
            cause: format!(
                "the filter speaks link version {version}, and the shim version {VERSION}; the filter routes as without a shim until you load the module from `warmpath wasm`"
            ),
            config: config.ok().map(Arc::new),
        }),
    }
}

#[derive(Debug, Default)]
pub struct Link {
    pub filters: BTreeMap<StreamId, Filter>,
    pub outputs: Vec<Output>,
    /// The version of each pool's membership that a stream has been sent. Filters that were
    /// rejected are here too, since they are still told their replicas.
    memberships: BTreeMap<StreamId, BTreeMap<String, u64>>,
    /// The stream of each command that has yet to end.
    commands: BTreeMap<u64, StreamId>,
    last_stream: StreamId,
    last_command: u64,
    batch_key: Option<[u8; 16]>,
}

#[derive(Debug)]
pub struct Filter {
    /// Names the shared data of its Envoy.
    pub table: u64,
    pub config: Arc<Config>,
    /// The requests that it holds.
    pub waiting: u32,
    /// How many pools' memberships it says it has.
    pub known_pools: usize,
    /// How many reports it has sent, and how many of them were acknowledged.
    pub reports: u64,
    acknowledged: u64,
    configured_at: u64,
    /// The version of the live aliases that it has.
    aliases: u64,
    /// Whether it has been asked to report every change at once, and every request that is served.
    is_eager: bool,
    is_recording: bool,
}

impl Link {
    /// Opens a stream that gets memberships and nothing else.
    pub fn open(&mut self) -> StreamId {
        self.last_stream += 1;
        self.memberships.insert(self.last_stream, BTreeMap::new());
        self.last_stream
    }

    pub fn connect(&mut self, hello: &Hello, config: Config) -> StreamId {
        let filter = Filter {
            table: hello.table,
            config: Arc::new(config),
            waiting: 0,
            known_pools: hello.memberships.len(),
            reports: 0,
            acknowledged: 0,
            configured_at: hello.configured_at,
            aliases: hello.aliases.version,
            is_eager: false,
            is_recording: false,
        };
        let stream = self.open();
        self.filters.insert(stream, filter);
        if let Some(key) = self.batch_key {
            self.send(stream, ToFilterKind::BatchKey(key.into()));
        }
        stream
    }

    pub fn set_batch_key(&mut self, key: [u8; 16]) {
        self.batch_key = Some(key);
        self.broadcast(&ToFilterKind::BatchKey(key.into()));
    }

    pub fn disconnect(&mut self, stream: StreamId) -> Option<Filter> {
        self.memberships.remove(&stream);
        let failed = self.commands.extract_if(.., |_, own| *own == stream);
        self.outputs
            .extend(failed.map(|(id, _)| Output::CommandEnded(id, None)));
        self.filters.remove(&stream)
    }

    /// The requests that the filters hold.
    pub fn waiting(&self) -> u64 {
        self.filters
            .values()
            .map(|filter| u64::from(filter.waiting))
            .sum()
    }

    /// The filter with the newest configuration: of one Envoy's `table`, or of any.
    pub fn newest(&self, table: Option<u64>) -> Option<(StreamId, &Filter)> {
        let filters = self
            .filters
            .iter()
            .map(|(stream, filter)| (*stream, filter));
        let filters = filters.filter(|(_, filter)| table.is_none_or(|table| table == filter.table));
        filters.max_by_key(|(stream, filter)| (filter.configured_at, *stream))
    }

    pub fn send(&mut self, stream: StreamId, message: ToFilterKind) {
        if self.filters.contains_key(&stream) {
            self.outputs.push(Output::Send(stream, message));
        }
    }

    pub fn broadcast(&mut self, message: &ToFilterKind) {
        let streams = self.filters.keys();
        self.outputs
            .extend(streams.map(|stream| Output::Send(*stream, message.clone())));
    }

    /// Sends a membership on the streams that have another version.
    pub fn send_membership(&mut self, membership: &Membership) {
        for (stream, sent) in &mut self.memberships {
            if sent.get(&membership.pool) != Some(&membership.version) {
                sent.insert(membership.pool.clone(), membership.version);
                let message = ToFilterKind::Membership(membership.clone());
                self.outputs.push(Output::Send(*stream, message));
            }
        }
    }

    /// Sends the live aliases to the filters that have an older version.
    pub fn send_aliases(&mut self, update: &AliasUpdate) {
        for (stream, filter) in &mut self.filters {
            if filter.aliases < update.version {
                filter.aliases = update.version;
                let message = ToFilterKind::Aliases(update.clone());
                self.outputs.push(Output::Send(*stream, message));
            }
        }
    }

    /// Whether the filter that gets commands has been sent the replicas of `pool`.
    pub fn has_sent_membership(&self, pool: &str) -> bool {
        self.newest(None)
            .is_some_and(|(stream, _)| self.memberships[&stream].contains_key(pool))
    }

    /// Watermarks are for every filter. Stores go into shared data, so one filter of each Envoy gets them.
    pub fn send_caches(&mut self, caches: &CacheChanges) {
        let mut writers = BTreeMap::new();
        for (&stream, filter) in &self.filters {
            let newest = || self.newest(Some(filter.table)).map(|(stream, _)| stream);
            let stores = match *writers.entry(filter.table).or_insert_with(newest) == Some(stream) {
                true => caches.stores.clone(),
                false if caches.watermarks.is_empty() => continue,
                false => Vec::new(),
            };
            let message = ToFilterKind::CacheChanges(CacheChanges {
                pool: caches.pool.clone(),
                watermarks: caches.watermarks.clone(),
                stores,
            });
            self.outputs.push(Output::Send(stream, message));
        }
    }

    /// Tells the filters of a change of mode, and acknowledges their reports. This comes last, so
    /// that a filter has all that a report brought about by the time it is acknowledged.
    pub fn finish(&mut self, is_eager: bool, is_recording: bool) {
        for (stream, filter) in &mut self.filters {
            let mut send = |message| self.outputs.push(Output::Send(*stream, message));
            if std::mem::replace(&mut filter.is_eager, is_eager) != is_eager {
                send(ToFilterKind::Eager(is_eager));
            }
            if std::mem::replace(&mut filter.is_recording, is_recording) != is_recording {
                send(ToFilterKind::Recording(is_recording));
            }
            if std::mem::replace(&mut filter.acknowledged, filter.reports) != filter.reports {
                send(ToFilterKind::Acknowledged(filter.reports));
            }
        }
    }

    /// Sends a command to the newest filter, and returns its id.
    pub fn send_command(&mut self, task: Task, now: Time) -> Option<u64> {
        let (stream, _) = self.newest(None)?;
        // From the clock, so that it also exceeds the ids of earlier shims. Requests' ids end at 2³².
        let id = now.as_nanos().max(self.last_command.max(1 << 32) + 1);
        self.last_command = id;
        self.commands.insert(id, stream);
        self.send(
            stream,
            ToFilterKind::Command(Command {
                id,
                task: Some(task),
            }),
        );
        Some(id)
    }

    pub fn is_pending(&self, command: u64) -> bool {
        self.commands.contains_key(&command)
    }

    pub fn end_command(&mut self, result: CommandResult) {
        if self.commands.remove(&result.id).is_some() {
            self.outputs
                .push(Output::CommandEnded(result.id, Some(result)));
        }
    }

    pub fn abandon_command(&mut self, id: u64) {
        if let Some(stream) = self.commands.remove(&id) {
            let task = Some(Task::Cancel(()));
            self.send(stream, ToFilterKind::Command(Command { id, task }));
        }
    }
}
