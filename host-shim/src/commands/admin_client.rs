//! The client of a running shim's admin API.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::Method;
use reqwest::{RequestBuilder, Response};
use serde_json::Value;

use super::flags::DEFAULT_ADMIN_PORT;
use crate::shim::ADMIN_TOKEN_VARIABLE;
use crate::system::users::TrustedUsers;
use crate::system::{net, secret};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct AdminClient {
    /// The router's admin address. If the router has an admin token, put the token in
    /// WARMPATH_ADMIN_TOKEN [default: 127.0.0.1:9190]
    #[arg(long, value_name = "HOST:PORT", value_parser = net::parse_address)]
    admin: Option<SocketAddr>,
}

impl AdminClient {
    /// For a call that holds no prompt.
    pub fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        // Root may operate the shims of service users, and without a token it sends nothing secret.
        if rustix::process::geteuid().is_root() && secret::optional(ADMIN_TOKEN_VARIABLE).is_none()
        {
            return self.anonymous(method, path);
        }
        self.private_request(method, path)
    }

    /// For a call that holds a token or a prompt.
    pub fn private_request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        if self.admin.is_none() {
            require_own_listener(self.address(), &TrustedUsers::of_this_process())?;
        }
        let request = self.anonymous(method, path)?;
        Ok(match secret::optional(ADMIN_TOKEN_VARIABLE) {
            Some(token) => request.bearer_auth(token),
            None => request,
        })
    }

    /// For a route that needs no token, and is sent nothing private.
    pub fn anonymous(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let mut address = self.address();
        // A wildcard address reaches loopback, and the shim checks that the Host header says so.
        if address.ip().is_unspecified() {
            address.set_ip(match address {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        let url = format!("http://{address}{path}");
        Ok(net::http_client(&url, None)?.build()?.request(method, url))
    }

    fn address(&self) -> SocketAddr {
        let default = (Ipv4Addr::LOCALHOST, DEFAULT_ADMIN_PORT);
        self.admin.unwrap_or(default.into())
    }

    /// Sends `request`, and returns the response if its status is a success, or else the shim's
    /// error.
    pub async fn open(&self, request: RequestBuilder) -> Result<Response> {
        let response = tokio::time::timeout(CALL_TIMEOUT, request.send()).await;
        let Ok(Ok(response)) = response else {
            return Err(self.no_shim());
        };
        if response.status().is_success() {
            return Ok(response);
        }
        let status = response.status();
        let reply: Value = response.json().await.unwrap_or_default();
        match reply["error"]["message"].as_str() {
            Some(message) => bail!("{message}"),
            None => Err(anyhow!("the server there answers {status}")).context(self.no_shim()),
        }
    }

    pub async fn call(&self, request: RequestBuilder) -> Result<Value> {
        let response = self.open(request.timeout(CALL_TIMEOUT)).await?;
        response.json().await.map_err(|_| self.no_shim())
    }

    /// The error for a server that does not answer, or does not answer as a shim would.
    pub fn no_shim(&self) -> anyhow::Error {
        anyhow!(
            "no shim answers on {}; name its address with --admin",
            self.address()
        )
    }
}

/// A shim that finds the default port taken uses another, so any user may be listening on this one.
fn require_own_listener(address: SocketAddr, trusted: &TrustedUsers) -> Result<()> {
    let advice = "name your shim's address with --admin, even if it is this one";
    match net::listening_user(address) {
        Ok(Some(user)) if trusted.includes(user) => Ok(()),
        Ok(Some(user)) => bail!("another user ({user}) listens on {address}; {advice}"),
        Ok(None) => bail!("no shim answers on {address}; name its address with --admin"),
        Err(error) => bail!("the system hides who listens on {address} ({error}); {advice}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_private_goes_to_another_users_listener() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let own = rustix::process::geteuid().as_raw();
        require_own_listener(address, &TrustedUsers(vec![own])).unwrap();
        let refused = require_own_listener(address, &TrustedUsers(vec![own + 1])).unwrap_err();
        assert!(refused.to_string().starts_with("another user"), "{refused}");
    }
}
