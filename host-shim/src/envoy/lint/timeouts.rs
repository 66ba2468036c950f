//! Checks the time-outs of a route that leads to replicas.

use crate::envoy::node::Node;

/// The longest reply that a configuration should allow, in seconds.
const LONG_REPLY: f64 = 600.0;

/// The seconds for which a request on `route` may be silent.
pub fn idle(manager: Node<'_>, route: Node<'_>) -> f64 {
    let own = route.get("route/idle_timeout").timeout();
    own.or(manager.get("stream_idle_timeout").timeout())
        .unwrap_or(300.0)
}

pub fn lint(manager: Node<'_>, route: Node<'_>, mut warn: impl FnMut(String)) {
    let action = route.get("route");
    let timeout = action.get("timeout").timeout().unwrap_or(15.0);
    if timeout < LONG_REPLY {
        warn(format!(
            "answers are cut off after {timeout} s; set timeout: 0s"
        ));
    }
    let key = match action.get("idle_timeout").is_absent() {
        true => "stream_idle_timeout",
        false => "idle_timeout",
    };
    match idle(manager, route) {
        f64::INFINITY => warn(format!("nothing ends a stuck request; set {key}: 1800s")),
        idle if idle < LONG_REPLY => warn(format!(
            "unstreamed answers are cut off after {idle} s; set {key}: 1800s"
        )),
        _ => {}
    }
}
