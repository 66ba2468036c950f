//! Who may change things: whoever has the token, or any local program if none is set.

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::error::{Error, Result};

pub const TOKEN_VARIABLE: &str = "WARMPATH_ADMIN_TOKEN";

#[derive(Clone)]
pub enum Guard {
    Token(String),
    Loopback,
    Shut,
}

impl Guard {
    pub fn new(listener: &TcpListener) -> Self {
        match std::env::var(TOKEN_VARIABLE).unwrap_or_default().trim() {
            "" if listener
                .local_addr()
                .is_ok_and(|address| address.ip().is_loopback()) =>
            {
                Self::Loopback
            }
            "" => Self::Shut,
            token => Self::Token(token.into()),
        }
    }
}

pub async fn check(State(guard): State<Guard>, request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    let forbidden = |cause: &str| {
        Err(Error::new(
            StatusCode::FORBIDDEN,
            "token_required",
            format!("{cause}; start the shim with a token in {TOKEN_VARIABLE}."),
        ))
    };
    match guard {
        Guard::Token(token) => {
            let given = headers
                .get(header::AUTHORIZATION)
                .and_then(|value| value.to_str().ok()?.split_once(' '));
            let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
            if !given.is_some_and(|(_, given)| given.as_bytes().ct_eq(token.as_bytes()).into()) {
                let message =
                    format!("Send the shim's {TOKEN_VARIABLE} as `Authorization: Bearer TOKEN`.");
                return Err(Error::new(
                    StatusCode::UNAUTHORIZED,
                    "invalid_token",
                    message,
                ));
            }
        }
        // Any page in the operator's browser can call a loopback address.
        Guard::Loopback
            if headers.contains_key(header::ORIGIN) || headers.contains_key("sec-fetch-site") =>
        {
            return forbidden("A browser may not change anything");
        }
        Guard::Loopback => {}
        Guard::Shut => {
            return forbidden("The admin address is not loopback, so it changes nothing");
        }
    }
    Ok(next.run(request).await)
}
