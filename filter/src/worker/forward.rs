//! What a request must carry to reach its replica, and the one that prefills for it.

use proxy_wasm::types::BufferType;
use warmpath_core::inspect::Bootstrap;
use warmpath_core::model::Api;
use warmpath_core::{Attempt, End, Forward, Prefill, RequestId};

use super::{DECODE_URL_HEADER, DESTINATION_HEADER, PREFILLER_HEADER, RANK_HEADER, Worker};
use crate::host;

impl Worker {
    /// Addresses the current request.
    pub(super) fn direct(&mut self, id: RequestId, mut forward: Forward) {
        let destinations = match self.config.envoy.eds {
            true => forward.address.clone() + &self.reentry_suffix,
            false => format!(
                "{},{}",
                forward.address,
                self.router().fallbacks(&forward).join(",")
            ),
        };
        host::set_request_header(DESTINATION_HEADER, &destinations);
        host::set_request_header(Attempt::HEADER, &self.sign(&forward.attempt));
        if let Some(rank) = forward.rank {
            host::set_request_header(RANK_HEADER, &rank.to_string());
        }
        let prefill = forward.prefill.take().map(|prefill| *prefill);
        if let Some(Prefill::Sidecar(address)) = &prefill {
            host::set_request_header(PREFILLER_HEADER, address);
        }
        match prefill {
            Some(Prefill::Call {
                address,
                rank,
                bootstrap,
            }) => {
                self.split(id, &forward, (address, rank), &bootstrap);
            }
            _ => self.name_rank(id, &forward),
        }
    }

    /// SGLang's `/generate` takes its rank from the body, where an earlier attempt may have left another.
    fn name_rank(&mut self, id: RequestId, forward: &Forward) {
        if (forward.rank.is_some() || forward.attempt.tried.len() > 1)
            && self.router().api(id) == Api::Generate
        {
            let body = request_body();
            if let Ok(body) = self.inspector.with_rank(&body, forward.rank) {
                host::set_request_body(&body);
            }
        }
    }

    /// Makes the current request the decode leg of SGLang's two, and prepares the other.
    fn split(
        &mut self,
        id: RequestId,
        decode: &Forward,
        (address, rank): (String, Option<u32>),
        bootstrap: &Bootstrap,
    ) {
        let (api, body) = (self.router().api(id), request_body());
        let Ok(legs) = self
            .inspector
            .split(api, &body, bootstrap, [rank, decode.rank])
        else {
            return self.router().prefill_ended(id, End::Declined, host::now());
        };
        host::set_request_body(&legs.decode);
        let decode_url = format!("http://{}", decode.address);
        host::set_request_header(DECODE_URL_HEADER, &decode_url);
        self.legs.decode_urls.insert(id, decode_url);
        let mut headers = vec![
            (":authority", address.clone()),
            (DESTINATION_HEADER, address),
        ];
        headers.extend(rank.map(|rank| (RANK_HEADER, rank.to_string())));
        self.legs.open(id, headers, legs.prefill, legs.request_id);
    }
}

fn request_body() -> Vec<u8> {
    // An earlier edit may have taken it past `max_body_bytes`.
    host::buffer(BufferType::HttpRequestBody, 0, i32::MAX as usize)
}
