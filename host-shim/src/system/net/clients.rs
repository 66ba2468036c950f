//! Clients of other servers, which all trust `ca_file` in place of the system's authorities.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo,
    TlsCertificates,
};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use warmpath_core::config::Redis;
use warmpath_core::config::gate::RedisAddress;

use crate::system::secret;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The authorities in a PEM file. Envoy reads the same file, so a flaw is named and not mended.
pub fn read_ca_file(path: &str) -> Result<Vec<u8>> {
    let pem = std::fs::read(path).with_context(|| format!("cannot read ca_file {path}"))?;
    let read = reqwest::Certificate::from_pem_bundle(&pem).map_or(0, |all| all.len());
    let begun = memchr::memmem::find_iter(&pem, "-----BEGIN CERTIFICATE-----").count();
    // Both would skip such a certificate in silence.
    ensure!(
        read == begun,
        "ca_file {path} has a certificate that cannot be read; save it with no byte-order mark, and each BEGIN and END on a line of its own"
    );
    ensure!(
        read > 0,
        "ca_file {path} holds no PEM certificate; it must be ASCII text, not DER or UTF-16"
    );
    Ok(pem)
}

/// A client that goes straight to `url`'s host, and trusts `ca_file` in place of the system's authorities.
pub fn http_client(url: &str, ca_file: Option<&str>) -> Result<reqwest::ClientBuilder> {
    let is_tls = url
        .get(..6)
        .is_some_and(|scheme| scheme.eq_ignore_ascii_case("https:"));
    let own = match ca_file.filter(|_| is_tls) {
        Some(path) => Some(reqwest::Certificate::from_pem_bundle(&read_ca_file(path)?)?),
        None => None,
    };
    let builder = reqwest::Client::builder()
        .no_proxy()
        // A redirect would take the credentials along.
        .redirect(reqwest::redirect::Policy::none())
        .tls_built_in_root_certs(is_tls && own.is_none());
    Ok(own
        .into_iter()
        .flatten()
        .fold(builder, reqwest::ClientBuilder::add_root_certificate))
}

/// A reply's body, cut off once it is longer than `limit`.
pub async fn read_body(mut response: reqwest::Response, limit: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() <= limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// It connects on first use.
pub fn grpc_channel(url: &str, ca_file: Option<&str>) -> Result<Channel> {
    let mut endpoint = Endpoint::from_shared(url.to_owned())?;
    if url.starts_with("https:") {
        endpoint = endpoint.tls_config(match ca_file {
            Some(path) => {
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_ca_file(path)?))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        })?;
    }
    Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_lazy())
}

/// `blocking` is how long the server may hold a call back on purpose.
pub async fn redis_connection(
    address: &RedisAddress,
    settings: &Redis,
    ca_file: Option<&str>,
    blocking: Duration,
) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(settings.timeout))
        .set_response_timeout(Some(settings.timeout + blocking));
    let client = redis_client(address, settings, ca_file)?;
    Ok(client
        .get_multiplexed_async_connection_with_config(&config)
        .await?)
}

/// Made for each connection, so that a rotated password takes effect.
fn redis_client(
    RedisAddress { host, port }: &RedisAddress,
    settings: &Redis,
    ca_file: Option<&str>,
) -> Result<Client> {
    let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
    if let Some(username) = &settings.username {
        login = login.set_username(username);
    }
    if let Some(password) = &settings.password {
        login = login.set_password(secret::read(password, "redis.password")?);
    }
    let (host, port) = (host.clone(), *port);
    if !settings.tls {
        return Ok(Client::open(
            (host, port)
                .into_connection_info()?
                .set_redis_settings(login),
        )?);
    }
    let address = ConnectionAddr::TcpTls {
        host,
        port,
        insecure: false,
        tls_params: None,
    };
    let certificates = TlsCertificates {
        client_tls: None,
        root_cert: ca_file.map(read_ca_file).transpose()?,
    };
    Ok(Client::build_with_tls(
        address.into_connection_info()?.set_redis_settings(login),
        certificates,
    )?)
}
