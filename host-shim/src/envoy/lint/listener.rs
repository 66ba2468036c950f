//! Checks the listeners that run the filter, and their routes.

use std::net::SocketAddr;

use anyhow::Result;
use warmpath_core::Attempt;
use warmpath_core::config::Config;
use warmpath_core::inspect::route::is_waiting_route;

use super::{http, timeouts};
use crate::envoy::bootstrap::longest_wait;
use crate::envoy::filter::{Filter, plugin};
use crate::envoy::node::Node;

pub const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";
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
    pub filter: Filter<'a>,
    name: &'a str,
    node: Node<'a>,
    manager: Node<'a>,
}

/// The connection managers of the listener `node` that run Warmpath's filter.
pub fn find<'a>(node: Node<'a>, name: &'a str) -> Result<Vec<Listener<'a>>> {
    let mut found = Vec::new();
    for manager in http::managers(node) {
        for filter in manager.get("http_filters").items() {
            found.extend(Filter::read(filter)?.map(|filter| Listener {
                filter,
                name,
                node,
                manager,
            }));
        }
    }
    Ok(found)
}

impl<'a> Listener<'a> {
    /// Adds this listener's warnings, and returns the clusters that its routes lead to.
    pub fn lint(&self, first: &Config, warnings: &mut Vec<String>) -> Vec<&'a str> {
        let mut warn = |message: String| {
            let warning = format!("listener {}: {message}", self.name);
            // Virtual hosts may share their routes.
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        };
        if self.filter.config != *first {
            warn("its filter's configuration differs from the first listener's; share one with a YAML anchor".into());
        }
        self.filter.warning().into_iter().for_each(&mut warn);
        let mutations = self.manager.get("early_header_mutation_extensions");
        if !mutations.mentions(DESTINATION_HEADER) && !self.is_reentry() {
            warn("remove x-gateway-destination-endpoint in early_header_mutation_extensions, or clients choose a replica wherever the filter is off".into());
        }
        http::lint(self.manager, self.is_reentry(), &mut warn);
        self.lint_retry_filter(&mut warn);
        let mut clusters = Vec::new();
        let mut follows_destination_route = false;
        for (host, route) in self.routes() {
            let cluster = route.get("route/cluster").text();
            let Some(cluster) = cluster.filter(|cluster| *cluster != Attempt::RELAY) else {
                continue;
            };
            // A route that goes past the filter, as to the Batch API, leads to no replica.
            if route.get("typed_per_filter_config/warmpath/disabled").0 == true {
                continue;
            }
            clusters.push(cluster);
            let name = route.get("name").text().unwrap_or(cluster);
            let mut warn = |message| warn(format!("route {name}: {message}"));
            self.lint_buffer(host, route, &mut warn);
            if route.get("match/headers").mentions(DESTINATION_HEADER) {
                follows_destination_route = true;
            } else if std::mem::take(&mut follows_destination_route) {
                self.lint_waiting_route(route, warn);
                continue;
            }
            self.lint_route(host, route, warn);
        }
        clusters
    }

    /// Checks the filter that restarts a failed request, and the route that the retry takes.
    fn lint_retry_filter(&self, mut warn: impl FnMut(String)) {
        let filters = self.manager.get("http_filters").items();
        let mut ahead = filters.take_while(|filter| plugin(*filter).0 != self.filter.plugin.0);
        let Some(retry_filter) = ahead.find(|filter| filter.mentions(Attempt::RETRY_HEADER)) else {
            if self.filter.config.envoy.eds {
                warn("a request whose replica fails or hangs is not sent to another; copy the warmpath-retry filter from `warmpath envoy-config`".into());
            }
            return;
        };
        let name = retry_filter.get("name").text().unwrap_or_default();
        let takes_retries = |(host, _): &(Node<'_>, Node<'_>)| {
            let mut domains = host.get("domains").items().filter_map(Node::text);
            domains.any(|domain| domain == "*" || domain == Attempt::RETRY_HOST)
        };
        let is_direct = |(_, route): &(Node<'_>, Node<'_>)| {
            route.get("route/cluster").text() != Some(Attempt::RELAY)
        };
        match self.routes().filter(is_direct).find(takes_retries) {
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

    /// Checks the route that requests are on until the filter picks their replica.
    fn lint_waiting_route(&self, route: Node<'_>, mut warn: impl FnMut(String)) {
        if !is_waiting_route(route.get("name").text().unwrap_or_default().as_bytes()) {
            warn("requests never leave it; end its name with -waiting".into());
        }
        let idle = timeouts::idle(self.manager, route);
        let longest = longest_wait(&self.filter.config).as_secs_f64();
        if idle <= longest {
            warn(format!(
                "waiting requests are cut off after {idle} s; set its idle_timeout above their deadline of {longest} s"
            ));
        }
    }

    fn lint_buffer(&self, host: Node<'_>, route: Node<'_>, mut warn: impl FnMut(String)) {
        let limits = [
            route.get("request_body_buffer_limit"),
            host.get("request_body_buffer_limit"),
            self.node.get("per_connection_buffer_limit_bytes"),
        ];
        let limit = limits.into_iter().find_map(Node::number);
        let (limit, wanted) = (
            limit.unwrap_or(DEFAULT_BUFFER_LIMIT),
            self.filter.config.max_body_bytes,
        );
        if limit < wanted as f64 {
            warn(format!(
                "Envoy refuses bodies over {limit} bytes; set request_body_buffer_limit above max_body_bytes ({wanted})"
            ));
        }
    }

    fn lint_route(&self, host: Node<'_>, route: Node<'_>, mut warn: impl FnMut(String)) {
        let action = route.get("route");
        timeouts::lint(self.manager, route, &mut warn);

        let own = action.get("retry_policy");
        let policy = if own.is_absent() {
            host.get("retry_policy")
        } else {
            own
        };
        let conditions = policy.get("retry_on").text().unwrap_or_default().split(',');
        let conditions = Vec::from_iter(conditions.map(str::trim).filter(|it| !it.is_empty()));
        if let Some(condition) = conditions.iter().find(|it| !SAFE_RETRIES.contains(it)) {
            warn(format!(
                "retry_on: {condition} replays work that a replica has accepted; use connect-failure,retriable-status-codes"
            ));
        } else if !conditions.contains(&"connect-failure") {
            warn("a request to a dead replica fails; set retry_policy: {retry_on: connect-failure, num_retries: 1}".into());
        }
        let statuses = policy.get("retriable_status_codes").items();
        if let Some(status) = statuses.filter_map(Node::number).find(|status| {
            *status != TOO_MANY_REQUESTS && (*status != 503.0 || self.filter.config.envoy.eds)
        }) {
            warn(format!(
                "a retry on {status} replays work that a replica has accepted; use retriable_status_codes: [429]"
            ));
        }
        if policy.get("num_retries").number().unwrap_or(1.0) != 1.0 {
            warn("only one retry passes through the filter; set num_retries: 1".into());
        }
    }

    fn routes(&self) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
        http::routes(self.manager)
    }

    pub fn is_relay(&self) -> bool {
        self.name == Attempt::RELAY
    }

    pub fn has_route(&self, name: &str) -> bool {
        self.routes()
            .any(|(_, route)| route.get("name").text() == Some(name))
    }

    /// Whether the first route that looks at a request's destination leads to the relay listener.
    pub fn relays(&self) -> bool {
        let mut routes = self.routes().map(|(_, route)| route);
        let first = routes.find(|route| route.get("match/headers").mentions(DESTINATION_HEADER));
        first.is_some_and(|route| route.get("route/cluster").text() == Some(Attempt::RELAY))
    }

    /// Whether clients send to it. The re-entry listener is told by its address, in case its route is misnamed.
    pub fn is_for_clients(&self) -> bool {
        !self.is_relay()
            && !self.is_reentry()
            && self.address() != Some(self.filter.config.envoy.reentry_address)
    }

    fn is_reentry(&self) -> bool {
        self.has_route(Attempt::ROUTE)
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
    let reentries = listeners.iter().filter(|listener| listener.is_reentry());
    if reentries.clone().count() == 0 {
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
