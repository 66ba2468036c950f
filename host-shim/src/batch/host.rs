//! The shim, as batch jobs see it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use axum::body::Bytes;
use http::{Request, Response};
use tokio::sync::OnceCell;
use warmpath_batch::{Host, Progress, SendError, TenantError};
use warmpath_control::BatchJob;
use warmpath_control::problems::Part;
use warmpath_core::model::TENANT_NAME;
use warmpath_core::{Headers, Time};

use crate::peers::Key;
use crate::shim::{ShimHandle, now};
use crate::system::net;

/// Below the time after which gateways close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct ShimHost {
    shim: ShimHandle,
    key: Key,
    url: String,
    /// Made on first use, since it needs the configuration's `ca_file`.
    client: OnceCell<reqwest::Client>,
}

impl ShimHost {
    pub fn new(shim: ShimHandle, key: Key, url: &str) -> Self {
        Self {
            shim,
            key,
            url: url.into(),
            client: OnceCell::new(),
        }
    }

    async fn new_client(&self) -> Result<reqwest::Client> {
        let ca_file = self
            .shim
            .read(|control| control.ca_file().map(String::from));
        let client = net::http_client(&self.url, ca_file.as_deref())?
            .connect_timeout(net::CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            // One HTTP/2 connection would limit the open lines, and put them all on one worker.
            .http1_only();
        Ok(client.build()?)
    }
}

#[async_trait]
impl Host for ShimHost {
    fn now(&self) -> Time {
        now()
    }

    fn replicas(&self) -> usize {
        self.shim
            .read(|control| control.pools().map(|pool| pool.replicas().count()).sum())
    }

    fn tenant(&self, headers: Headers<'_>) -> Result<BTreeMap<String, String>, TenantError> {
        let config = self.shim.read(|control| control.config().cloned());
        let config = config.ok_or(TenantError::NotConfigured)?;
        let mut labels = config.tenant_headers(headers);
        if let Some(tenants) = &config.tenants {
            let tenant = tenants.identify(headers).or(Err(TenantError::Unknown))?;
            labels.insert(TENANT_NAME.into(), tenant.name.clone());
        }
        Ok(labels)
    }

    fn set_progress(&self, id: &str, progress: Option<Progress>) {
        let job = progress.map(|it| BatchJob {
            model: it.model,
            total: it.total,
            completed: it.completed,
            failed: it.failed,
            expires_at: it.expires_at,
        });
        self.shim.update(|control| match job {
            Some(job) => drop(control.batch_jobs.insert(id.into(), job)),
            None => drop(control.batch_jobs.remove(id)),
        });
    }

    async fn send(
        &self,
        request: Request<Bytes>,
        limit: usize,
    ) -> Result<Response<Bytes>, SendError> {
        let unreachable = |error: anyhow::Error| SendError::Unreachable(format!("{error:#}"));
        let client = self.client.get_or_try_init(|| self.new_client()).await;
        let (head, body) = request.into_parts();
        let url = format!("{}{}", self.url, head.uri);
        let request = client.map_err(unreachable)?.request(head.method, url);
        let sent = request.headers(head.headers).body(body).send().await;
        let mut reply = sent.map_err(|error| match error.is_connect() {
            true => unreachable(error.into()),
            false => SendError::Broken,
        })?;
        let mut response = Response::new(Bytes::new());
        *response.status_mut() = reply.status();
        *response.headers_mut() = std::mem::take(reply.headers_mut());
        let body = net::read_body(reply, limit).await;
        *response.body_mut() = body.or(Err(SendError::Broken))?.into();
        Ok(response)
    }

    fn keyed_hash(&self, input: &[u8]) -> [u8; 16] {
        self.key.hash(input)
    }

    fn encrypt(&self, name: &str, bytes: Vec<u8>) -> Vec<u8> {
        self.key.encrypt(name, bytes)
    }

    fn decrypt(&self, name: &str, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        self.key.decrypt(name, &mut bytes).map(Vec::from)
    }

    fn set_problem(&self, problem: Option<String>) {
        self.shim
            .update(|control| control.problems.set(Part::Batch, problem));
    }
}
