//! Where Envoy reaches the shim: a private Unix socket, or TCP with a token.
//!
//! Whoever speaks on it chooses the replicas and names the secrets that are sent to them.

use std::fs::{self, DirBuilder, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use anyhow::{Context, Result, bail, ensure};
use axum::Router;
use axum::extract::Request;
use axum::middleware::{self, Next};
use axum::serve::ListenerExt;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, UnixListener, UnixSocket};

use crate::system::users::{self, TrustedUsers};
use crate::system::{net, secret};

/// In the working directory, like the module. Any fixed path that needs no root to make would be
/// open to whichever user came first.
const DEFAULT_LINK: &str = "warmpath.sock";
const SET_GROUP_ID: u32 = 0o2000;
/// Holds the token, for the shim and for Envoy.
pub const LINK_TOKEN_VARIABLE: &str = "WARMPATH_LINK_TOKEN";
const TOKEN_HEADER: &str = "x-warmpath-link-token";

#[derive(Clone, Debug)]
pub enum LinkAddress {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl Default for LinkAddress {
    fn default() -> Self {
        Self::Unix(DEFAULT_LINK.into())
    }
}

impl FromStr for LinkAddress {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains('/') {
            return Ok(Self::Unix(std::path::absolute(text)?));
        }
        net::parse_address(text)
            .map(Self::Tcp)
            .context("give a socket's path, or HOST:PORT")
    }
}

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

pub enum LinkSocket {
    Unix(UnixListener),
    Tcp {
        listener: TcpListener,
        token: String,
    },
}

impl LinkSocket {
    pub fn bind(address: &LinkAddress) -> Result<Self> {
        match address {
            LinkAddress::Unix(path) => bind_unix(path)
                .map(Self::Unix)
                .with_context(|| format!("cannot listen on {address}; choose another --link")),
            LinkAddress::Tcp(address) => {
                let token = secret::optional(LINK_TOKEN_VARIABLE).with_context(|| {
                    format!("a TCP link needs a token; set {LINK_TOKEN_VARIABLE} for both the shim and Envoy")
                })?;
                Ok(Self::Tcp {
                    listener: net::listen(*address, "--link")?,
                    token,
                })
            }
        }
    }

    pub async fn serve(self, routes: Router) {
        // `serve` retries failed accepts and never returns.
        let _ = match self {
            Self::Unix(listener) => axum::serve(listener, routes).await,
            Self::Tcp { listener, token } => {
                let guard = middleware::from_fn(move |request: Request, next: Next| {
                    let given = request
                        .headers()
                        .get(TOKEN_HEADER)
                        .map(|value| value.as_bytes());
                    let is_trusted = bool::from(given.unwrap_or_default().ct_eq(token.as_bytes()));
                    async move {
                        if is_trusted {
                            next.run(request).await
                        } else {
                            reject_token().await
                        }
                    }
                });
                let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
                axum::serve(listener, routes.layer(guard)).await
            }
        };
    }
}

async fn reject_token() -> axum::response::Response {
    tracing::warn!(
        "a caller on the link has the wrong token; give Envoy the shim's {LINK_TOKEN_VARIABLE}"
    );
    // Callers retry at once, so the pause keeps the log readable.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    tonic::Status::unauthenticated("wrong link token").into_http()
}

fn bind_unix(path: &Path) -> Result<UnixListener> {
    let whole = std::path::absolute(path)?;
    let directory = whole.parent().context("it names no file")?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o750)
        .create(directory)?;
    let operator = TrustedUsers::of_this_process();
    operator.require_control_of(directory)?;
    if users::is_shared(directory)? {
        let risk = format!(
            "any user could make a socket in {} ahead of the shim",
            directory.display()
        );
        ensure!(path != Path::new(DEFAULT_LINK), risk);
        tracing::warn!("{risk}; give --link a directory of its own");
    }

    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => bail!("it exists and is not a socket"),
        Ok(found) if !operator.includes(found.uid()) => bail!("another user has made it"),
        Ok(_) if std::os::unix::net::UnixStream::connect(path).is_ok() => {
            bail!("another shim is using it")
        }
        // An earlier shim left it behind.
        Ok(_) => fs::remove_file(path)?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error.into()),
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    // The shim's own group may hold every user. One that the directory hands down was chosen, for
    // an Envoy that runs as another user.
    let mode = match fs::metadata(directory)?.mode() & SET_GROUP_ID {
        0 => 0o600,
        _ => 0o660,
    };
    // Before it listens, so that nobody connects under the umask's mode.
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(socket.listen(1024)?)
}
