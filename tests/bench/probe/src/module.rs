//! A filter that waits for each body. Configured as `measure`, it answers a request that names a case.

use std::time::{Duration, UNIX_EPOCH};

use proxy_wasm::hostcalls;
use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType};
use warmpath_filter::SharedData;

use crate::{CASE_HEADER, Case};

proxy_wasm::main! {{ proxy_wasm::set_root_context(|_| Box::new(Probe { measures: false })) }}

#[derive(Clone, Copy)]
struct Probe {
    measures: bool,
}

impl Context for Probe {}

impl RootContext for Probe {
    fn on_configure(&mut self, _: usize) -> bool {
        self.measures = self
            .get_plugin_configuration()
            .is_some_and(|text| text == b"measure");
        true
    }

    fn create_http_context(&self, _: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(*self))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl HttpContext for Probe {
    fn on_http_request_headers(&mut self, _: usize, end_of_stream: bool) -> Action {
        if end_of_stream {
            Action::Continue
        } else {
            Action::Pause
        }
    }

    fn on_http_request_body(&mut self, length: usize, end_of_stream: bool) -> Action {
        if !end_of_stream {
            return Action::Pause;
        }
        let Some(case) = self
            .measures
            .then(|| self.get_http_request_header(CASE_HEADER))
            .flatten()
        else {
            return Action::Continue;
        };
        let case: Case = serde_json::from_str(&case).expect("the header holds a case");
        let body = self.get_http_request_body(0, length).unwrap_or_default();
        let nanos = case.measure(&body, SharedData, clock);
        self.send_http_response(200, Vec::new(), Some(nanos.to_string().as_bytes()));
        Action::Pause
    }
}

fn clock() -> Duration {
    let now = hostcalls::get_current_time().unwrap_or(UNIX_EPOCH);
    now.duration_since(UNIX_EPOCH).unwrap_or_default()
}
