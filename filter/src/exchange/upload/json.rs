//! What a whole JSON body asks for, and whether it may.

use warmpath_core::Refusal;
use warmpath_core::inspect::Inspection;
use warmpath_core::model::Api;

use crate::exchange::Exchange;
use crate::host;

impl Exchange {
    /// Fills in the draft from `body`, which is not compressed.
    pub(super) fn read_json(&mut self, api: Api, body: Vec<u8>) -> Result<(), Refusal> {
        let mut worker = self.worker.borrow_mut();
        let inspection = match worker.inspect(api, &body, self.draft.pool.as_deref()) {
            Ok(inspection) => inspection,
            Err(why) if why.an_engine_might_read() => return Err(Refusal::UnreadableBody(why)),
            // It is routed by load, and left for the engine to judge.
            Err(_) => Inspection::default(),
        };
        let steering = inspection.steering;
        self.usage.expect(api, &inspection, body.len());
        self.draft.read(api, inspection);

        // One that is back from an attempt has passed this, and may hold the filter's own fields.
        let is_in_question = steering != Default::default() && self.failed.is_none();
        if is_in_question && !worker.router().trusts_hints(&self.draft, host::now()) {
            if let Some(field) = steering.refused {
                return Err(Refusal::UntrustedField(field));
            }
            let edited = worker.inspector.without_hints(&body);
            host::set_request_body(&edited.map_err(Refusal::UnreadableBody)?);
        }
        let has_prompt = self.draft.prompt.size.weight() > 0;
        self.draft.body = (has_prompt && worker.router().needs_bodies()).then_some(body);
        Ok(())
    }
}
