//! The trace context, with the examples of the W3C standard.

use serde_json::json;
use warmpath_core::{End, Request};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Rig, RigExt};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "b7ad6b7169203331";

fn tracer(sample_ratio: f64) -> Rig {
    Rig::configured(
        json!({"tracing": {"endpoint": "http://collector", "sample_ratio": sample_ratio}}),
        1,
    )
}

fn open(rig: &mut Rig, id: u64, header: &str) -> Option<String> {
    let headers = |name: &str| (name == "traceparent").then(|| header.into());
    rig.workers[0].open_span(id, &Request::default(), &headers, rig.now)
}

#[test]
fn only_a_valid_and_sampled_parent_is_continued() {
    let mut rig = tracer(0.0);
    for (header, is_continued) in [
        (format!("00-{TRACE}-{PARENT}-01"), true),
        (format!("00-{TRACE}-{PARENT}-03"), true),
        (format!("cc-{TRACE}-{PARENT}-01-more"), true),
        (format!("00-{TRACE}-{PARENT}-00"), false),
        (format!("00-{TRACE}-{PARENT}-01-more"), false),
        (format!("ff-{TRACE}-{PARENT}-01"), false),
        (format!("00-{}-{PARENT}-01", TRACE.to_uppercase()), false),
        (format!("00-{:032}-{PARENT}-01", 0), false),
        (format!("00-{TRACE}-{:016}-01", 0), false),
        (format!("00-{TRACE}-{PARENT}-+1"), false),
        (format!("00-{TRACE}-{PARENT}"), false),
    ] {
        let passed_on = open(&mut rig, 1, &header);
        assert_eq!(passed_on.is_some(), is_continued, "{header}");
        assert!(
            passed_on
                .is_none_or(|it| it.starts_with(&format!("00-{TRACE}-")) && !it.contains(PARENT))
        );
    }
}

#[test]
fn a_share_of_the_rest_starts_a_trace_and_each_span_ends_once() {
    let mut rig = tracer(0.25);
    let opened = (0..1000)
        .filter(|id| open(&mut rig, *id, "").is_some())
        .count();
    assert!((200..300).contains(&opened), "{opened}");
    for id in (0..1000).chain(0..1000) {
        rig.workers[0].close(id, End::Cancelled, rig.now);
    }
    assert_eq!(rig.workers[0].take_report(rig.now).spans.len(), opened);
    assert_eq!(
        open(
            &mut Rig::with_policy("eta", 1),
            1,
            &format!("00-{TRACE}-{PARENT}-01")
        ),
        None
    );
}
