//! Asking the engines whether they take a client's key.

use std::time::Duration;

use proxy_wasm::hostcalls;
use proxy_wasm::types::Action;
use warmpath_core::inspect::route::Kind;
use warmpath_core::{End, KeyCheck, KeyVerdict, Probe};

use super::{Exchange, Phase};
use crate::headers::Headers;
use crate::host;
use crate::worker::DESTINATION_HEADER;

const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "api-key"];
const TIMEOUT: Duration = Duration::from_secs(5);

/// A check whose calls are out.
pub(super) struct OpenCheck {
    check: KeyCheck,
    /// For each probe, unless Envoy refused to make its call.
    tokens: Vec<Option<u32>>,
}

impl Exchange {
    /// Holds or answers the request, unless it may be routed now.
    pub(super) fn check_key(&mut self, kind: Kind) -> Option<Action> {
        let head = &self.head.headers;
        let key = || format!("{:?}", Vec::from_iter(keys(head))).into_bytes();
        let mut check =
            self.worker
                .borrow_mut()
                .router()
                .check_key(&self.draft, kind, key, host::now())?;
        let cluster = host::cluster_name();
        let tokens = check.probes.iter_mut().map(|probe| {
            let token = call(&cluster, probe, head);
            probe.status = token.is_none().then_some(0);
            token
        });
        let tokens = tokens.collect();
        self.judge_key(OpenCheck { check, tokens })
    }

    pub(super) fn key_answered(&mut self, token: u32, has_headers: bool) {
        let mut open = match std::mem::replace(&mut self.phase, Phase::New) {
            Phase::CheckingKey(open) => open,
            // An earlier answer has settled it.
            phase => return self.phase = phase,
        };
        let mut calls = open.tokens.iter().zip(&mut open.check.probes);
        if let Some((_, probe)) = calls.find(|(own, _)| **own == Some(token)) {
            probe.status = Some(if has_headers { host::call_status() } else { 0 });
        }
        let action = self.judge_key(*open).unwrap_or_else(|| self.route());
        // Routing may have moved the effective context.
        if action == Action::Continue && hostcalls::set_effective_context(self.context).is_ok() {
            self.worker.borrow().resume(self.id);
        }
    }

    fn judge_key(&mut self, open: OpenCheck) -> Option<Action> {
        let mut worker = self.worker.borrow_mut();
        let verdict = worker
            .router()
            .judge_key(&open.check, &mut self.draft, host::now());
        drop(worker);
        match verdict {
            None => self.phase = Phase::CheckingKey(Box::new(open)),
            Some(KeyVerdict::Route) => return None,
            Some(KeyVerdict::Refuse(refusal)) => return Some(self.refuse(refusal)),
            Some(KeyVerdict::Answer(json)) => {
                host::reply(200, &[("content-type", "application/json".into())], &json);
                self.phase = Phase::Over(End::Cancelled);
            }
        }
        Some(Action::Pause)
    }
}

fn keys(head: &Headers) -> impl Iterator<Item = (&str, &str)> {
    let keys = head.iter().filter(|(name, _)| KEY_HEADERS.contains(name));
    keys.filter_map(|(name, value)| Some((name, str::from_utf8(value).ok()?)))
}

fn call(cluster: &str, probe: &Probe, head: &Headers) -> Option<u32> {
    let mut headers = vec![
        (":method", "GET"),
        (":path", "/v1/models"),
        (":authority", &*probe.host),
        (DESTINATION_HEADER, &*probe.address),
    ];
    headers.extend(keys(head));
    hostcalls::dispatch_http_call(cluster, headers, None, Vec::new(), TIMEOUT).ok()
}
