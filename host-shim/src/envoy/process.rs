//! Runs Envoy as a child process, and controls it through its admin socket.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::Method;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;
use tokio::time::sleep;

/// Envoy's admin API announces neither that it is ready nor that it is drained, so it is polled.
const ADMIN_POLL: Duration = Duration::from_millis(25);
/// The stats of requests in flight, and of reply bytes that slow clients have yet to read.
const UNFINISHED: &str = "http.warmpath.downstream_(rq_active|cx_tx_bytes_buffered)";

/// A running Envoy. It is killed when this is dropped, and when the shim dies.
pub struct Process {
    child: Child,
    admin: Admin,
    is_serving: Arc<AtomicBool>,
    /// Ends when Envoy's output does, and yields the last error that Envoy logged.
    log: JoinHandle<Option<String>>,
}

struct Admin(reqwest::Client);

impl Process {
    /// Call this from the main thread: the child dies with the thread that spawned it.
    pub fn spawn(
        binary: &Path,
        bootstrap: &Path,
        admin_socket: &Path,
        workers: u32,
    ) -> Result<Self> {
        let mut command = Command::new(binary);
        command
            .arg("--config-path")
            .arg(bootstrap)
            .args(["--concurrency", &workers.to_string()])
            .arg("--disable-hot-restart")
            .args(["--drain-strategy", "immediate", "--drain-time-s", "0"])
            .args(["--log-level", "warn", "--log-format", "%l %v"])
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            // A terminal's Ctrl-C must reach only the shim, which drains Envoy.
            .process_group(0)
            .kill_on_drop(true);
        die_with_parent(&mut command);
        let child = command.spawn();
        let mut child = child.with_context(|| format!("cannot run {}", binary.display()))?;
        let stderr = child.stderr.take().context("Envoy has no stderr")?;
        let is_serving = Arc::new(AtomicBool::new(false));
        let log = tokio::spawn(relay_log(stderr, is_serving.clone()));
        let admin = reqwest::Client::builder()
            .unix_socket(admin_socket)
            .tls_built_in_root_certs(false)
            .build()?;
        Ok(Self {
            child,
            admin: Admin(admin),
            is_serving,
            log,
        })
    }

    /// Waits until Envoy's listeners take requests.
    pub async fn started(&mut self) -> Result<()> {
        let live = async {
            while self.admin.call(Method::GET, "/ready").await.is_none() {
                sleep(ADMIN_POLL).await;
            }
        };
        tokio::select! {
            () = live => {
                self.is_serving.store(true, Ordering::Relaxed);
                Ok(())
            }
            _ = self.child.wait() => {
                let cause = self.exited().await;
                Err(anyhow!("{cause}; Warmpath is tested with Envoy 1.40, so set ENVOY_BIN to one with V8"))
            }
        }
    }

    /// Waits for an exit that nobody asked for, and explains it.
    pub async fn exited(&mut self) -> anyhow::Error {
        let status = self.child.wait().await;
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        match (&mut self.log).await.ok().flatten() {
            Some(last_error) => anyhow!("Envoy stopped ({status}): {last_error}"),
            None => anyhow!("Envoy stopped ({status})"),
        }
    }

    /// Stops taking connections, and waits for the requests in flight. The re-entry listener stays
    /// open, for their retries.
    pub async fn drain(&self) {
        let drain = "/drain_listeners?inboundonly&graceful";
        self.admin.call(Method::POST, drain).await;
        let query = format!("/stats?filter={UNFINISHED}");
        // Twice, for a connection that was accepted but whose request is still on its way.
        for _ in 0..2 {
            sleep(ADMIN_POLL).await;
            while let Some(stats) = self.admin.call(Method::GET, &query).await
                && stats.lines().any(|stat| !stat.ends_with(": 0"))
            {
                sleep(ADMIN_POLL).await;
            }
        }
    }

    pub async fn stop(mut self) {
        self.is_serving.store(false, Ordering::Relaxed);
        self.admin.call(Method::POST, "/quitquitquit").await;
        let exit = tokio::time::timeout(Duration::from_secs(2), self.child.wait());
        if exit.await.is_err() {
            let _ = self.child.kill().await;
        }
    }
}

impl Admin {
    /// The body of a successful answer.
    async fn call(&self, method: Method, path: &str) -> Option<String> {
        let request = self.0.request(method, format!("http://envoy{path}"));
        let response = request.timeout(Duration::from_secs(10)).send().await.ok()?;
        response.error_for_status().ok()?.text().await.ok()
    }
}

/// Copies Envoy's log to the shim's while Envoy serves. Before that, only its last error matters.
async fn relay_log(output: ChildStderr, is_serving: Arc<AtomicBool>) -> Option<String> {
    let mut lines = BufReader::new(output).split(b'\n');
    let mut last_error = None;
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        let (level, message) = line.split_once(' ').unwrap_or_default();
        if is_serving.load(Ordering::Relaxed) {
            tracing::warn!("Envoy: {message}");
        }
        if !matches!(level, "warning" | "") {
            last_error = Some(line.trim().chars().take(400).collect());
        }
    }
    last_error
}

#[cfg(target_os = "linux")]
#[expect(
    unsafe_code,
    reason = "the signal can only be asked for between fork and exec"
)]
fn die_with_parent(command: &mut Command) {
    use rustix::process::{Signal, set_parent_process_death_signal};
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

#[cfg(not(target_os = "linux"))]
fn die_with_parent(_: &mut Command) {}
