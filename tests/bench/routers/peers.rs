//! The routers from PyPI, each in a virtual environment of its own.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::{SCRATCH, free_port};

/// It runs its cache-aware policy.
pub struct Peer {
    pub package: &'static str,
    version: &'static str,
    launch: &'static [&'static str],
    /// The level at which it logs no line for a request.
    quiet: &'static str,
    /// Its periodic work, with the default seconds of each.
    intervals: &'static [(&'static str, f64)],
}

const HEALTH_CHECK: (&str, f64) = ("--health-check-interval-secs", 60.0);

pub const SGLANG: Peer = Peer {
    package: "sglang-router",
    version: "0.3.2",
    launch: &["-m", "sglang_router.launch_router"],
    quiet: "warn",
    intervals: &[HEALTH_CHECK, ("--eviction-interval-secs", 60.0)],
};
pub const VLLM: Peer = Peer {
    package: "vllm-router",
    version: "0.1.17",
    launch: &["-m", "vllm_router.launch_router"],
    quiet: "warning",
    intervals: &[HEALTH_CHECK, ("--eviction-interval-secs", 120.0)],
};
pub const SMG: Peer = Peer {
    package: "smg",
    version: "1.13.0",
    launch: &["-m", "smg.launch_router", "--disable-tokenizer-autoload"],
    quiet: "warn",
    intervals: &[
        HEALTH_CHECK,
        ("--eviction-interval-secs", 60.0),
        ("--load-monitor-interval", 10.0),
    ],
};

impl Peer {
    /// `flags` come last, and so override the scaled intervals.
    pub fn command(
        &self,
        port: u16,
        replicas: &[String],
        time_scale: f64,
        flags: &str,
    ) -> Result<Command> {
        let mut command = Command::new(self.install()?);
        command
            .args(self.launch)
            .args(["--policy", "cache_aware", "--log-level", self.quiet])
            .args(["--host", "127.0.0.1", "--port", &port.to_string()])
            .args([
                "--prometheus-host",
                "127.0.0.1",
                "--prometheus-port",
                &free_port()?.to_string(),
            ])
            .args(["--worker-startup-check-interval", "1"]);
        for (flag, seconds) in self.intervals {
            command
                .arg(flag)
                .arg((seconds / time_scale).floor().max(1.0).to_string());
        }
        command
            .args(flags.split_whitespace())
            .arg("--worker-urls")
            .args(replicas);
        Ok(command)
    }

    /// Returns the Python of its environment.
    pub fn install(&self) -> Result<PathBuf> {
        let home = Path::new(SCRATCH).join(format!("{}-{}", self.package, self.version));
        let (python, installed) = (home.join("bin/python"), home.join("installed"));
        if !installed.exists() {
            eprintln!("Installing {} {}", self.package, self.version);
            ensure!(
                Command::new("python3")
                    .args(["-m", "venv"])
                    .arg(&home)
                    .status()?
                    .success(),
                "venv failed"
            );
            let pinned = format!("{}=={}", self.package, self.version);
            ensure!(
                Command::new(&python)
                    .args(["-m", "pip", "install", "--quiet", &pinned])
                    .status()?
                    .success(),
                "pip failed"
            );
            File::create(installed)?;
        }
        Ok(python)
    }
}
