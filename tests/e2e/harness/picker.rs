//! `warmpath picker`, and an Envoy whose ext_proc filter calls it.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::Value;
use tokio::net::TcpStream;
use warmpath_core::config::parse_document;

use super::process::ENVOY;
use super::{ANY_PORT, Admin, Client, Port, Process, Scratch, eventually};

const SHIPPED_YAML: &str = include_str!("../../../envoy/gateways/picker.yaml");

pub struct Picker {
    pub address: SocketAddr,
    pub health: SocketAddr,
    pub admin: Admin,
    pub process: Process,
    pub scratch: Scratch,
}

pub struct Gateway {
    pub client: Client,
    _envoy: Process,
    _port: Port,
}

/// The parts of Envoy's bootstrap that gateways set differently.
pub struct Parts<'a> {
    pub ext_proc: &'a mut Value,
    /// The filters before ext_proc.
    pub filters: &'a mut Vec<Value>,
    pub route: &'a mut Value,
    pub replicas: &'a mut Value,
}

impl Picker {
    /// Runs `document` on two workers, and returns once it is ready.
    pub async fn start(document: Value) -> Self {
        Self::start_with(document, &[]).await
    }

    pub async fn start_with(mut document: Value, flags: &[&str]) -> Self {
        super::fit_for_tests(&mut document);
        let scratch = Scratch::new();
        let config = scratch.write("warmpath.json", document.to_string());
        let mut command = scratch.warmpath(&["picker", "--config", &config, "--workers", "2"]);
        for flag in ["--listen", "--health-listen", "--admin"] {
            command.args([flag, ANY_PORT]);
        }
        Self::listening(Process::spawn(command.args(flags)), scratch).await
    }

    /// Waits for the line that names the process's addresses, and until it is ready.
    pub async fn listening(mut process: Process, scratch: Scratch) -> Self {
        let picker = Self {
            admin: Admin::new(process.logged_address("admin on http://").await),
            address: process.logged_address("picker on ").await,
            health: process.logged_address("health on ").await,
            process,
            scratch,
        };
        picker.admin.ready().await;
        picker
    }

    pub fn edit(&self, mut document: Value) {
        super::fit_for_tests(&mut document);
        self.scratch.write("warmpath.json", document.to_string());
    }

    /// An Envoy on the shipped configuration.
    pub async fn gateway(&self) -> Gateway {
        self.gateway_with(|_| {}).await
    }

    pub async fn gateway_with(&self, adjust: impl FnOnce(Parts)) -> Gateway {
        let port = Port::reserve();
        let yaml = SHIPPED_YAML
            .replace(
                "port_value: 8080",
                &format!("port_value: {}", port.address.port()),
            )
            .replace(
                "port_value: 9002",
                &format!("port_value: {}", self.address.port()),
            );
        let mut bootstrap = parse_document(yaml.as_bytes()).unwrap();
        let mut replicas = bootstrap["static_resources"]["clusters"][0].take();
        let listener = &mut bootstrap["static_resources"]["listeners"][0];
        let manager = &mut listener["filter_chains"][0]["filters"][0]["typed_config"];
        let (mut own, mut filters) = (manager["http_filters"].take(), Vec::new());
        adjust(Parts {
            ext_proc: &mut own[0]["typed_config"],
            filters: &mut filters,
            route: &mut manager["route_config"]["virtual_hosts"][0]["routes"][0]["route"],
            replicas: &mut replicas,
        });
        filters.append(own.as_array_mut().unwrap());
        manager["http_filters"] = filters.into();
        bootstrap["static_resources"]["clusters"][0] = replicas;

        let name = format!("envoy-{}.json", port.address.port());
        let path = self.scratch.write(&name, bootstrap.to_string());
        let flags = ["--concurrency", "2", "--disable-hot-restart", "-c", &path];
        let mut envoy = Process::spawn(Command::new(&*ENVOY).args(flags));
        eventually("Envoy to listen", async || {
            assert!(envoy.is_running(), "Envoy stopped");
            TcpStream::connect(port.address).await.is_ok()
        })
        .await;
        Gateway {
            client: Client::new(port.address),
            _envoy: envoy,
            _port: port,
        }
    }
}
