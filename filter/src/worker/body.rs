//! Reading the current request's JSON body.

use warmpath_core::inspect::Inspection;
use warmpath_core::model::{Api, Unreadable};

use super::Worker;

impl Worker {
    /// Reads `body` as the engines that may get it would. `pool` is that of its route.
    pub fn inspect(
        &mut self,
        api: Api,
        body: &[u8],
        pool: Option<&str>,
    ) -> Result<Inspection, Unreadable> {
        self.router();
        let router = self.router.as_ref();
        let engines = |model: Option<&str>| {
            router
                .map(|router| router.engines(pool, model))
                .unwrap_or_default()
        };
        self.inspector.inspect_for(api, body, &engines)
    }
}
