//! `warmpath envoy-config`

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use warmpath_core::config::Config;

use super::{DEFAULT_LISTEN, DocumentArgs};
use crate::envoy::Bootstrap;
use crate::shim::LinkAddress;
use crate::system::net;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentArgs,
    /// Where clients connect.
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN, value_parser = net::parse_address)]
    listen: SocketAddr,
    /// Where the shim listens: a Unix socket, or HOST:PORT [default: warmpath.sock, in the directory that Envoy runs in]
    #[arg(long, value_name = "ADDRESS")]
    link: Option<LinkAddress>,
    /// Where Envoy finds the module that `warmpath wasm` writes.
    #[arg(long, value_name = "FILE", default_value = "warmpath.wasm")]
    wasm: PathBuf,
    /// Write the filter and the routes into this directory, and print a YAML that watches them.
    #[arg(long, value_name = "DIRECTORY")]
    watched: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut document = args.document.load()?;
    if !args.document.has_source() {
        document["replicas"] = ["http://127.0.0.1:8000", "http://127.0.0.1:8001"].into();
    }
    let config = Config::from_document(&document)?;
    let bootstrap = Bootstrap {
        document: &document,
        config: &config,
        listen: args.listen,
        link: &args.link.clone().unwrap_or_default(),
        module: &args.wasm,
        admin_socket: None,
        access_log: args.document.access_log.as_deref(),
        live_wait: Duration::ZERO,
    };
    let yaml = match &args.watched {
        Some(directory) => {
            serde_saphyr::to_string(&bootstrap.write_watched(&std::path::absolute(directory)?)?)?
        }
        None => bootstrap.render()?,
    };
    Ok(std::io::stdout().write_all(yaml.as_bytes())?)
}
