//! The claims of one filter, each served by a task of its own.

use std::collections::HashMap;

use tokio::sync::{oneshot, watch};
use warmpath_core::model::messages::{QuotaResponse, Report, Settlement, ToFilterKind};

use super::Shared;

/// Dropping it tells the tasks that the filter is gone.
#[derive(Default)]
pub struct Claims(HashMap<(String, u64), Task>);

struct Task {
    progress: watch::Sender<u64>,
    settle: oneshot::Sender<Settlement>,
}

impl Claims {
    pub fn follow(&mut self, shared: &Shared, stream: u64, report: &Report) {
        for (name, pool) in &report.pools {
            let Some(news) = &pool.gates else { continue };
            for settlement in &news.settlements {
                if let Some(task) = self.0.remove(&(name.clone(), settlement.request)) {
                    let _ = task.settle.send(*settlement);
                }
            }
            for (request, used) in &news.progress {
                if let Some(task) = self.0.get(&(name.clone(), *request)) {
                    task.progress.send_replace(*used);
                }
            }
            let state = shared.state();
            let mailbox = shared.mailboxes().get(&stream).cloned();
            let (Some(pool), Some(filter), Some(mailbox)) =
                (state.pools.get(name), state.filters.get(&stream), mailbox)
            else {
                continue;
            };
            for claim in &news.quota_requests {
                let (mailbox, name, request) = (mailbox.clone(), name.clone(), claim.request);
                let (settle, ended) = oneshot::channel();
                let key = (name.clone(), request);
                let answer = move |failures, is_waiting| {
                    let pool = name.clone();
                    let _ = mailbox.send(ToFilterKind::QuotaResponse(QuotaResponse {
                        pool,
                        request,
                        failures,
                        is_waiting,
                    }));
                };
                let claim = shared
                    .quotas
                    .claim(&pool.config, state.ca_file(), filter.table, claim);
                let progress = claim.progress();
                self.0.insert(key, Task { progress, settle });
                tokio::spawn(claim.serve(ended, answer));
            }
        }
    }
}
