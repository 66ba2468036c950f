//! Child processes that die with their test, and show their output if it fails.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::{NamedTempFile, TempDir};

use super::eventually;

/// Found once, so that a first download shows up in no test's output.
pub(super) static ENVOY: LazyLock<PathBuf> = LazyLock::new(|| warmpath::locate_envoy().unwrap());

/// A test's directory, in which its commands run.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        // Not under TMPDIR, which may be too long for a socket's path.
        Self(tempfile::tempdir_in("/tmp").unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Replaces a file in one step, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let (draft, path) = (self.path("draft"), self.path(name));
        fs::write(&draft, content).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    pub fn warmpath(&self, arguments: &[&str]) -> Command {
        self.command(env!("CARGO_BIN_EXE_warmpath"), arguments)
    }

    /// A command that runs in this directory, and sees none of the user's Warmpath settings.
    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        // Proxies share the key that is made there, which must not be the user's real one.
        let state = format!(
            "/tmp/warmpath-tests-{}",
            rustix::process::geteuid().as_raw()
        );
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(&self.0)
            .env("TMPDIR", self.0.path())
            .env("XDG_STATE_HOME", state)
            .env("ENVOY_BIN", &*ENVOY);
        for name in [
            "LINK_TOKEN",
            "ADMIN_TOKEN",
            "BATCH_KEY",
            "CONTROLLER_TOKEN",
            "NODE",
            "ZONE",
        ] {
            command.env_remove(format!("WARMPATH_{name}"));
        }
        command
    }

    pub async fn run(&self, arguments: &[&str]) -> Outcome {
        Process::spawn(&mut self.warmpath(arguments)).exit().await
    }
}

pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// How a process ended.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_reading(command, Stdio::null())
    }

    pub fn spawn_reading(command: &mut Command, stdin: Stdio) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child = command
            .stdin(stdin)
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        Self {
            child,
            stdout,
            stderr,
        }
    }

    /// Everything that the process has printed.
    pub fn log(&self) -> String {
        read(&self.stdout) + &read(&self.stderr)
    }

    pub async fn logs(&mut self, text: &str) {
        eventually(&format!("`{text}` in the log"), async || {
            let has_exited = !self.is_running();
            let found = self.log().contains(text);
            assert!(found || !has_exited, "it exited without logging `{text}`");
            found
        })
        .await;
    }

    /// The address that follows `label` in the log.
    pub async fn logged_address(&mut self, label: &str) -> SocketAddr {
        self.logs(label).await;
        let log = self.log();
        let rest = log.split_once(label).unwrap().1;
        let address = rest.split([';', '/', '\n']).next().unwrap();
        address.parse().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once all of its threads have stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let child = WaitId::Pid(Pid::from_child(&self.child));
        waitid(child, WaitIdOptions::STOPPED).unwrap();
    }

    /// Blocks until it has ended.
    pub fn wait(&mut self) {
        self.child.wait().unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[cfg(feature = "system-tests")]
    pub fn resident_bytes(&self) -> usize {
        let pages = fs::read_to_string(format!("/proc/{}/statm", self.child.id())).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
    }

    /// The ids of its children.
    pub fn children(&self) -> Vec<u32> {
        let processes = fs::read_dir("/proc").unwrap().flatten();
        processes
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|id| Self::parent_of(*id) == Some(self.child.id()))
            .collect()
    }

    /// `None` once the process has ended, even if nobody has reaped it.
    pub fn parent_of(id: u32) -> Option<u32> {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        fields.next().filter(|state| *state != "Z")?;
        fields.next()?.parse().ok()
    }

    pub async fn exit(&mut self) -> Outcome {
        eventually("the process to exit", async || !self.is_running()).await;
        Outcome {
            code: self.child.wait().unwrap().code(),
            stdout: read(&self.stdout),
            stderr: read(&self.stderr),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- output of process {}\n{}", self.child.id(), self.log());
        }
    }
}

impl Outcome {
    /// Asserts exit code 0, with nothing but warnings, of which one holds `phrase`.
    #[track_caller]
    pub fn assert_warns_of(&self, phrase: &str) {
        assert_eq!(self.code, Some(0), "{self:?}");
        assert!(self.stderr.contains(phrase), "no `{phrase}` in {self:?}");
        let mut lines = self.stderr.lines();
        assert!(lines.all(|line| line.starts_with("warning: ")), "{self:?}");
    }

    /// Asserts exit code 2, and one line of error that holds each of `phrases`.
    #[track_caller]
    pub fn assert_stops_with(&self, phrases: &[&str]) {
        assert_eq!((self.code, &*self.stdout), (Some(2), ""), "{self:?}");
        assert_eq!(self.stderr.lines().count(), 1, "{self:?}");
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no `{phrase}` in {self:?}");
        }
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}
