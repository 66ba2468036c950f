//! `warmpath fleet` on its own, without building the router.

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: warmpath_fleet::cli::Args,
}

#[tokio::main]
async fn main() -> ExitCode {
    match warmpath_fleet::cli::run(Command::parse().args).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
