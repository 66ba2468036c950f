//! Envoy and the shim together, as `up` and `demo` run them.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use warmpath_core::config::Config;

use crate::envoy::{self, Bootstrap, Process};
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
    files: Files,
}

/// What Envoy runs on.
struct Files {
    document: Value,
    config: Config,
    /// The one that Envoy's clusters were made for.
    first_config: Config,
    live_wait: Duration,
    listen: SocketAddr,
    link: LinkAddress,
    module: PathBuf,
    admin_socket: PathBuf,
    access_log: Option<PathBuf>,
    directory: TempDir,
}

/// How to run a document.
pub struct Launch {
    pub listen: SocketAddr,
    pub admin: TcpListener,
    pub workers: u32,
    pub locality: Locality,
    pub access_log: Option<PathBuf>,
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
        crate::preflight::check(&config)?;
        let listen = HeldPort::new(listen, "--listen")?;
        let reentry = match document["envoy"]["reentry_address"] {
            Value::Null => (Ipv4Addr::LOCALHOST, 0).into(),
            _ => config.envoy.reentry_address,
        };
        let reentry = HeldPort::new(reentry, "envoy.reentry_address")?;
        wire(&mut document, &mut config, reentry.address);
        let binary = envoy::locate()?;

        let directory = private_directory()?;
        let [module, yaml, link, admin_socket] =
            ["warmpath.wasm", "envoy.json", "link.sock", "admin.sock"]
                .map(|name| directory.path().join(name));
        let files = Files {
            document,
            first_config: config.clone(),
            config,
            live_wait: Duration::ZERO,
            listen: listen.address,
            link: LinkAddress::Unix(link),
            module,
            admin_socket,
            access_log: launch.access_log,
            directory,
        };
        fs::write(&files.module, launch.module)?;
        fs::write(
            &yaml,
            files
                .bootstrap()
                .write_watched(files.directory.path())?
                .to_string(),
        )?;

        let admin_address = admin.local_addr()?;
        let shim = Shim::start(LinkSocket::bind(&files.link)?, admin, launch.locality);
        let mut envoy = Process::spawn(&binary, &yaml, &files.admin_socket, workers)?;
        envoy.started().await?;
        // One for each worker and for the main thread. Until it is attached, its gates fall back.
        shim.gather(workers as usize + 1).await;
        shim.set_in_service(true);
        Ok(Self {
            listen: listen.address,
            admin: admin_address,
            envoy,
            shim,
            files,
        })
    }

    /// Hands Envoy a new document, unless that is wrong or needs a restart. Tells whether it differs.
    pub fn reconfigure(&mut self, mut document: Value) -> Result<bool> {
        let mut config = Config::from_document(&document)?;
        crate::preflight::check(&config)?;
        let first = &self.files.first_config;
        let keeps_reentry = document["envoy"]["reentry_address"].is_null()
            || config.envoy.reentry_address == first.envoy.reentry_address;
        for (holds, change) in [
            (config.ca_file == first.ca_file, "ca_file"),
            (
                config.envoy.shim_cluster == first.envoy.shim_cluster,
                "envoy.shim_cluster",
            ),
            (keeps_reentry, "envoy.reentry_address"),
            (
                envoy::tls_ips(&config).is_subset(&envoy::tls_ips(first)),
                "a new https replica that is given by address",
            ),
        ] {
            ensure!(holds, "{change} takes effect only with a restart");
        }
        wire(&mut document, &mut config, first.envoy.reentry_address);
        if document == self.files.document {
            return Ok(false);
        }
        let bootstrap = Bootstrap {
            document: &document,
            config: &config,
            ..self.files.bootstrap()
        };
        bootstrap.write_watched(self.files.directory.path())?;
        (self.files.document, self.files.config) = (document, config);
        Ok(true)
    }

    /// Has Envoy wait as long as the live settings let a request wait.
    pub fn follow_live_settings(&mut self) -> Result<()> {
        let longest = self.shim.longest_wait();
        if std::mem::replace(&mut self.files.live_wait, longest) != longest {
            self.files
                .bootstrap()
                .write_routes(self.files.directory.path())?;
        }
        Ok(())
    }
}

impl Files {
    fn bootstrap(&self) -> Bootstrap<'_> {
        Bootstrap {
            document: &self.document,
            config: &self.config,
            listen: self.listen,
            link: &self.link,
            module: &self.module,
            admin_socket: Some(&self.admin_socket),
            access_log: self.access_log.as_deref(),
            live_wait: self.live_wait,
        }
    }
}

fn wire(document: &mut Value, config: &mut Config, reentry: SocketAddr) {
    document["envoy"] = json!({"shim_cluster": config.envoy.shim_cluster, "reentry_address": reentry, "subset_hint": false});
    // No filter of this Envoy sets one, and looking costs 3% of a small request.
    config.envoy.subset_hint = false;
    config.envoy.reentry_address = reentry;
}

fn private_directory() -> Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let parent =
        Some(std::env::temp_dir()).filter(|path| path.as_os_str().len() <= MAX_DIRECTORY_BYTES);
    let parent = parent.unwrap_or_else(|| "/tmp".into());
    let make = || {
        let directory = tempfile::Builder::new()
            .prefix("warmpath-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(&parent)?;
        TrustedUsers::of_this_process().require_control_of(directory.path())?;
        anyhow::Ok(directory)
    };
    make().with_context(|| {
        format!(
            "cannot write in {}; set TMPDIR to a writable directory of your own",
            parent.display()
        )
    })
}
