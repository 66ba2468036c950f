//! The streams that clients name, to come back to them.

use super::Router;
use crate::inspect::objects::stream_keys;
use crate::model::{RequestId, Time};

impl Router {
    /// The host at `address` runs the request as the stream of this name.
    pub fn streams(&mut self, id: RequestId, name: &[u8], address: &str, now: Time) -> Option<()> {
        let pool = self.pools.get_mut(self.booked.get(&id)?.pool)?;
        // After a retry the host is the re-entry listener, whose filter knows the replica.
        let replica = pool.fleet.member(pool.fleet.at(address)?)?.id();
        stream_keys(name).for_each(|key| pool.tie_stream(&*self.store, key, replica, now));
        Some(())
    }
}
