//! The `traceparent` header.

use std::cell::RefCell;

use serde_json::json;
use warmpath_core::config::Config;
use warmpath_core::shared::store::MemoryStore;
use warmpath_core::{Request, Router, Time};

thread_local! {
    /// It starts no trace of its own.
    static ROUTER: RefCell<Router> = {
        let tracing = json!({"endpoint": "http://collector", "sample_ratio": 0});
        let config = Config::from_document(&json!({"replicas": ["http://r"], "tracing": tracing}));
        Router::new(&config.unwrap(), MemoryStore::default(), 0, Time::default()).into()
    };
}

/// What is passed on has the caller's trace and flags, and is a valid header itself.
pub fn check(header: &[u8]) {
    let pass_on = |header: &[u8]| {
        let headers = |_: &str| Some(header.into());
        ROUTER.with_borrow_mut(|router| {
            router.open_span(0, &Request::default(), &headers, Time::default())
        })
    };
    if let Some(next) = pass_on(header) {
        for same in [2..36, 52..55] {
            assert_eq!(next.as_bytes()[same.clone()], header[same]);
        }
        assert!(pass_on(next.as_bytes()).is_some());
    }
}
