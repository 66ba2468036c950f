//! Renders Envoy's configuration. `envoy/envoy.yaml` is this template with the defaults filled in.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use minijinja::{Environment, UndefinedBehavior, context};
use serde_json::{Value, json};
use warmpath_core::Attempt;
use warmpath_core::admission::bodies::BUFFER_MARGIN;
use warmpath_core::config::{Config, DEFAULT_POOL, parse_document};
use warmpath_core::exchange::LOG_FIELDS;
use warmpath_core::inspect::route::BATCH_PATHS;

use crate::batch::CLIENT_ADDRESS_HEADER;
use crate::shim::{LINK_TOKEN_VARIABLE, LinkAddress};

const TEMPLATE: &str = include_str!("bootstrap.yaml.jinja");
/// Where distributions keep their certificate authorities. Envoy's own images use the first.
const SYSTEM_CA_FILES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The longest wait that any configuration can set.
pub const MAX_WAIT: Duration = Duration::from_secs(20 * 60);
/// Envoy waits this much longer than the filter, so that the filter is the one to refuse.
const WAIT_MARGIN: Duration = Duration::from_secs(2);
/// The same time-out applies to a client that pauses in the middle of its body, so it has a floor.
const MIN_WAITING_TIMEOUT: Duration = Duration::from_secs(10);

/// The values that fill in the template.
#[derive(Clone)]
pub struct Bootstrap {
    /// Warmpath's configuration, as written and as validated.
    pub document: Value,
    pub config: Config,
    pub listen: SocketAddr,
    pub link: LinkAddress,
    pub module: PathBuf,
    /// Set for an Envoy that runs on this machine under `warmpath up`.
    pub admin_socket: Option<PathBuf>,
    pub access_log: Option<PathBuf>,
    /// Where the shim serves the Files and Batch APIs.
    pub batch_socket: Option<PathBuf>,
    /// The longest wait that live settings allow, which the document does not show.
    pub live_wait: Duration,
}

impl Bootstrap {
    pub fn render(&self) -> Result<String> {
        self.render_with(&self.document, false)
    }

    /// For the pod in `envoy/kubernetes`, which takes the filter from a ConfigMap.
    pub fn render_for_pod(&self) -> Result<String> {
        self.render_with(&self.document, true)
    }

    /// Envoy's configuration as a tree, with an empty document in the filters.
    pub(super) fn skeleton(&self) -> Result<Value> {
        let yaml = self.render_with(&json!({}), false)?;
        Ok(parse_document(yaml.as_bytes())?)
    }

    fn render_with(&self, document: &Value, pod: bool) -> Result<String> {
        let link = match &self.link {
            LinkAddress::Unix(path) => context! { path },
            LinkAddress::Tcp(address) => {
                context! { tcp => socket(*address), token_variable => LINK_TOKEN_VARIABLE }
            }
        };
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        templates.set_trim_blocks(true);
        templates.set_lstrip_blocks(true);
        templates.set_keep_trailing_newline(true);
        let values = context! {
            document => serde_saphyr::to_string(document)?.trim_end(),
            pod,
            listen => socket(self.listen),
            reentry => socket(self.config.envoy.reentry_address),
            reentry_route => Attempt::ROUTE,
            relay => Attempt::RELAY,
            leg_route => Attempt::LEG_ROUTE,
            placeholder_route => Attempt::PLACEHOLDER_ROUTE,
            attempt_header => Attempt::HEADER,
            retry_header => Attempt::RETRY_HEADER,
            retry_host => Attempt::RETRY_HOST,
            pool => DEFAULT_POOL,
            own_hosts => (!self.config.envoy.eds).then(|| self.hosts()),
            shim_cluster => self.config.envoy.shim_cluster,
            link,
            module => self.module,
            admin_socket => self.admin_socket,
            batch_socket => self.batch_socket,
            batch_paths => BATCH_PATHS,
            client_address_header => CLIENT_ADDRESS_HEADER,
            access_log => self.access_log,
            log_fields => LOG_FIELDS.map(|(key, _)| key),
            waiting_seconds => self.waiting_timeout().as_secs_f64().ceil() as u64,
            ca_file => self.ca_file(),
            tls_ips => tls_ips(&self.config),
            buffer_limit => self.config.max_body_bytes + BUFFER_MARGIN,
        };
        Ok(templates.render_str(TEMPLATE, values)?)
    }

    fn waiting_timeout(&self) -> Duration {
        (longest_wait(&self.config).max(self.live_wait) + WAIT_MARGIN).max(MIN_WAITING_TIMEOUT)
    }

    /// Needed even without https replicas, since discovery may add some later.
    fn ca_file(&self) -> Option<&str> {
        let runs_here = self.admin_socket.is_some();
        let found = SYSTEM_CA_FILES
            .into_iter()
            .find(|path| !runs_here || Path::new(path).exists());
        self.config.ca_file.as_deref().or(found)
    }

    /// Placeholders for the hosts that the user's own control plane will supply.
    fn hosts(&self) -> Vec<Value> {
        let replicas = self.config.pools.iter().flat_map(|pool| &pool.replicas);
        replicas
            .map(|replica| json!({"name": replica.url.host(), "port": replica.url.port()}))
            .collect()
    }
}

/// The IP addresses of https replicas that have no host name. Each needs its own transport socket.
pub fn tls_ips(config: &Config) -> BTreeSet<IpAddr> {
    let replicas = config.pools.iter().flat_map(|pool| &pool.replicas);
    replicas.filter_map(|replica| replica.tls_ip()).collect()
}

/// The longest that a request waits in any pool.
pub fn longest_wait(config: &Config) -> Duration {
    let waits = config.pools.iter().map(|it| it.admission.longest_wait());
    waits.max().unwrap_or_default()
}

fn socket(address: SocketAddr) -> Value {
    json!({"ip": address.ip(), "port": address.port()})
}
