//! HTTP, gRPC and Redis clients. With a `ca_file`, each trusts it instead of the system's
//! authorities.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::uri::PathAndQuery;
use prost::Message;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};
use tonic::Status;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use warmpath_core::config::Redis;
use warmpath_core::config::gate::RedisAddress;

use crate::system::secret;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Reads a PEM file of certificate authorities. Envoy reads the same file, so a flaw in it is
/// reported and not worked around.
pub fn read_ca_file(path: &str) -> Result<Vec<u8>> {
    let pem = std::fs::read(path).with_context(|| format!("cannot read ca_file {path}"))?;
    let read = reqwest::Certificate::from_pem_bundle(&pem).map_or(0, |all| all.len());
    let begun = memchr::memmem::find_iter(&pem, "-----BEGIN CERTIFICATE-----").count();
    // Envoy and rustls would both silently skip such a certificate.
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

/// A client for `url` that uses no HTTP proxy and follows no redirect.
pub fn http_client(url: &str, ca_file: Option<&str>) -> Result<reqwest::ClientBuilder> {
    let is_tls = url.to_ascii_lowercase().starts_with("https:");
    let mut builder = reqwest::Client::builder()
        .no_proxy()
        // A redirect would take the credentials along.
        .redirect(reqwest::redirect::Policy::none())
        .tls_built_in_root_certs(is_tls && ca_file.is_none());
    if let Some(path) = ca_file.filter(|_| is_tls) {
        for certificate in reqwest::Certificate::from_pem_bundle(&read_ca_file(path)?)? {
            builder = builder.add_root_certificate(certificate);
        }
    }
    Ok(builder)
}

/// A reply's body, or an error if it is longer than `limit`.
pub async fn read_whole_body(response: reqwest::Response, limit: usize) -> Result<Vec<u8>> {
    let body = read_body(response, limit).await?;
    ensure!(
        body.len() <= limit,
        "the answer is over {} MiB",
        limit >> 20
    );
    Ok(body)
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

/// A channel that connects on first use.
pub fn grpc_channel(url: &str, ca_file: Option<&str>) -> Result<Channel> {
    let mut endpoint = Endpoint::from_shared(url.to_owned())?;
    if url.starts_with("https:") {
        let tls = ClientTlsConfig::new();
        endpoint = endpoint.tls_config(match ca_file {
            Some(path) => tls.ca_certificate(Certificate::from_pem(read_ca_file(path)?)),
            None => tls.with_native_roots(),
        })?;
    }
    Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_lazy())
}

/// Calls a unary gRPC method.
pub async fn grpc_call<In: Message + 'static, Out: Message + Default + 'static>(
    channel: &Channel,
    method: &'static str,
    request: tonic::Request<In>,
) -> Result<Out, Status> {
    let mut client = tonic::client::Grpc::new(channel.clone());
    let ready = client.ready().await;
    ready.map_err(|error| Status::unavailable(error.to_string()))?;
    let (path, codec) = (
        PathAndQuery::from_static(method),
        tonic_prost::ProstCodec::default(),
    );
    Ok(client.unary(request, path, codec).await?.into_inner())
}

/// `blocking` is how long the server may hold back an answer on purpose. The password is read for
/// each connection, so that a rotated one takes effect.
pub async fn redis_connection(
    address: &RedisAddress,
    settings: &Redis,
    ca_file: Option<&str>,
    blocking: Duration,
) -> Result<MultiplexedConnection> {
    let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
    if let Some(username) = &settings.username {
        login = login.set_username(username);
    }
    if let Some(password) = &settings.password {
        login = login.set_password(secret::read(password, "redis.password")?);
    }
    let (host, port) = (address.host.clone(), address.port);
    let client = if settings.tls {
        let address = ConnectionAddr::TcpTls {
            host,
            port,
            insecure: false,
            tls_params: None,
        };
        let certificates = redis::TlsCertificates {
            client_tls: None,
            root_cert: ca_file.map(read_ca_file).transpose()?,
        };
        let info = address.into_connection_info()?.set_redis_settings(login);
        redis::Client::build_with_tls(info, certificates)?
    } else {
        let info = (host, port).into_connection_info()?;
        redis::Client::open(info.set_redis_settings(login))?
    };
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(settings.timeout))
        .set_response_timeout(Some(settings.timeout + blocking));
    let connection = client.get_multiplexed_async_connection_with_config(&config);
    Ok(connection.await?)
}
