//! `warmpath fleet` on its own, without building the router.

use clap::Parser;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: warmpath_fleet::cli::Args,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    warmpath_fleet::cli::run(Command::parse().args).await
}
