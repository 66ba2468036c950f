//! Envoy and the shim together, as `up` and `demo` run them.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use warmpath_core::config::{Config, Discovery};

use crate::discovery::Controller;
use crate::engine::Access;
use crate::envoy::{self, Bootstrap, Process};
use crate::gates::Services;
use crate::net::Reservation;
use crate::secret;
use crate::shim::{LinkAddress, LinkSocket, Locality, Shim};

/// A Unix socket's path holds about a hundred bytes.
const MAX_DIRECTORY_BYTES: usize = 64;

pub struct Proxy {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub envoy: Process,
    pub shim: Shim,
    /// The module, the YAML and the sockets.
    _directory: TempDir,
}

/// How to run a document.
pub struct Launch {
    pub listen: SocketAddr,
    pub admin: TcpListener,
    pub workers: u32,
    pub locality: Locality,
    pub module: &'static [u8],
}

impl Proxy {
    /// Returns once Envoy takes requests.
    pub async fn start(mut document: Value, launch: Launch) -> Result<Self> {
        let Launch {
            listen,
            admin,
            workers,
            ..
        } = launch;
        let mut config = Config::from_document(&document)?;
        verify(&config)?;
        let listen = Reservation::new(listen, "--listen")?;
        let reentry = match document["envoy"]["reentry_address"] {
            Value::Null => (Ipv4Addr::LOCALHOST, 0).into(),
            _ => config.envoy.reentry_address,
        };
        let reentry = Reservation::new(reentry, "envoy.reentry_address")?;
        document["envoy"] = json!({
            "shim_cluster": config.envoy.shim_cluster,
            "reentry_address": reentry.address,
        });
        config.envoy.reentry_address = reentry.address;
        let binary = envoy::locate()?;

        let directory = private_directory()?;
        let [module, yaml, link, admin_socket] =
            ["warmpath.wasm", "envoy.yaml", "link.sock", "admin.sock"]
                .map(|name| directory.path().join(name));
        let link = LinkAddress::Unix(link);
        let bootstrap = Bootstrap {
            document: &document,
            config: &config,
            listen: listen.address,
            link: &link,
            module: &module,
            admin_socket: Some(&admin_socket),
        };
        fs::write(&yaml, bootstrap.render()?)?;
        fs::write(&module, launch.module)?;

        let admin_address = admin.local_addr()?;
        let shim = Shim::start(LinkSocket::bind(&link)?, admin, launch.locality);
        let mut envoy = Process::spawn(&binary, &yaml, &admin_socket, workers)?;
        envoy.started().await?;
        shim.set_in_service(true);
        Ok(Self {
            listen: listen.address,
            admin: admin_address,
            envoy,
            shim,
            _directory: directory,
        })
    }
}

/// Checks what only this machine can tell: that the named secrets and files are here.
fn verify(config: &Config) -> Result<()> {
    ensure!(
        config.envoy.eds,
        "envoy.eds: `up` has no other control plane; remove the key"
    );
    let ca_file = config.ca_file.as_deref();
    for pool in &config.pools {
        for replica in &pool.replicas {
            Access::new(&pool.complete(replica.clone()), ca_file).verify()?;
        }
        if let Some(key) = &pool.api_key {
            secret::bearer(key, "api_key")?;
        }
        Services::of(pool, ca_file).verify()?;
        match &pool.discovery {
            Some(Discovery::File(path)) => ensure!(
                fs::metadata(path).is_ok(),
                "cannot read {path}; write [] in it for an empty pool"
            ),
            Some(Discovery::Controller(controller)) => {
                drop(Controller::new(controller, &pool.name, ca_file)?)
            }
            _ => {}
        }
    }
    Ok(())
}

fn private_directory() -> Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let parent =
        Some(std::env::temp_dir()).filter(|path| path.as_os_str().len() <= MAX_DIRECTORY_BYTES);
    let parent = parent.unwrap_or_else(|| "/tmp".into());
    tempfile::Builder::new()
        .prefix("warmpath-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir_in(&parent)
        .with_context(|| {
            format!(
                "cannot write in {}; set TMPDIR to a writable directory",
                parent.display()
            )
        })
}
