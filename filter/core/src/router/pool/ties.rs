//! Which replica a session or an object that an engine keeps is tied to.

use std::time::Duration;

use super::Pool;
use super::bindings::{Bindings, MAX_BINDINGS};
use super::plan::{Crew, Inquiry};
use crate::model::{ReplicaId, Request, Slot, Time};
use crate::policy::Sessions;
use crate::shared::store::Store;

/// Engines keep responses until they restart, so the bound on the table is what ends most of these.
const RESPONSE_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

impl Pool {
    /// `replica` has made the object of this key, and holds it.
    pub fn tie_response(&mut self, store: &dyn Store, key: u64, replica: ReplicaId, now: Time) {
        self.responses(store).bind(key, None, replica, now);
        self.share_tie(key, true, replica);
    }

    /// `replica` holds the stream of this key. A client uses one name again and again.
    pub fn tie_stream(&mut self, store: &dyn Store, key: u64, replica: ReplicaId, now: Time) {
        let table = self.responses(store);
        table.bind(key, table.get(key, now), replica, now);
        self.share_tie(key, true, replica);
    }

    /// The replica that holds the object which a request names.
    pub fn holder_of(&self, store: &dyn Store, response: u64, now: Time) -> Option<Slot> {
        let holder = self.responses(store).get(response, now)?;
        self.fleet
            .member(holder.slot)
            .filter(|member| member.id() == holder)
            .map(|_| holder.slot)
    }

    pub(super) fn responses<'a>(&'a self, store: &'a dyn Store) -> Bindings<'a> {
        Bindings {
            store,
            pool: &self.name,
            table: "responses",
            lifetime: RESPONSE_LIFETIME,
            capacity: MAX_BINDINGS,
        }
    }

    /// The key of a request's session in a crew, and the replica that it is bound to.
    pub(super) fn session(
        &self,
        inquiry: &Inquiry<'_>,
        request: &Request,
        crew: &Crew,
    ) -> Option<(u64, Option<ReplicaId>)> {
        let sessions = crew.policy.sessions()?;
        let name = inquiry
            .routing
            .labels
            .get(&sessions.session_id_header)
            .filter(|name| !name.is_empty())?;
        let bucket = &self.buckets.all().get(crew.bucket)?.id;
        let key = format!("{:?}", (crew.group.stage, &request.model, bucket, name));
        let key = xxhash_rust::xxh64::xxh64(key.as_bytes(), 0);
        Some((
            key,
            self.sessions(inquiry.store, sessions).get(key, inquiry.now),
        ))
    }

    /// The table of sessions, under the settings of the first crew that has any.
    pub(super) fn any_sessions<'a>(&'a self, store: &'a dyn Store) -> Option<Bindings<'a>> {
        let sessions = self.crews.iter().find_map(|crew| crew.policy.sessions())?;
        Some(self.sessions(store, sessions))
    }

    pub(super) fn sessions<'a>(
        &'a self,
        store: &'a dyn Store,
        sessions: &Sessions,
    ) -> Bindings<'a> {
        Bindings {
            store,
            pool: &self.name,
            table: "sessions",
            lifetime: sessions.lifetime(),
            capacity: sessions.max_bindings.get(),
        }
    }
}
