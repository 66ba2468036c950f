//! `warmpath bench` on its own, without building the router.

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: warmpath_loadgen::cli::Args,
}

#[tokio::main]
async fn main() -> ExitCode {
    match warmpath_loadgen::cli::run(Command::parse().args).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
