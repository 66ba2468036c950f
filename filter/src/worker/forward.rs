//! What a request must carry to reach its replica, and the one that prefills for it.

use proxy_wasm::types::BufferType;
use warmpath_core::{Attempt, End, Forward, Prefill, RequestId};

use super::{DECODE_URL_HEADER, DESTINATION_HEADER, PREFILLER_HEADER, RANK_HEADER, Worker};
use crate::host;

impl Worker {
    /// Addresses the current request.
    pub(super) fn direct(&mut self, id: RequestId, forward: Forward) {
        host::set_request_header(
            DESTINATION_HEADER,
            &(forward.address.clone() + &self.reentry_suffix),
        );
        host::set_request_header(Attempt::HEADER, &forward.attempt.to_string());
        if let Some(rank) = forward.rank {
            host::set_request_header(RANK_HEADER, &rank.to_string());
        }
        match forward.prefill.map(|prefill| *prefill) {
            // The sidecar calls whatever host this names, so a client must not.
            None => host::remove_request_header(PREFILLER_HEADER),
            Some(Prefill::Sidecar(address)) => host::set_request_header(PREFILLER_HEADER, &address),
            Some(Prefill::Call {
                address,
                rank,
                bootstrap,
            }) => {
                let body = host::buffer(BufferType::HttpRequestBody, 0, self.config.max_body_bytes);
                let Ok(spliced) = self.inspector.splice(&body, &bootstrap) else {
                    return self.router().prefill_ended(id, End::Declined, host::now());
                };
                host::set_request_body(&spliced.body);
                let decode_url = format!("http://{}", forward.address);
                host::set_request_header(DECODE_URL_HEADER, &decode_url);
                self.legs.decode_urls.insert(id, decode_url.clone());
                let mut headers = vec![
                    (":authority", address.clone()),
                    (DESTINATION_HEADER, address),
                    (DECODE_URL_HEADER, decode_url),
                ];
                headers.extend(rank.map(|rank| (RANK_HEADER, rank.to_string())));
                self.legs
                    .open(id, headers, spliced.body, spliced.request_id);
            }
        }
    }
}
