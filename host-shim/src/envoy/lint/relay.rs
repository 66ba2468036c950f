//! Checks the parts through which the filter relays streams. With only some of them, streams fail.

use anyhow::{Result, ensure};
use warmpath_core::Attempt;
use warmpath_core::config::Config;

use super::listener::Listener;
use crate::envoy::node::Node;

pub fn lint(
    bootstrap: Node<'_>,
    listeners: &[Listener<'_>],
    config: &Config,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let name = Attempt::RELAY;
    if !config.continue_streams {
        return Ok(());
    }
    let mut clusters = bootstrap.get("static_resources/clusters").items();
    let has_cluster = clusters.any(|cluster| cluster.get("name").text() == Some(name));
    let relay = listeners.iter().find(|listener| listener.is_relay());
    let Some(relay) = relay.filter(|_| has_cluster) else {
        warnings.push(format!(
            "a stream is lost when its replica dies; copy the listener and the cluster {name} from `warmpath envoy-config`, or set continue_streams: false"
        ));
        return Ok(());
    };
    ensure!(
        bootstrap
            .get("bootstrap_extensions")
            .mentions("InternalListener"),
        "the listener {name} needs envoy.bootstrap.internal_listener in bootstrap_extensions"
    );
    for route in [Attempt::LEG_ROUTE, Attempt::PLACEHOLDER_ROUTE] {
        ensure!(
            relay.has_route(route),
            "streams would fail; the listener {name} needs a route named {route}"
        );
    }
    let mut for_clients = listeners.iter().filter(|it| it.is_for_clients());
    ensure!(
        for_clients.all(Listener::relays),
        "streams would fail; put the route warmpath-relayed from `warmpath envoy-config` first in each listener that clients use"
    );
    if relay.filter.config != *config {
        warnings.push(format!(
            "listener {name}: no stream is continued, because its filter's configuration differs from the first listener's"
        ));
    }
    Ok(())
}
