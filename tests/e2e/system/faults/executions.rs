//! A record of the requests that the engines have started on, which shows any that ran twice.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::sleep;

use crate::harness::{Call, FakeEngine};

pub const ID: &str = "x-test-id";
pub const LAST_CHUNK: &str = "data: [DONE]\n\n";
const CHUNKS: usize = 8;
const CHUNK_TIME: Duration = Duration::from_millis(15);

/// The ids that any engine has started on, and those that came again.
#[derive(Clone, Default)]
pub struct Executions(Arc<Mutex<(HashSet<String>, Vec<String>)>>);

impl Executions {
    /// Starts an engine that records each request here, and answers it with a short stream.
    pub fn start_engine(&self) -> FakeEngine {
        let (engine, executions) = (FakeEngine::start(None), self.clone());
        engine.on_request(move |call| drop(tokio::spawn(executions.clone().execute(call))));
        engine
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().0.len()
    }

    pub fn repeated(&self) -> Vec<String> {
        self.0.lock().unwrap().1.clone()
    }

    async fn execute(self, mut call: Call) {
        if call.request.body_mut().collect().await.is_err() {
            return;
        }
        if let Some(id) = call.header(ID) {
            // Like an engine whose queue is full, which refuses what it has not started on.
            if fastrand::u8(..50) == 0 {
                return call.answer(StatusCode::SERVICE_UNAVAILABLE);
            }
            let (seen, repeated) = &mut *self.0.lock().unwrap();
            repeated.extend(seen.replace(id.into()));
        }
        let stream = call.stream_with(StatusCode::OK);
        for left in (0..CHUNKS).rev() {
            sleep(CHUNK_TIME).await;
            if !stream.try_send(if left == 0 {
                LAST_CHUNK
            } else {
                "data: {}\n\n"
            }) {
                return;
            }
        }
    }
}
