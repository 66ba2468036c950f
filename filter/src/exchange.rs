//! One request and its reply.

mod addresses;
mod head;
mod inflate;
mod keys;
mod memory;
mod objects;
mod reply;
mod retry;
mod upload;
mod usage;

use std::cell::RefCell;
use std::rc::Rc;

use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;
use warmpath_core::inspect::multipart::Form;
use warmpath_core::inspect::route::Path;
use warmpath_core::model::{Api, BookingHolder};
use warmpath_core::{
    Attempt, Dialect, End, RESERVATION_HEADER, Refusal, Request, RequestId, Retry, TRACE_HEADER,
};

use self::head::Head;
use self::keys::OpenCheck;
use self::objects::Objects;
use self::reply::{Expect, Reply};
pub use self::retry::close_interrupted;
use self::upload::Upload;
use self::usage::UsageReader;
use crate::host;
use crate::worker::Worker;

pub struct Exchange {
    id: RequestId,
    /// Envoy's id of its stream, which differs from `id` once that has been started again.
    context: u32,
    worker: Rc<RefCell<Worker>>,
    phase: Phase,
    /// What is known of it before its body is read.
    draft: Request,
    /// The attempt that it is back from.
    failed: Option<BookingHolder>,
    upload: Upload,
    usage: UsageReader,
    head: Head,
    objects: Objects,
    reply: Reply,
    /// Whether it is on a route whose requests may be sent twice.
    may_retry: bool,
    /// The retry that followed a 4xx. If it succeeds, the fault was that replica's.
    doubted: Option<Retry>,
}

enum Phase {
    New,
    /// The headers are paused while Envoy buffers the body.
    Buffering {
        api: Api,
        bytes: usize,
    },
    /// The same, but only until the form names its model.
    ReadingForm(Form),
    /// It is paused until engines have said whether they take its key.
    CheckingKey(Box<OpenCheck>),
    /// The router keeps it paused, and resumes it from the root context.
    Held(Expect),
    Sent(Expect),
    /// Envoy has started its stream again, and its body is about to follow its headers.
    Resending(Expect),
    /// The engine has answered 200, and its body will tell what that is worth.
    Accepted,
    /// It has answered 503, and its body will tell why.
    Refusing,
    /// Nothing more can be learned from it.
    Over(End),
}

impl Exchange {
    pub fn new(id: RequestId, worker: Rc<RefCell<Worker>>) -> Self {
        Self {
            id,
            context: id as u32,
            worker,
            phase: Phase::New,
            draft: Request::default(),
            failed: None,
            upload: Upload::default(),
            usage: UsageReader::new(id),
            head: Head::default(),
            objects: Objects::default(),
            reply: Reply::default(),
            may_retry: false,
            doubted: None,
        }
    }

    fn route(&mut self) -> Action {
        if let Some(action) = self.screen() {
            return action;
        }
        let headers = std::mem::take(&mut self.head.headers);
        let header = |name: &str| headers.copy(name);
        let request = std::mem::take(&mut self.draft);
        let expect = Expect::of(&request);
        self.reply.expect = expect;
        let mut worker = self.worker.borrow_mut();
        let (router, now) = (worker.router(), host::now());
        if let Some(parent) = router.open_span(self.id, &request, &header, now) {
            host::set_request_header(TRACE_HEADER, &parent);
        }
        // One on the re-entry listener is there for want of hosts, and Envoy would send it there again.
        if router.only_observes(&request, now)
            && !is_reentry()
            && headers.get(RESERVATION_HEADER).is_none()
        {
            router.observe(self.id, request, &header, now);
            worker.let_pass(self.id);
            self.phase = Phase::Sent(expect);
            return Action::Continue;
        }
        let outcome = router.route(self.id, request, &|name| host::hint(&headers, name), now);
        let is_sent = worker.carry_out(self.id, outcome, dialect);
        if let Some(failed) = self.failed {
            worker.void(failed, self.id);
        }
        self.phase = if is_sent {
            Phase::Sent(expect)
        } else if worker.holds(self.id) {
            Phase::Held(expect)
        } else {
            Phase::Over(End::Cancelled)
        };
        worker.catch_up();
        if is_sent {
            Action::Continue
        } else {
            Action::Pause
        }
    }

    fn refuse(&mut self, refusal: Refusal) -> Action {
        let mut worker = self.worker.borrow_mut();
        let outcome = worker.router().refuse(refusal);
        worker.carry_out(self.id, outcome, dialect);
        self.phase = Phase::Over(End::Cancelled);
        Action::Pause
    }
}

impl HttpContext for Exchange {
    fn on_http_request_headers(&mut self, _: usize, end_of_stream: bool) -> Action {
        self.read_head(end_of_stream)
    }

    fn on_http_request_body(&mut self, bytes: usize, end_of_stream: bool) -> Action {
        if let Phase::Resending(expect) = self.phase {
            return self.resend_body(expect, bytes);
        }
        if end_of_stream {
            self.allow_retry();
        }
        self.read_body(bytes, end_of_stream)
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        self.allow_retry();
        self.read_trailers()
    }

    fn on_http_response_headers(&mut self, _: usize, end_of_stream: bool) -> Action {
        self.reply_began(end_of_stream)
    }

    fn on_http_response_body(&mut self, bytes: usize, end_of_stream: bool) -> Action {
        self.read_reply(bytes, end_of_stream)
    }
}

impl Context for Exchange {
    fn on_http_call_response(&mut self, token: u32, headers: usize, _: usize, _: usize) {
        self.key_answered(token, headers > 0);
    }

    /// Envoy calls this however the stream ended.
    fn on_done(&mut self) -> bool {
        self.close();
        true
    }
}

fn is_reentry() -> bool {
    host::route_name() == Attempt::ROUTE.as_bytes()
}

fn dialect() -> Dialect {
    let target = host::request_header(":path").unwrap_or_default();
    if Path::new(&target).is_anthropic() || host::request_header("anthropic-version").is_some() {
        Dialect::Anthropic
    } else {
        Dialect::OpenAi
    }
}
