//! Who may change things: whoever has the token or, if none is set, the operator on this machine.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use axum::serve::IncomingStream;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::api::{Error, Result};
use crate::system::users::TrustedUsers;
use crate::system::{net, secret};

pub const TOKEN_VARIABLE: &str = "WARMPATH_ADMIN_TOKEN";
/// A browser sends one of these with whatever a page asks of a loopback name.
const BROWSER_HEADERS: [&str; 2] = ["origin", "sec-fetch-site"];
/// A proxy that the operator runs would lend its user to all of its callers.
const PROXY_HEADERS: [&str; 5] = [
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-proto",
    "x-real-ip",
];

pub struct Guard {
    token: Option<String>,
    is_on_loopback: bool,
    operator: TrustedUsers,
}

/// The two ends of a connection.
#[derive(Clone, Copy)]
pub struct Connection {
    caller: SocketAddr,
    server: Option<SocketAddr>,
}

impl Connected<IncomingStream<'_, TcpListener>> for Connection {
    fn connect_info(stream: IncomingStream<'_, TcpListener>) -> Self {
        Self {
            caller: *stream.remote_addr(),
            server: stream.io().local_addr().ok(),
        }
    }
}

impl Guard {
    pub fn new(listener: &TcpListener) -> Arc<Self> {
        let address = listener.local_addr();
        Arc::new(Self {
            token: secret::optional(TOKEN_VARIABLE),
            is_on_loopback: address.is_ok_and(|address| address.ip().is_loopback()),
            operator: TrustedUsers::of_this_process(),
        })
    }

    fn has_token(&self, headers: &HeaderMap) -> bool {
        let given = headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        given
            .zip(self.token.as_ref())
            .is_some_and(|((_, given), token)| given.as_bytes().ct_eq(token.as_bytes()).into())
    }

    /// `cause` is why a caller will not do without a token.
    fn refuse(&self, cause: &str) -> Error {
        match self.token {
            Some(_) => Error::new(
                StatusCode::UNAUTHORIZED,
                "invalid_token",
                format!("Send the shim's {TOKEN_VARIABLE} as `Authorization: Bearer TOKEN`."),
            ),
            None => Error::new(
                StatusCode::FORBIDDEN,
                "token_required",
                format!("{cause}; start the shim with a token in {TOKEN_VARIABLE}."),
            ),
        }
    }

    fn require_operator(&self, connection: Connection, headers: &HeaderMap) -> Result<()> {
        require_loopback_name(headers)?;
        if PROXY_HEADERS.iter().any(|name| headers.contains_key(*name)) {
            return Err(self.refuse("This route is closed to calls through a proxy"));
        }
        let server = connection.server.filter(|_| {
            let caller = connection.caller.ip();
            caller.to_canonical().is_loopback()
        });
        match server.map_or(Ok(None), |it| net::calling_user(connection.caller, it)) {
            Ok(Some(user)) if self.operator.includes(user) => Ok(()),
            Ok(_) => Err(self.refuse(
                "This route is open only to the shim's own user and to root, on its machine",
            )),
            Err(error) => Err(self.refuse(&format!("The system hides who is calling ({error})"))),
        }
    }
}

/// A web page can point a name of its own at loopback, and the browser then lets it do anything
/// there, with none of [`BROWSER_HEADERS`].
fn require_loopback_name(headers: &HeaderMap) -> Result<()> {
    let is_loopback = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    // No browser leaves the header out.
    match headers.get(header::HOST).map(|host| host.as_bytes()) {
        Some(host) if !Authority::try_from(host).is_ok_and(is_loopback) => Err(Error::new(
            StatusCode::FORBIDDEN,
            "host_not_allowed",
            "Call this route as localhost or by a loopback address, or with the admin token.",
        )),
        _ => Ok(()),
    }
}

/// For what any program may read, but no web page of another site.
pub async fn check_read(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    if guard.is_on_loopback && !guard.has_token(request.headers()) {
        require_loopback_name(request.headers())?;
    }
    Ok(next.run(request).await)
}

/// For what the operator's browser must be able to read, but the proxy's clients must not.
pub async fn check_private_read(
    State(guard): State<Arc<Guard>>,
    ConnectInfo(connection): ConnectInfo<Connection>,
    request: Request,
    next: Next,
) -> Result<Response> {
    if !guard.has_token(request.headers()) {
        guard.require_operator(connection, request.headers())?;
    }
    Ok(next.run(request).await)
}

pub async fn check_change(
    State(guard): State<Arc<Guard>>,
    ConnectInfo(connection): ConnectInfo<Connection>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let headers = request.headers();
    if !guard.has_token(headers) {
        if guard.token.is_some() || !guard.is_on_loopback {
            return Err(guard.refuse("The admin address is not loopback, so this route is closed"));
        }
        if BROWSER_HEADERS.iter().any(|it| headers.contains_key(*it)) {
            return Err(guard.refuse("A browser may not change anything"));
        }
        guard.require_operator(connection, headers)?;
    }
    Ok(next.run(request).await)
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::routing::get;
    use axum::{Router, middleware};
    use tower::ServiceExt;

    use super::*;

    /// What a change and a private read are answered, with the token `given`.
    async fn statuses(token: Option<&str>, operator: u32, connection: Connection) -> Vec<u16> {
        let guard = Arc::new(Guard {
            token: token.map(Into::into),
            is_on_loopback: true,
            operator: TrustedUsers(vec![operator]),
        });
        let change = middleware::from_fn_with_state(guard.clone(), check_change);
        let read = middleware::from_fn_with_state(guard, check_private_read);
        let routes = Router::new()
            .route("/change", get(()).route_layer(change))
            .route("/read", get(()).route_layer(read));
        let mut statuses = Vec::new();
        for path in ["/change", "/read"] {
            let request = Request::get(path).header(header::AUTHORIZATION, "Bearer given");
            let request = request.extension(ConnectInfo(connection));
            let response = routes.clone().oneshot(request.body(Body::empty()).unwrap());
            statuses.push(response.await.unwrap().status().as_u16());
        }
        statuses
    }

    #[tokio::test]
    async fn another_user_of_the_machine_and_a_caller_from_elsewhere_need_the_token() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().ok();
        let stream = std::net::TcpStream::connect(server.unwrap()).unwrap();
        let callers = [stream.local_addr().unwrap(), ([192, 0, 2, 1], 1).into()];
        let [local, remote] = callers.map(|caller| Connection { caller, server });
        let own = rustix::process::geteuid().as_raw();
        for (token, operator, connection, expected) in [
            (None, own, local, [200, 200]),
            (None, own + 1, local, [403, 403]),
            (None, own, remote, [403, 403]),
            (Some("other"), own, local, [401, 200]),
            (Some("other"), own + 1, local, [401, 401]),
            (Some("other"), own, remote, [401, 401]),
            (Some("given"), own + 1, local, [200, 200]),
            (Some("given"), own, remote, [200, 200]),
        ] {
            let found = statuses(token, operator, connection).await;
            assert_eq!(found, expected, "{token:?} {operator}");
        }
    }
}
