//! `warmpath wasm`

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::envoy::MODULE;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the module.
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    std::fs::write(&args.out, MODULE)
        .with_context(|| format!("cannot write {}", args.out.display()))
}
