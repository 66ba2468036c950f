//! `warmpath check`

use std::path::PathBuf;

use anyhow::{Context, Result};
use warmpath_core::config::Config;

use crate::envoy;
use crate::system::files::read_document;

#[derive(clap::Args)]
pub struct Args {
    /// Warmpath's configuration file, or an Envoy configuration that contains Warmpath's filter.
    /// For Envoy's, the settings that LLM traffic needs are checked too.
    file: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let mut file = read_document(&args.file)?;
    let name = args.file.display();
    let checked = if envoy::is_bootstrap(&file) {
        let beside = args.file.parent().unwrap_or(&args.file);
        envoy::inline(&mut file, beside).and_then(|()| envoy::lint(&file))
    } else {
        let config = Config::from_document(&file).map_err(Into::into);
        config.map(|config| (config, Vec::new()))
    };
    let (config, warnings) = checked.with_context(|| name.to_string())?;
    for warning in warnings.into_iter().chain(config.warnings()) {
        eprintln!("warning: {warning}");
    }
    for pool in &config.pools {
        let plural = if pool.replicas.len() == 1 { "" } else { "s" };
        let replicas = match &pool.discovery {
            Some(discovery) => format!("replicas from {}", discovery.kind()),
            None => format!("{} replica{plural}", pool.replicas.len()),
        };
        let name = match config.pools.len() {
            1 => String::new(),
            _ => format!("pool {}, ", pool.name),
        };
        println!("valid: {name}{replicas}, policy {}", pool.policy.name());
        for check in pool.admission.gates.checks() {
            println!("  {check}");
        }
    }
    Ok(())
}
