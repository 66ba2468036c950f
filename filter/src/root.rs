//! The plugin's root context: its configuration, and the callbacks that belong to no request.

use std::cell::RefCell;
use std::rc::Rc;

use proxy_wasm::hostcalls;
use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{BufferType, ContextType};
use warmpath_core::TICK;
use warmpath_core::config::Config;

use crate::exchange::{self, Exchange};
use crate::host;
use crate::worker::Worker;

pub struct Root {
    id: u32,
    worker: Option<Rc<RefCell<Worker>>>,
}

impl Root {
    pub fn new(id: u32) -> Self {
        Self { id, worker: None }
    }

    fn with_worker(&self, work: impl FnOnce(&mut Worker)) {
        if let Some(worker) = &self.worker {
            work(&mut worker.borrow_mut());
        }
    }
}

impl RootContext for Root {
    fn on_configure(&mut self, length: usize) -> bool {
        // A root keeps its configuration for life, but Envoy may hand it over twice.
        if self.worker.is_some() {
            return true;
        }
        let document = host::buffer(BufferType::PluginConfiguration, 0, length);
        match Config::parse(&document) {
            Ok(config) => {
                self.worker = Some(Rc::new(RefCell::new(Worker::new(
                    self.id, config, document,
                ))));
                hostcalls::set_tick_period(TICK).is_ok()
            }
            Err(error) => {
                log::error!("invalid Warmpath configuration: {error}");
                false
            }
        }
    }

    fn on_tick(&mut self) {
        exchange::close_interrupted();
        self.with_worker(Worker::tick);
        self.with_worker(|worker| {
            for (id, outcome, dialect) in worker.router().review_uploads(host::now()) {
                if hostcalls::set_effective_context(id as u32).is_ok() {
                    worker.carry_out(id, outcome, || dialect);
                }
            }
        });
    }

    fn on_queue_ready(&mut self, _: u32) {
        self.with_worker(Worker::read_mail);
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Exchange::new(id.into(), self.worker.clone()?)))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl Context for Root {
    fn on_grpc_stream_message(&mut self, _: u32, length: usize) {
        self.with_worker(|worker| {
            worker.receive(&host::buffer(BufferType::GrpcReceiveBuffer, 0, length))
        });
    }

    fn on_http_call_response(&mut self, token: u32, headers: usize, length: usize, _: usize) {
        self.with_worker(|worker| worker.call_answered(token, (headers > 0).then_some(length)));
    }

    fn on_grpc_stream_close(&mut self, stream: u32, status: u32) {
        self.with_worker(|worker| worker.link_closed(stream, status));
    }

    fn on_done(&mut self) -> bool {
        self.with_worker(Worker::retire);
        true
    }
}
