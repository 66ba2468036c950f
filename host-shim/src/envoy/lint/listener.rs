//! The listeners that run the filter, and their routes.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use warmpath_core::Attempt;
use warmpath_core::config::Config;
use warmpath_core::inspect::route::is_waiting_route;

use super::{LONG_ANSWER, Node, http};
use crate::envoy::bootstrap::longest_wait;

const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";
const DEFAULT_BUFFER_LIMIT: f64 = 1_048_576.0;
/// Retry conditions that hold only when no replica has started on the request.
const SAFE_RETRIES: [&str; 4] = [
    "connect-failure",
    "refused-stream",
    "reset-before-request",
    "retriable-status-codes",
];
/// The one status that proves that an engine has not started on a request.
const TOO_MANY_REQUESTS: f64 = 429.0;

/// One connection manager that runs the filter.
pub struct Listener<'a> {
    pub config: Config,
    name: &'a str,
    node: Node<'a>,
    manager: Node<'a>,
    plugin: Node<'a>,
}

pub fn find<'a>(node: Node<'a>, name: &'a str) -> Result<Vec<Listener<'a>>> {
    let chains = node
        .get("filter_chains")
        .items()
        .chain(node.get("default_filter_chain").items());
    let managers = chains
        .flat_map(|chain| chain.get("filters").items())
        .map(|filter| filter.get("typed_config"));
    let mut found = Vec::new();
    for manager in managers {
        for filter in manager.get("http_filters").items() {
            let plugin = filter.get("typed_config/config");
            let names = [
                filter.get("name"),
                plugin.get("name"),
                plugin.get("vm_config"),
            ];
            if plugin.get("vm_config").is_absent()
                || !names.iter().any(|name| name.mentions("warmpath"))
            {
                continue;
            }
            ensure!(
                plugin.get("allow_on_headers_stop_iteration").0 == &Value::Bool(true),
                "requests would hang; set allow_on_headers_stop_iteration: true in the filter's config"
            );
            let config = match plugin.get("configuration/value").0 {
                Value::String(document) => Config::parse(document.as_bytes()),
                Value::Null => Config::parse(b""),
                document => Config::from_document(document),
            };
            found.push(Listener {
                config: config.context("the filter's configuration")?,
                name,
                node,
                manager,
                plugin,
            });
        }
    }
    Ok(found)
}

impl<'a> Listener<'a> {
    /// Adds its warnings, and returns the clusters that its routes lead to.
    pub fn lint(&self, first: &Config, warnings: &mut Vec<String>) -> Vec<&'a str> {
        let mut warn =
            |message: String| warnings.push(format!("listener {}: {message}", self.name));
        if self.config != *first {
            warn("its filter's configuration differs from the first listener's; share one with a YAML anchor".into());
        }
        if self.plugin.get("failure_policy").text() != Some("FAIL_RELOAD") {
            warn("a crashed filter would stay down; set failure_policy: FAIL_RELOAD".into());
        }
        let strips = self
            .manager
            .get("early_header_mutation_extensions")
            .mentions(DESTINATION_HEADER);
        if !strips && !self.is_reentry() {
            warn("remove x-gateway-destination-endpoint in early_header_mutation_extensions, or clients choose a replica wherever the filter is off".into());
        }
        http::lint(self.manager, self.is_reentry(), &mut warn);
        if self.manager.get("use_remote_address").0 != true && !self.is_reentry() {
            warn("all requests with an x-forwarded-for header are one tenant; set use_remote_address: true".into());
        }
        self.lint_restarts(&mut warn);
        let mut clusters = Vec::new();
        let mut is_addressed_apart = false;
        for (host, route) in self.routes() {
            let Some(cluster) = route.get("route/cluster").text() else {
                continue;
            };
            clusters.push(cluster);
            let name = route.get("name").text().unwrap_or(cluster);
            let mut warn = |message| warn(format!("route {name}: {message}"));
            self.lint_buffer(host, route, &mut warn);
            if route.get("match/headers").mentions(DESTINATION_HEADER) {
                is_addressed_apart = true;
            } else if std::mem::take(&mut is_addressed_apart) {
                self.lint_waiting_route(route, warn);
                continue;
            }
            self.lint_route(host, route, warn);
        }
        clusters
    }

    /// The filter that starts a stream again, and the route that such a stream takes.
    fn lint_restarts(&self, mut warn: impl FnMut(String)) {
        let filters = self.manager.get("http_filters").items();
        let mut ahead =
            filters.take_while(|filter| filter.get("typed_config/config").0 != self.plugin.0);
        let Some(restarter) = ahead.find(|filter| filter.mentions(Attempt::RETRY_HEADER)) else {
            if self.config.envoy.eds {
                warn("a request whose replica fails or hangs is not sent to another; copy the warmpath-retry filter from `warmpath envoy-config`".into());
            }
            return;
        };
        let name = restarter.get("name").text().unwrap_or_default();
        let takes_restarts = |(host, _): &(Node<'_>, Node<'_>)| {
            let mut domains = host.get("domains").items().filter_map(Node::text);
            domains.any(|domain| domain == "*" || domain == Attempt::RETRY_HOST)
        };
        match self.routes().find(takes_restarts) {
            None => warn(format!(
                "a request that is sent again finds no route; add {} to the virtual host's domains",
                Attempt::RETRY_HOST
            )),
            Some((_, route)) if route.0["typed_per_filter_config"][name]["disabled"] != true => {
                warn(format!(
                    "a request that is sent again gets its first attempt's status; disable {name} on the route that matches {DESTINATION_HEADER}"
                ));
            }
            Some(_) => {}
        }
    }

    /// The route on which requests are until the filter names their replica.
    fn lint_waiting_route(&self, route: Node<'_>, mut warn: impl FnMut(String)) {
        if !is_waiting_route(route.get("name").text().unwrap_or_default().as_bytes()) {
            warn("requests never leave it; end its name with -waiting".into());
        }
        let (idle, longest) = (
            self.idle_timeout(route),
            longest_wait(&self.config).as_secs_f64(),
        );
        if idle <= longest {
            warn(format!(
                "waiters are cut off after {idle} s; set its idle_timeout above their deadline of {longest} s"
            ));
        }
    }

    fn idle_timeout(&self, route: Node<'_>) -> f64 {
        let own = route.get("route/idle_timeout").timeout();
        own.or(self.manager.get("stream_idle_timeout").timeout())
            .unwrap_or(300.0)
    }

    fn lint_buffer(&self, host: Node<'_>, route: Node<'_>, mut warn: impl FnMut(String)) {
        let limits = [
            route.get("request_body_buffer_limit"),
            host.get("request_body_buffer_limit"),
            self.node.get("per_connection_buffer_limit_bytes"),
        ];
        let limit = limits
            .into_iter()
            .find_map(Node::number)
            .unwrap_or(DEFAULT_BUFFER_LIMIT);
        if limit < self.config.max_body_bytes as f64 {
            let wanted = self.config.max_body_bytes;
            warn(format!(
                "Envoy refuses bodies over {limit} bytes; set request_body_buffer_limit above max_body_bytes ({wanted})"
            ));
        }
    }

    fn lint_route(&self, host: Node<'_>, route: Node<'_>, mut warn: impl FnMut(String)) {
        let action = route.get("route");
        let timeout = action.get("timeout").timeout().unwrap_or(15.0);
        if timeout < LONG_ANSWER {
            warn(format!(
                "answers are cut off after {timeout} s; set timeout: 0s"
            ));
        }
        let key = if action.get("idle_timeout").is_absent() {
            "stream_idle_timeout"
        } else {
            "idle_timeout"
        };
        match self.idle_timeout(route) {
            f64::INFINITY => warn(format!("nothing ends a stuck request; set {key}: 1800s")),
            idle if idle < LONG_ANSWER => warn(format!(
                "unstreamed answers are cut off after {idle} s; set {key}: 1800s"
            )),
            _ => {}
        }

        let policy = [action, host]
            .map(|node| node.get("retry_policy"))
            .into_iter()
            .find(|policy| !policy.is_absent());
        let conditions = policy
            .and_then(|policy| policy.get("retry_on").text())
            .unwrap_or_default();
        let mut conditions = conditions
            .split(',')
            .map(str::trim)
            .filter(|condition| !condition.is_empty());
        if let Some(condition) = conditions
            .clone()
            .find(|condition| !SAFE_RETRIES.contains(condition))
        {
            warn(format!(
                "retry_on: {condition} replays work that a replica has accepted; use connect-failure,retriable-status-codes"
            ));
        } else if !conditions.any(|condition| condition == "connect-failure") {
            warn("a request to a dead replica fails; set retry_policy: {retry_on: connect-failure, num_retries: 1}".into());
        }
        let statuses = policy
            .into_iter()
            .flat_map(|policy| policy.get("retriable_status_codes").items());
        if let Some(status) = statuses.filter_map(Node::number).find(|status| {
            *status != TOO_MANY_REQUESTS && (*status != 503.0 || self.config.envoy.eds)
        }) {
            warn(format!(
                "a retry on {status} replays work that a replica has accepted; use retriable_status_codes: [429]"
            ));
        }
        if policy
            .and_then(|policy| policy.get("num_retries").number())
            .is_some_and(|retries| retries != 1.0)
        {
            warn("only one retry passes through the filter; set num_retries: 1".into());
        }
    }

    fn routes(&self) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
        let hosts = self.manager.get("route_config/virtual_hosts").items();
        hosts.flat_map(|host| host.get("routes").items().map(move |route| (host, route)))
    }

    fn is_reentry(&self) -> bool {
        self.routes()
            .any(|(_, route)| route.get("name").text() == Some(Attempt::ROUTE))
    }

    fn address(&self) -> Option<SocketAddr> {
        let socket = self.node.get("address/socket_address");
        Some(SocketAddr::new(
            socket.get("address").text()?.parse().ok()?,
            socket.get("port_value").number()? as u16,
        ))
    }
}

pub fn lint_reentry(listeners: &[Listener<'_>], config: &Config, warnings: &mut Vec<String>) {
    let wanted = config.envoy.reentry_address;
    let mut reentries = listeners
        .iter()
        .filter(|listener| listener.is_reentry())
        .peekable();
    if reentries.peek().is_none() {
        warnings.push(format!(
            "a request to a dead replica fails: no listener on {wanted} has the filter and a route named {}",
            Attempt::ROUTE
        ));
    }
    for listener in reentries.filter(|listener| listener.address() != Some(wanted)) {
        warnings.push(format!(
            "listener {}: the route {} belongs on {wanted} alone, which envoy.reentry_address names",
            listener.name,
            Attempt::ROUTE
        ));
    }
}
