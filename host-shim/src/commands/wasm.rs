//! `warmpath wasm`

use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the module.
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(args: &Args, module: &[u8]) -> Result<()> {
    std::fs::write(&args.out, module)
        .with_context(|| format!("cannot write {}", args.out.display()))
}
