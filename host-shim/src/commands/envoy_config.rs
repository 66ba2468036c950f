//! `warmpath envoy-config`

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use warmpath_core::config::Config;

use super::flags::{DEFAULT_LISTEN, DocumentArgs};
use super::terminal;
use crate::envoy::{Bootstrap, Filter, MAX_WAIT};
use crate::shim::LinkAddress;
use crate::system::files::read_document;
use crate::system::net;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentArgs,
    /// The address on which Envoy takes requests from clients.
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN, value_parser = net::parse_address)]
    listen: SocketAddr,
    /// Where Envoy reaches the shim: the path of a Unix socket, or HOST:PORT. It must match
    /// `warmpath shim --link` [default: warmpath.sock, in Envoy's working directory]
    #[arg(long, value_name = "ADDRESS")]
    link: Option<LinkAddress>,
    /// The path from which Envoy loads the module that `warmpath wasm` writes.
    #[arg(long, value_name = "FILE", default_value = "warmpath.wasm")]
    wasm: PathBuf,
    /// Write the filter's settings and the routes to files in this directory, and print a
    /// configuration that watches those files. Running the command again then updates Envoy without
    /// closing connections.
    #[arg(long, value_name = "DIRECTORY")]
    watched: Option<PathBuf>,
    /// Print the envoy.yaml of the Kubernetes manifests that goes with this filter.yaml. It logs
    /// requests to standard output, and allows the longest wait that a later edit may set.
    #[arg(long, value_name = "FILE", exclusive = true)]
    kubernetes: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(filter) = &args.kubernetes {
        return terminal::print(for_pod(filter)?.render_for_pod()?.as_bytes());
    }
    let mut document = args.document.load()?;
    if !args.document.has_source() {
        document["replicas"] = ["http://127.0.0.1:8000", "http://127.0.0.1:8001"].into();
    }
    let bootstrap = Bootstrap {
        config: Config::from_document(&document)?,
        document,
        listen: args.listen,
        link: args.link.unwrap_or_default(),
        module: args.wasm,
        admin_socket: None,
        access_log: args.document.access_log,
        batch_socket: None,
        live_wait: Duration::ZERO,
    };
    let yaml = match &args.watched {
        Some(directory) => {
            serde_saphyr::to_string(&bootstrap.write_watched(&std::path::absolute(directory)?)?)?
        }
        None => bootstrap.render()?,
    };
    terminal::print(yaml.as_bytes())
}

/// The port and the socket are those of `envoy/kubernetes/deployment.yaml`.
fn for_pod(path: &Path) -> Result<Bootstrap> {
    let file = read_document(path)?;
    let filter = Filter::read_watched(&file).with_context(|| path.display().to_string())?;
    Ok(Bootstrap {
        config: filter.config,
        // The filter stays in its own file, and names the module there.
        document: Value::Null,
        module: PathBuf::new(),
        listen: (Ipv4Addr::UNSPECIFIED, 8080).into(),
        link: LinkAddress::Unix("/run/warmpath/link.sock".into()),
        admin_socket: None,
        access_log: Some("/dev/stdout".into()),
        batch_socket: None,
        // Running pods load a new filter.yaml, but keep their routes.
        live_wait: MAX_WAIT,
    })
}
