//! Tests that need system programs on `PATH`. `.ci/run` installs them.

mod batches;
mod browser;
mod chart;
mod cluster;
mod faults;
mod kubernetes;
mod llama;
mod manifests;
mod monitoring;
mod objectives;
mod page;
mod peers;
mod pods;
mod prometheus;
mod redis;

use std::net::SocketAddr;
use std::process::Command;

use tokio::net::TcpStream;

use crate::harness::{Authority, Port, Process, Scratch, eventually};

/// A program on a port of its own, which a test may kill and start again.
struct Service {
    address: SocketAddr,
    scratch: Scratch,
    command: Option<Command>,
    process: Option<Process>,
    _port: Port,
}

impl Service {
    /// Its directory has `ca.pem`, and `cert.pem` and `key.pem` for its address.
    fn prepare() -> Self {
        let (scratch, authority) = (Scratch::new(), Authority::new("services"));
        let (certificate, key) = authority.issue("127.0.0.1");
        scratch.write("ca.pem", authority.0.pem());
        scratch.write("cert.pem", certificate.pem());
        scratch.write("key.pem", key.serialize_pem());
        let port = Port::for_server();
        Self {
            address: port.address,
            scratch,
            command: None,
            process: None,
            _port: port,
        }
    }

    async fn run(mut self, program: &str, arguments: &str) -> Self {
        let mut command = Command::new(program);
        command
            .current_dir(self.scratch.path(""))
            .args(arguments.split_whitespace());
        self.command = Some(command);
        self.restart().await;
        self
    }

    fn kill(&mut self) {
        self.process = None;
    }

    async fn restart(&mut self) {
        self.process = Some(Process::spawn(self.command.as_mut().unwrap()));
        eventually("the service to listen", async || {
            TcpStream::connect(self.address).await.is_ok()
        })
        .await;
    }

    fn signal(&self, signal: rustix::process::Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }
}
