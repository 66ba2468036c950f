//! `warmpath key`

use std::io;

use anyhow::{Result, ensure};
use warmpath_core::model::KeyHash;

use super::terminal;
use crate::shim::random;
use crate::system::secret;

#[derive(clap::Args)]
pub struct Args {
    /// Make no key. Read one that exists from standard input, and print only its hash.
    #[arg(long)]
    hash: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let text = if args.hash {
        let key = secret::read_from(io::stdin(), "standard input")?;
        ensure!(
            key.bytes().all(|byte| byte.is_ascii_graphic()),
            "the key has a space or a character outside ASCII; give the key alone, without `Bearer`"
        );
        format!("{}\n", KeyHash::of(key.as_bytes()))
    } else {
        let key = format!("sk-wp-{:032x}{:032x}", random(), random());
        format!("key:  {key}\nhash: {}\n", KeyHash::of(key.as_bytes()))
    };
    terminal::print(text.as_bytes())
}
