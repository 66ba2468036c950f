//! Checks the objects that patch the filter into Envoy Gateway or Istio.

use anyhow::{Context, Result, ensure};
use warmpath_core::config::{Config, Discovery};

use super::objects::Object;
use super::pods::{IDLE_TIMEOUTS, REQUEST_TIMEOUTS};
use super::report::Report;
use crate::envoy::{Filter, Node};

const PATCH_KINDS: [&str; 2] = ["EnvoyPatchPolicy", "EnvoyFilter"];
const BALANCERS: [&str; 2] = [".endpointOverride", ".override_host_sources"];
const BUFFER_LIMIT: &str = "request_body_buffer_limit";

/// The configuration that `objects` patch in, if they do.
pub fn check(objects: &[Object], report: &mut Report) -> Result<Option<Config>> {
    let is_patch =
        |it: &&Object| PATCH_KINDS.contains(&&*it.kind) && Node(&it.value).mentions("warmpath");
    let patches = Vec::from_iter(objects.iter().filter(is_patch));
    let Some(first) = patches.first() else {
        return Ok(None);
    };
    let config = read_filters(&patches, report)?.with_context(|| {
        format!(
            "{}: no patch adds a wasm filter named warmpath, with a vm_config",
            first.label
        )
    })?;
    let shim = &config.envoy.shim_cluster;
    let mut fields = patches.iter().flat_map(|patch| patch.fields());
    ensure!(
        fields.any(|(_, it)| it.0["name"] == **shim && it.mentions("http2")),
        "{}: the filter cannot reach the shim; add a static HTTP/2 cluster named {shim}, or set envoy.shim_cluster",
        first.label
    );
    report.describe(&config);
    if config.envoy.eds {
        report.warn("the control plane supplies Envoy's endpoints; set envoy: {eds: false} in the filter's configuration");
    }
    check_buffer(&patches, &config, report);
    check_services(objects, &config, report);
    // Without the Gateway, the rest of the recipe is in other files.
    if objects.iter().any(|object| object.kind == "Gateway") {
        for (keys, problem) in [
            (
                &REQUEST_TIMEOUTS[..],
                "the route has its gateway's default time limit; set it to 0s",
            ),
            (
                &IDLE_TIMEOUTS,
                "the route has its gateway's default idle time-out; set it to 1800s",
            ),
            (
                &BALANCERS,
                "Envoy ignores the filter's choice; balance by override_host",
            ),
        ] {
            if objects
                .iter()
                .all(|object| object.find(keys).next().is_none())
            {
                report.warn(format!("{problem}, as the shipped recipe does"));
            }
        }
    }
    Ok(Some(config))
}

/// The first filter's configuration. A Gateway with several ports may have a filter for each.
fn read_filters(patches: &[&Object], report: &mut Report) -> Result<Option<Config>> {
    let mut first = None;
    for (place, value) in patches.iter().flat_map(|patch| patch.find(&[".value"])) {
        let Some(filter) = Filter::read(value).with_context(|| place.clone())? else {
            continue;
        };
        if let Some(warning) = filter.warning() {
            report.warn(format!("{place}: {warning}"));
        }
        if *first.get_or_insert_with(|| filter.config.clone()) != filter.config {
            report.warn(format!("{place}: its configuration differs from the first filter's; share one with a YAML anchor"));
        }
    }
    Ok(first)
}

fn check_buffer(patches: &[&Object], config: &Config, report: &mut Report) {
    let wanted = config.max_body_bytes;
    let limit = |(place, node): (String, Node<'_>)| {
        let is_json_patch = node
            .get("path")
            .text()
            .is_some_and(|path| path.ends_with(BUFFER_LIMIT));
        let key = if is_json_patch { "value" } else { BUFFER_LIMIT };
        Some((format!("{place}.{key}"), node.get(key).number()?))
    };
    let limits = Vec::from_iter(
        patches
            .iter()
            .flat_map(|patch| patch.fields())
            .filter_map(limit),
    );
    if limits.is_empty() {
        report.warn(format!(
            "Envoy refuses long prompts; patch in a {BUFFER_LIMIT} above max_body_bytes ({wanted})"
        ));
    }
    for (place, limit) in limits.iter().filter(|(_, limit)| *limit < wanted as f64) {
        report.warn(format!("{place}: Envoy refuses bodies over {limit} bytes; set it above max_body_bytes ({wanted})"));
    }
}

/// Envoy has only the hosts of the route's Services, and ignores a choice of any other.
fn check_services(objects: &[Object], config: &Config, report: &mut Report) {
    let routes = objects.iter().filter(|object| object.kind == "HTTPRoute");
    let backends = routes.flat_map(|route| route.find(&[".backendRefs"]));
    let names = backends.flat_map(|(_, list)| list.items().filter_map(|it| it.get("name").text()));
    let names = Vec::from_iter(names);
    for pool in &config.pools {
        let Some(Discovery::Kubernetes(source)) = &pool.discovery else {
            continue;
        };
        if source.namespace.is_none() {
            report.warn("the Gateway's pods may run in another namespace; set discovery.kubernetes.namespace");
        }
        if let Some(service) = source.service.as_deref()
            && !names.is_empty()
            && !names.contains(&service)
        {
            report.warn(format!(
                "discovery follows the Service {service}, but the HTTPRoute leads to {}; name the same one in both",
                names.join(", ")
            ));
        }
    }
}
