//! Installs, starts and meters the routers that are compared.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

pub const MODEL: &str = "sim";
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// The unit of `/proc`'s CPU times.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// Fields of `/proc/PID/stat`, counted from the one after the name.
const PARENT: usize = 1;
const USER_TIME: usize = 11;
const SYSTEM_TIME: usize = 12;
const RESIDENT_PAGES: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Router {
    Warmpath,
    /// Warmpath with `--policy round-robin`.
    RoundRobin,
    /// Warmpath with `late_binding: false`.
    AtOnce,
    Sglang,
    Vllm,
}

/// A peer from PyPI, which runs its cache-aware policy at the defaults.
struct Peer {
    package: &'static str,
    version: &'static str,
    module: &'static str,
    eviction_seconds: f64,
    /// The level at which it logs no line for a request.
    quiet: &'static str,
}

const SGLANG: Peer = Peer {
    package: "sglang-router",
    version: "0.3.2",
    module: "sglang_router.launch_router",
    eviction_seconds: 60.0,
    quiet: "warn",
};
const VLLM: Peer = Peer {
    package: "vllm-router",
    version: "0.1.17",
    module: "vllm_router.launch_router",
    eviction_seconds: 120.0,
    quiet: "warning",
};
const HEALTH_CHECK_SECONDS: f64 = 60.0;

impl Router {
    pub fn name(self) -> &'static str {
        match self {
            Self::Warmpath => "Warmpath",
            Self::RoundRobin => "Round robin",
            Self::AtOnce => "Bound at once",
            Self::Sglang => SGLANG.package,
            Self::Vllm => VLLM.package,
        }
    }

    /// Starts it with its intervals scaled like the fleet's clock, and waits until it routes.
    pub async fn start(self, replicas: &[String], time_scale: f64) -> Result<Running> {
        self.start_with(json!({}), replicas, time_scale).await
    }

    /// The same, with further `settings` for Warmpath's document.
    pub async fn start_with(
        self,
        mut settings: Value,
        replicas: &[String],
        time_scale: f64,
    ) -> Result<Running> {
        raise_descriptor_limit()?;
        let port = free_port()?;
        let admin = format!("127.0.0.1:{}", free_port()?);
        let mut command = match self {
            Self::Warmpath => warmpath(settings, port, &admin, replicas, time_scale)?,
            Self::RoundRobin => {
                settings["policy"] = "round-robin".into();
                warmpath(settings, port, &admin, replicas, time_scale)?
            }
            Self::AtOnce => {
                settings["late_binding"] = false.into();
                warmpath(settings, port, &admin, replicas, time_scale)?
            }
            Self::Sglang => SGLANG.command(port, replicas, time_scale)?,
            Self::Vllm => VLLM.command(port, replicas, time_scale)?,
        };
        let log_path = Path::new(SCRATCH).join(format!("{self:?}.log"));
        let log = File::create(&log_path)?;
        let child = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        let mut running = Running {
            child,
            url: format!("http://127.0.0.1:{port}"),
            admin: format!("http://{admin}"),
        };
        running
            .wait_until_it_routes()
            .await
            .with_context(|| format!("see {}", log_path.display()))?;
        Ok(running)
    }
}

fn warmpath(
    mut settings: Value,
    port: u16,
    admin: &str,
    replicas: &[String],
    time_scale: f64,
) -> Result<Command> {
    let document = Path::new(SCRATCH).join("warmpath.json");
    settings["replicas"] = replicas.into();
    settings["poll_interval"] = format!("{}ms", (1000.0 / time_scale).round()).into();
    settings["queue_timeout"] = format!("{}ms", (60_000.0 / time_scale).round()).into();
    fs::write(&document, settings.to_string())?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_warmpath"));
    command
        .args([
            "up",
            "--admin",
            admin,
            "--listen",
            &format!("127.0.0.1:{port}"),
            "--config",
        ])
        .arg(document);
    Ok(command)
}

impl Peer {
    fn command(&self, port: u16, replicas: &[String], time_scale: f64) -> Result<Command> {
        let scaled = |seconds: f64| (seconds / time_scale).round().max(1.0).to_string();
        let mut command = Command::new(self.install()?);
        command
            .args([
                "-m",
                self.module,
                "--policy",
                "cache_aware",
                "--log-level",
                self.quiet,
            ])
            .args(["--host", "127.0.0.1", "--port", &port.to_string()])
            .args([
                "--prometheus-host",
                "127.0.0.1",
                "--prometheus-port",
                &free_port()?.to_string(),
            ])
            .args(["--worker-startup-check-interval", "1"])
            .args([
                "--health-check-interval-secs",
                &scaled(HEALTH_CHECK_SECONDS),
            ])
            .args(["--eviction-interval-secs", &scaled(self.eviction_seconds)])
            .arg("--worker-urls")
            .args(replicas);
        Ok(command)
    }

    /// Returns the Python of the peer's own virtual environment.
    fn install(&self) -> Result<PathBuf> {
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

pub struct Running {
    child: Child,
    pub url: String,
    /// Only Warmpath listens there.
    pub admin: String,
}

impl Running {
    /// User and system time so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(CLOCK_TICK * u32::try_from(self.sum_of(&[USER_TIME, SYSTEM_TIME], true)?)?)
    }

    /// The same without its children, which for Warmpath is the shim without Envoy.
    pub fn own_cpu_time(&self) -> Result<Duration> {
        Ok(CLOCK_TICK * u32::try_from(self.sum_of(&[USER_TIME, SYSTEM_TIME], false)?)?)
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        Ok(self.sum_of(&[RESIDENT_PAGES], true)? * rustix::param::page_size() as u64)
    }

    fn sum_of(&self, fields: &[usize], with_children: bool) -> Result<u64> {
        let own = self.child.id().to_string();
        let mut sum = 0;
        for process in fs::read_dir("/proc")?.flatten() {
            let Ok(stat) = fs::read_to_string(process.path().join("stat")) else {
                continue;
            };
            let after_name = stat.rsplit_once(") ").context("a malformed stat file")?.1;
            let values: Vec<&str> = after_name.split(' ').collect();
            if process.file_name() == *own || (with_children && values[PARENT] == own) {
                for field in fields {
                    sum += values[*field].parse::<u64>()?;
                }
            }
        }
        Ok(sum)
    }

    async fn wait_until_it_routes(&mut self) -> Result<()> {
        let client = reqwest::Client::builder().no_proxy().build()?;
        let hello = json!({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1});
        let started = Instant::now();
        loop {
            let reply = client
                .post(format!("{}/v1/chat/completions", self.url))
                .json(&hello)
                .send()
                .await;
            if reply.is_ok_and(|reply| reply.status().is_success()) {
                // A peer starts to route with its first replica, and registers the others soon after.
                tokio::time::sleep(Duration::from_secs(3)).await;
                return Ok(());
            }
            ensure!(self.child.try_wait()?.is_none(), "the router exited");
            ensure!(
                started.elapsed() < START_TIMEOUT,
                "the router did not start"
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process};
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let asked = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && asked.elapsed() < Duration::from_secs(1)
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn raise_descriptor_limit() -> Result<()> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )?;
    Ok(())
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}
