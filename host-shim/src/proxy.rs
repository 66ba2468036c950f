//! Runs Envoy and the shim together, for `up` and `demo`.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::{TcpListener, UnixListener};
use warmpath_core::config::Config;

use crate::envoy::{self, Bootstrap, Process};
use crate::preflight;
use crate::shim::{LinkAddress, LinkSocket, Locality, Shim};
use crate::system::net::HeldPort;
use crate::system::users::TrustedUsers;

/// A Unix socket's path holds about a hundred bytes.
const MAX_DIRECTORY_BYTES: usize = 64;

pub struct Proxy {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub envoy: Process,
    pub shim: Shim,
    /// Where Envoy sends calls to the Files and Batch APIs, for the caller to serve.
    pub batch_listener: Option<UnixListener>,
    bootstrap: Bootstrap,
    /// The configuration that Envoy's clusters were made for.
    first_config: Config,
    /// Holds Envoy's files and the sockets.
    directory: TempDir,
}

/// The settings of a proxy that are not in its configuration.
pub struct Launch {
    pub listen: SocketAddr,
    pub admin: TcpListener,
    pub workers: u32,
    pub locality: Locality,
    pub access_log: Option<PathBuf>,
    pub has_batch_api: bool,
    pub module: &'static [u8],
}

impl Proxy {
    /// Returns once Envoy takes requests.
    pub async fn start(mut document: Value, launch: Launch) -> Result<Self> {
        let mut config = Config::from_document(&document)?;
        preflight::check(&config)?;
        let listen = HeldPort::new(launch.listen, "--listen")?;
        let reentry = chosen_reentry(&document, &config).unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let reentry = HeldPort::new(reentry, "envoy.reentry_address")?;
        set_envoy_keys(&mut document, &mut config, reentry.address);
        let binary = envoy::locate()?;

        let directory = private_directory()?;
        let [module, yaml, link, admin_socket] =
            ["warmpath.wasm", "envoy.json", "link.sock", "admin.sock"]
                .map(|name| directory.path().join(name));
        fs::write(&module, launch.module)?;
        let batch_socket = launch
            .has_batch_api
            .then(|| directory.path().join("batch.sock"));
        let batch_listener = batch_socket.as_ref().map(UnixListener::bind).transpose()?;
        let bootstrap = Bootstrap {
            document,
            config: config.clone(),
            listen: listen.address,
            link: LinkAddress::Unix(link),
            module,
            admin_socket: Some(admin_socket.clone()),
            access_log: launch.access_log,
            batch_socket,
            live_wait: Duration::ZERO,
        };
        fs::write(
            &yaml,
            bootstrap.write_watched(directory.path())?.to_string(),
        )?;

        let (admin, link) = (
            launch.admin.local_addr()?,
            LinkSocket::bind(&bootstrap.link)?,
        );
        let shim = Shim::start(Some(link), launch.admin, launch.locality);
        let mut envoy = Process::spawn(&binary, &yaml, &admin_socket, launch.workers)?;
        envoy.started().await?;
        // Each worker and the main thread has a filter. Until it is attached, its gates act as in
        // an outage.
        shim.gather(launch.workers as usize + 1).await;
        shim.set_in_service(true);
        Ok(Self {
            listen: listen.address,
            admin,
            envoy,
            shim,
            batch_listener,
            bootstrap,
            first_config: config,
            directory,
        })
    }

    /// Gives Envoy a new configuration, unless it is invalid or needs a restart. Returns whether
    /// it differs from the old one.
    pub fn reconfigure(&mut self, mut document: Value) -> Result<bool> {
        let mut config = Config::from_document(&document)?;
        preflight::check(&config)?;
        if let Some(change) = self.change_that_needs_a_restart(&document, &config) {
            bail!("{change} takes effect only with a restart");
        }
        set_envoy_keys(
            &mut document,
            &mut config,
            self.first_config.envoy.reentry_address,
        );
        if document == self.bootstrap.document {
            return Ok(false);
        }
        let mut bootstrap = self.bootstrap.clone();
        (bootstrap.document, bootstrap.config) = (document, config);
        bootstrap.write_watched(self.directory.path())?;
        self.bootstrap = bootstrap;
        Ok(true)
    }

    fn change_that_needs_a_restart(&self, document: &Value, config: &Config) -> Option<&str> {
        let first = &self.first_config;
        if config.ca_file != first.ca_file {
            Some("ca_file")
        } else if config.envoy.shim_cluster != first.envoy.shim_cluster {
            Some("envoy.shim_cluster")
        } else if chosen_reentry(document, config)
            .is_some_and(|it| it != first.envoy.reentry_address)
        {
            Some("envoy.reentry_address")
        } else if !envoy::tls_ips(config).is_subset(&envoy::tls_ips(first)) {
            Some("a new https replica that is given by IP address")
        } else {
            None
        }
    }

    /// Keeps Envoy's time-out for waiting requests above the longest wait that live settings allow.
    pub fn follow_live_settings(&mut self) -> Result<()> {
        let longest = self.shim.longest_wait();
        if std::mem::replace(&mut self.bootstrap.live_wait, longest) != longest {
            self.bootstrap.write_routes(self.directory.path())?;
        }
        Ok(())
    }
}

/// The re-entry listener's address, if the user has chosen one.
fn chosen_reentry(document: &Value, config: &Config) -> Option<SocketAddr> {
    let is_chosen = !document["envoy"]["reentry_address"].is_null();
    is_chosen.then_some(config.envoy.reentry_address)
}

fn set_envoy_keys(document: &mut Value, config: &mut Config, reentry: SocketAddr) {
    document["envoy"] = json!({"shim_cluster": config.envoy.shim_cluster, "reentry_address": reentry, "subset_hint": false});
    // No other filter in this Envoy sets a subset hint, and looking costs 3% of a small request.
    config.envoy.subset_hint = false;
    config.envoy.reentry_address = reentry;
}

fn private_directory() -> Result<TempDir> {
    let mut parent = std::env::temp_dir();
    if parent.as_os_str().len() > MAX_DIRECTORY_BYTES {
        parent = "/tmp".into();
    }
    let make = || {
        let directory = tempfile::Builder::new()
            .prefix("warmpath-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(&parent)?;
        TrustedUsers::of_this_process().require_control_of(directory.path())?;
        anyhow::Ok(directory)
    };
    let advice = "set TMPDIR to a writable directory of your own";
    make().with_context(|| format!("cannot write in {}; {advice}", parent.display()))
}
