//! `warmpath bench` on its own, without building the router.

use clap::Parser;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: warmpath_loadgen::cli::Args,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    warmpath_loadgen::cli::run(Command::parse().args).await
}
