//! A running Envoy with its shim.

use std::process::Command;

use serde_json::Value;
use warmpath_core::config::parse_document;

use super::own_envoy::Shim;
use super::shared_envoy::SharedEnvoy;
use super::{ANY_PORT, Admin, Client, Deployment, Port, Process, Scratch};

pub struct Proxy {
    pub client: Client,
    pub admin: Admin,
    /// `warmpath shim`, or `warmpath up`.
    pub process: Process,
    pub scratch: Scratch,
    borrowed: Option<(SharedEnvoy, [Port; 2])>,
}

impl Proxy {
    /// Runs `document` on two workers of a shared Envoy, and returns once it is ready.
    pub async fn start(document: Value) -> Self {
        Self::with_workers(document, 2).await
    }

    pub async fn with_workers(document: Value, workers: u32) -> Self {
        Self::start_with(document, workers, &[]).await
    }

    /// `variables` are set for the shim.
    pub async fn start_with(document: Value, workers: u32, variables: &[(&str, &str)]) -> Self {
        let envoy = SharedEnvoy::borrow(workers).await;
        let mut deployment = Deployment::without_module();
        deployment.link = envoy.link();
        let module = envoy.module();
        let yaml = deployment.yaml_with(document, &["--wasm", &module]).await;
        let Shim { admin, process } = deployment
            .shim_with(|shim| shim.envs(variables.iter().copied()))
            .await;
        envoy.serve(&parse_document(yaml.as_bytes()).unwrap()).await;
        // Envoy's main thread runs a filter too.
        admin
            .state_shows("every filter", |state| state["filters"] == workers + 1)
            .await;
        admin.ready().await;
        Self {
            client: deployment.client,
            admin,
            process,
            scratch: deployment.scratch,
            borrowed: Some((envoy, [deployment.listen, deployment.reentry])),
        }
    }

    /// Runs `warmpath up` with two workers. That takes seconds longer, for an Envoy of its own.
    pub async fn up(document: Value) -> Self {
        Self::up_with(document, |command| command.args(["--workers", "2"])).await
    }

    pub async fn up_with(
        mut document: Value,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Self {
        super::fit_for_tests(&mut document);
        let scratch = Scratch::new();
        let config = scratch.write("warmpath.json", document.to_string());
        let mut command = scratch.warmpath(&["up", "--config", &config]);
        command.args(["--listen", ANY_PORT, "--admin", ANY_PORT]);
        let up = Self::listening(Process::spawn(adjust(&mut command)), scratch).await;
        up.admin.ready().await;
        up
    }

    /// Replaces the document in the file that `warmpath up` watches.
    pub fn edit(&self, mut document: Value) {
        assert!(self.borrowed.is_none(), "start it with `Proxy::up`");
        super::fit_for_tests(&mut document);
        self.scratch.write("warmpath.json", document.to_string());
    }

    /// A client of the listener that retries go to.
    pub fn reentry(&self) -> Client {
        let borrowed = self.borrowed.as_ref();
        let (_, [_, reentry]) = borrowed.expect("start it with `Proxy::start`");
        Client::new(reentry.address)
    }

    /// A command that calls this proxy's shim.
    pub fn command(&self, arguments: &[&str]) -> Process {
        let admin = self.admin.client.address.to_string();
        Process::spawn(self.scratch.warmpath(arguments).args(["--admin", &admin]))
    }

    /// Waits for the line that names the process's addresses.
    pub async fn listening(mut process: Process, scratch: Scratch) -> Self {
        Self {
            admin: Admin::new(process.logged_address("admin on http://").await),
            client: Client::new(process.logged_address("listening on http://").await),
            process,
            scratch,
            borrowed: None,
        }
    }
}
