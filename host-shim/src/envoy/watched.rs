//! The filter and the routes in files of their own, which Envoy watches. A change then drains no listener.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Bootstrap;
use crate::system::files::read_document;

const FILTER_FILE: &str = "filter.json";
/// Its place among the template's filters.
const FILTER_POSITION: usize = 1;
const FILTER_TYPE: &str = "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig";
const ROUTES_TYPE: &str = "type.googleapis.com/envoy.config.route.v3.RouteConfiguration";

impl Bootstrap<'_> {
    /// Writes the routes and then the filter into `directory`, and returns the YAML that watches them.
    pub fn write_watched(&self, directory: &Path) -> Result<Value> {
        let (bootstrap, mut filter) = self.write_routes(directory)?;
        // Given the same bytes again, Envoy would reuse a filter that has yet to retire, and that one is
        // older than the one that it is to replace.
        let written = humantime::format_rfc3339_nanos(SystemTime::now());
        let document = format!("# {written}\n{}", serde_saphyr::to_string(self.document)?);
        filter["typed_config"]["config"]["configuration"]["value"] = document.into();
        write_resource(&directory.join(FILTER_FILE), FILTER_TYPE, filter)?;
        Ok(bootstrap)
    }

    /// Also returns the filter that was taken out of the YAML.
    pub fn write_routes(&self, directory: &Path) -> Result<(Value, Value)> {
        let (mut bootstrap, mut filter) = (self.skeleton()?, Value::Null);
        for manager in managers(&mut bootstrap) {
            let mut routes = manager
                .as_object_mut()
                .and_then(|keys| keys.remove("route_config"))
                .unwrap_or_default();
            let name = routes["virtual_hosts"][0]["name"]
                .as_str()
                .unwrap_or_default()
                .to_owned();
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

/// Puts what watched files hold back in its place. One that is not at its path is sought in `beside`.
pub fn inline(bootstrap: &mut Value, beside: &Path) -> Result<()> {
    let resource = |source: &Value, name: &Value| -> Result<Option<Value>> {
        let Some(path) = source["config_source"]["path_config_source"]["path"]
            .as_str()
            .map(Path::new)
        else {
            return Ok(None);
        };
        let nearby = beside.join(path.file_name().unwrap_or_default());
        let file = read_document(if path.exists() || !nearby.exists() {
            path
        } else {
            &nearby
        })?;
        let mut resources = file["resources"].as_array().into_iter().flatten();
        let found = resources
            .find(|resource| resource["name"] == *name)
            .cloned();
        found
            .map(Some)
            .with_context(|| format!("{} has no resource named {name}", path.display()))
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
    value
        .pointer_mut(pointer)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}

fn source(path: &Path) -> Value {
    json!({"path_config_source": {"path": path}})
}

/// Envoy notices only a file that is moved into place.
fn write_resource(path: &Path, kind: &str, mut resource: Value) -> Result<()> {
    resource["@type"] = kind.into();
    let write = || -> Result<()> {
        let mut draft =
            tempfile::NamedTempFile::new_in(path.parent().context("it has no directory")?)?;
        draft.write_all(format!("{:#}\n", json!({"resources": [resource]})).as_bytes())?;
        // Envoy may run as another user.
        draft
            .as_file()
            .set_permissions(fs::Permissions::from_mode(0o644))?;
        Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
