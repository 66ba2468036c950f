//! Installs, starts and meters the routers that are compared.

mod envoy;
mod peers;
mod programs;

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use self::peers::{SGLANG, SMG, VLLM};

pub const MODEL: &str = "sim";
pub const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
/// Counted, not timed: installing one router holds up the wait for the others.
const START_ATTEMPTS: u32 = 600;
/// The unit of `/proc`'s CPU times.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// Fields of `/proc/PID/stat`, counted from the one after the name.
const PARENT: usize = 1;
const USER_TIME: usize = 11;
const SYSTEM_TIME: usize = 12;
const RESIDENT_PAGES: usize = 21;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize,
)]
pub enum Router {
    Warmpath,
    /// Warmpath with `--policy round-robin`.
    RoundRobin,
    /// Warmpath with `late_binding: false`.
    AtOnce,
    /// `warmpath picker` behind Envoy's ext_proc filter, over TLS.
    Picker,
    /// The same, with the request body mode `BUFFERED`.
    BufferedPicker,
    Sglang,
    Vllm,
    /// vllm-router with program scheduling, which needs session headers.
    VllmPrograms,
    Smg,
    EnvoyRoundRobin,
    EnvoyLeastRequest,
    /// Envoy with a filter that waits for the body and does nothing with it.
    Buffering,
    /// Envoy with the micro-benchmarks as its filter.
    #[value(skip)]
    Probe,
}

/// What a router is started with beyond its defaults.
#[derive(Clone, Debug, Default)]
pub struct Options<'a> {
    /// Keys of Warmpath's document, or of the configuration of program scheduling.
    pub settings: Value,
    pub flags: &'a str,
    /// The replicas' model, unless it is [`MODEL`].
    pub model: Option<&'a str>,
    /// The worker threads of Warmpath and of Envoy, unless they are Warmpath's default.
    pub workers: Option<u32>,
}

impl Router {
    pub fn name(self) -> &'static str {
        match self {
            Self::Warmpath => "Warmpath",
            Self::RoundRobin => "Round robin",
            Self::AtOnce => "Bound at once",
            Self::Picker => "Warmpath as a picker",
            Self::BufferedPicker => "The picker, buffered",
            Self::Sglang => SGLANG.package,
            Self::Vllm => VLLM.package,
            Self::VllmPrograms => "vllm-router, program scheduling",
            Self::Smg => SMG.package,
            Self::EnvoyRoundRobin => "Envoy, round robin",
            Self::EnvoyLeastRequest => "Envoy, least request",
            Self::Buffering => "Envoy, buffering",
            Self::Probe => "V8",
        }
    }

    /// Fetches it, if it is a peer, so that several can then start at once.
    pub fn install(self) -> Result<()> {
        match self {
            Self::Sglang => SGLANG.install().map(drop),
            Self::Vllm | Self::VllmPrograms => VLLM.install().map(drop),
            Self::Smg => SMG.install().map(drop),
            _ => Ok(()),
        }
    }

    /// Starts it with its intervals scaled like the fleet's clock, and waits until it routes.
    pub async fn start(self, replicas: &[String], time_scale: f64) -> Result<Running> {
        self.start_with(Options::default(), replicas, time_scale)
            .await
    }

    /// The same, with further `options`.
    pub async fn start_with(
        self,
        Options {
            mut settings,
            flags,
            model,
            workers,
        }: Options<'_>,
        replicas: &[String],
        time_scale: f64,
    ) -> Result<Running> {
        raise_descriptor_limit()?;
        let port = free_port()?;
        let admin = format!("127.0.0.1:{}", free_port()?);
        let files = tempfile::tempdir_in(SCRATCH)?;
        let document = files.path().join("configuration.json");
        match self {
            Self::RoundRobin => settings["policy"] = "round-robin".into(),
            Self::AtOnce => settings["late_binding"] = false.into(),
            _ => {}
        }
        let workers = workers.unwrap_or_else(warmpath::default_workers);
        let plain_envoy =
            |balancer, probe| envoy::command(&document, port, workers, replicas, balancer, probe);
        let mut gateway = None;
        let mut command = match self {
            Self::Warmpath
            | Self::RoundRobin
            | Self::AtOnce
            | Self::Picker
            | Self::BufferedPicker => {
                write_document(settings, &document, replicas, time_scale)?;
                let mut command = Command::new(env!("CARGO_BIN_EXE_warmpath"));
                let mut own_port = port;
                if matches!(self, Self::Picker | Self::BufferedPicker) {
                    own_port = free_port()?;
                    gateway = Some(envoy::gateway(
                        &files.path().join("envoy.yaml"),
                        port,
                        own_port,
                        workers,
                        self == Self::BufferedPicker,
                    )?);
                    command.args(["picker", "--health-listen", "127.0.0.1:0"]);
                } else {
                    command.arg("up");
                }
                let listen = format!("127.0.0.1:{own_port}");
                command.args(["--admin", &admin, "--listen", &listen, "--config"]);
                command.arg(&document).args(flags.split_whitespace());
                command.arg(format!("--workers={workers}"));
                command
            }
            Self::Sglang => SGLANG.command(port, replicas, time_scale, flags)?,
            Self::Vllm => VLLM.command(port, replicas, time_scale, flags)?,
            Self::VllmPrograms => {
                let flags = format!("{} {flags}", programs::flags(settings, time_scale));
                VLLM.command(port, replicas, time_scale, &flags)?
            }
            Self::Smg => SMG.command(port, replicas, time_scale, flags)?,
            Self::EnvoyRoundRobin => plain_envoy("ROUND_ROBIN", None)?,
            Self::EnvoyLeastRequest => plain_envoy("LEAST_REQUEST", None)?,
            Self::Buffering => plain_envoy("ROUND_ROBIN", Some("buffer"))?,
            Self::Probe => plain_envoy("ROUND_ROBIN", Some("measure"))?,
        };
        let log_path = files.path().join("log");
        let log = File::create(&log_path)?;
        let spawn = |command: &mut Command| {
            command
                .stdout(log.try_clone()?)
                .stderr(log.try_clone()?)
                .spawn()
        };
        let mut running = Running {
            child: spawn(&mut command)?,
            gateway: gateway.as_mut().map(spawn).transpose()?,
            url: format!("http://127.0.0.1:{port}"),
            admin: format!("http://{admin}"),
            _files: files,
        };
        running
            .wait_until_it_routes(model.unwrap_or(MODEL))
            .await
            .with_context(|| {
                let log = fs::read_to_string(log_path).unwrap_or_default();
                format!("{} logged: {log}", self.name())
            })?;
        Ok(running)
    }
}

fn write_document(
    mut settings: Value,
    document: &Path,
    replicas: &[String],
    time_scale: f64,
) -> Result<()> {
    if settings["replicas"].is_null() {
        settings["replicas"] = replicas.into();
    }
    // Their defaults, on the fleet's clock.
    for (key, seconds) in [("poll_interval", 1.0), ("conversation_timeout", 480.0)] {
        settings[key] = format!("{}ms", (1000.0 * seconds / time_scale).round()).into();
    }
    Ok(fs::write(document, settings.to_string())?)
}

pub struct Running {
    child: Child,
    /// The Envoy that calls a picker. It counts as a child.
    gateway: Option<Child>,
    pub url: String,
    /// Only Warmpath listens there.
    pub admin: String,
    _files: tempfile::TempDir,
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
        let gateway = self.gateway.as_ref().map(|envoy| envoy.id().to_string());
        let mut sum = 0;
        for process in fs::read_dir("/proc")?.flatten() {
            let Ok(stat) = fs::read_to_string(process.path().join("stat")) else {
                continue;
            };
            let after_name = stat.rsplit_once(") ").context("a malformed stat file")?.1;
            let values: Vec<&str> = after_name.split(' ').collect();
            let is_child =
                values[PARENT] == own || process.file_name().to_str() == gateway.as_deref();
            if process.file_name() == *own || (with_children && is_child) {
                for field in fields {
                    sum += values[*field].parse::<u64>()?;
                }
            }
        }
        Ok(sum)
    }

    async fn wait_until_it_routes(&mut self, model: &str) -> Result<()> {
        let client = reqwest::Client::builder().no_proxy().build()?;
        let hello = json!({"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1});
        for _ in 0..START_ATTEMPTS {
            let reply = client
                .post(format!("{}/v1/chat/completions", self.url))
                .json(&hello)
                .send()
                .await;
            if reply.is_ok_and(|reply| reply.status().is_success()) {
                // A peer starts to route with its first replica, and registers the others soon after.
                tokio::time::sleep(Duration::from_millis(1500)).await;
                return Ok(());
            }
            ensure!(self.child.try_wait()?.is_none(), "the router exited");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        bail!("the router did not start")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process};
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let asked = Instant::now();
        while matches!(self.child.try_wait(), Ok(None))
            && asked.elapsed() < Duration::from_millis(300)
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        for process in [&mut self.child].into_iter().chain(&mut self.gateway) {
            let _ = process.kill();
            let _ = process.wait();
        }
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

/// From below the ephemeral range, where no connection can take it before its router has started.
pub fn free_port() -> Result<u16> {
    (0..100)
        .map(|_| fastrand::u16(10_000..32_000))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .context("no port is free")
}
