//! Puts the filter and the routes in files that Envoy watches, so that a change drains no listener.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::bootstrap::Bootstrap;
use super::filter::RESOURCE_TYPE;
use crate::system::files::{self, read_document};

const FILTER_FILE: &str = "filter.json";
/// The position of Warmpath's filter among the template's HTTP filters.
const FILTER_POSITION: usize = 1;
const ROUTES_TYPE: &str = "type.googleapis.com/envoy.config.route.v3.RouteConfiguration";

impl Bootstrap {
    /// Writes the routes and then the filter into `directory`, and returns the YAML that watches them.
    pub fn write_watched(&self, directory: &Path) -> Result<Value> {
        let (bootstrap, mut filter) = self.write_routes(directory)?;
        // The timestamp makes each configuration unique. Given the same bytes twice, Envoy would
        // reuse an old filter that is still draining, which is older than the filter that it
        // replaces.
        let written = humantime::format_rfc3339_nanos(SystemTime::now());
        let document = format!("# {written}\n{}", serde_saphyr::to_string(&self.document)?);
        let wasm = &mut filter["typed_config"]["extension_config"]["typed_config"];
        wasm["config"]["configuration"]["value"] = document.into();
        write_resource(&directory.join(FILTER_FILE), RESOURCE_TYPE, filter)?;
        Ok(bootstrap)
    }

    /// Writes the routes into `directory`. Returns the YAML that watches them, and the filter that
    /// was taken out of it.
    pub fn write_routes(&self, directory: &Path) -> Result<(Value, Value)> {
        let (mut bootstrap, mut filter) = (self.skeleton()?, Value::Null);
        for manager in managers(&mut bootstrap) {
            let routes = manager
                .as_object_mut()
                .and_then(|it| it.remove("route_config"));
            let mut routes = routes.unwrap_or_default();
            let name = routes["virtual_hosts"][0]["name"].as_str();
            let name = name.unwrap_or_default().to_owned();
            let path = directory.join(format!("{name}-routes.json"));
            routes["name"] = name.clone().into();
            write_resource(&path, ROUTES_TYPE, routes)?;
            manager["rds"] = json!({"route_config_name": name, "config_source": source(&path)});

            filter = manager["http_filters"][FILTER_POSITION].take();
            let discovery = json!({
                "config_source": source(&directory.join(FILTER_FILE)),
                "type_urls": [filter["typed_config"]["@type"]],
            });
            manager["http_filters"][FILTER_POSITION] =
                json!({"name": filter["name"], "config_discovery": discovery});
        }
        Ok((bootstrap, filter))
    }
}

/// Copies the contents of watched files back into `bootstrap`. A file that is not at its path is
/// looked for in the directory `beside`.
pub fn inline(bootstrap: &mut Value, beside: &Path) -> Result<()> {
    let resource = |source: &Value, name: &Value| -> Result<Option<Value>> {
        let path = source["config_source"]["path_config_source"]["path"].as_str();
        let Some(path) = path.map(Path::new) else {
            return Ok(None);
        };
        let nearby = beside.join(path.file_name().unwrap_or_default());
        let is_moved = !path.exists() && nearby.exists();
        let mut file = read_document(if is_moved { &nearby } else { path })?;
        let found = items(&mut file, "/resources").find(|resource| resource["name"] == *name);
        let missing = || format!("{} has no resource named {name}", path.display());
        Ok(Some(found.with_context(missing)?.take()))
    };
    for manager in managers(bootstrap) {
        if let Some(routes) = resource(&manager["rds"], &manager["rds"]["route_config_name"])? {
            manager["route_config"] = routes;
        }
        for filter in items(manager, "/http_filters") {
            if let Some(found) = resource(&filter["config_discovery"], &filter["name"])? {
                *filter = found;
            }
        }
    }
    Ok(())
}

fn managers(bootstrap: &mut Value) -> impl Iterator<Item = &mut Value> {
    items(bootstrap, "/static_resources/listeners")
        .flat_map(|listener| items(listener, "/filter_chains"))
        .flat_map(|chain| items(chain, "/filters"))
        .filter_map(|filter| filter.get_mut("typed_config"))
}

fn items<'a>(value: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    let list = value.pointer_mut(pointer).and_then(Value::as_array_mut);
    list.into_iter().flatten()
}

fn source(path: &Path) -> Value {
    json!({"path_config_source": {"path": path}})
}

/// Envoy notices only a file that is moved into place.
fn write_resource(path: &Path, kind: &str, mut resource: Value) -> Result<()> {
    resource["@type"] = kind.into();
    let text = format!("{:#}\n", json!({"resources": [resource]}));
    // Envoy may run as another user.
    files::replace(path, text.as_bytes(), fs::Permissions::from_mode(0o644))
}
