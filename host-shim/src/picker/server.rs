//! Serves gRPC on one connection of a gateway. Its streams all stay on the worker's thread.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use axum::Router;
use http::header::CONTENT_TYPE;
use http::{Request, Response};
use http_body_util::Either;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tonic::Streaming;
use tonic::codec::{BufferSettings, EncodeBody};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic_prost::{ProstDecoder, ProstEncoder};
use tower::ServiceExt;

use super::driver::{Answers, Driver};
use super::messages::{ProcessingResponse, SERVICE};
use super::tls::Tls;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A gateway that has vanished must not keep its requests booked.
const PING_INTERVAL: Duration = Duration::from_secs(20);
/// The most that a gateway may send ahead on one stream.
const STREAM_WINDOW: u32 = 1 << 20;
/// Large, so that streams which are held back do not stop the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
const MAX_STREAMS: u32 = 100_000;

pub struct Connection {
    pub socket: std::net::TcpStream,
    pub tls: Option<Tls>,
    pub is_draining: watch::Receiver<bool>,
}

/// What the connections of one thread share.
pub struct Server {
    /// The driver of the newest configuration.
    pub driver: RefCell<Rc<Driver>>,
    pub health: Router,
}

type Body = Either<EncodeBody<ProstEncoder<ProcessingResponse>, Answers>, axum::body::Body>;

impl Server {
    pub async fn serve(self: Rc<Self>, connection: Connection) -> io::Result<()> {
        let socket = TcpStream::from_std(connection.socket)?;
        socket.set_nodelay(true)?;
        let Some(Tls(acceptor)) = connection.tls else {
            return self.serve_http2(socket, connection.is_draining).await;
        };
        let socket = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await?;
        let socket = socket.inspect_err(|error| {
            // A check of the port only connects and leaves.
            if error.kind() == io::ErrorKind::InvalidData {
                tracing::warn!(
                    "a gateway's TLS handshake failed ({error}); it must use TLS unless you pass --no-tls, \
                     and Envoy takes only RSA and ECDSA P-256 certificates"
                );
            }
        })?;
        self.serve_http2(socket, connection.is_draining).await
    }

    async fn serve_http2(
        self: Rc<Self>,
        socket: impl AsyncRead + AsyncWrite + Unpin + 'static,
        mut is_draining: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let service = hyper::service::service_fn(move |request| self.clone().answer(request));
        let mut connection = pin!(
            http2::Builder::new(OnThisThread)
                .timer(TokioTimer::new())
                .keep_alive_interval(PING_INTERVAL)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_concurrent_streams(MAX_STREAMS)
                // Many clients may leave at once, and the connection carries the others too.
                .max_pending_accept_reset_streams(MAX_STREAMS as usize)
                .max_local_error_reset_streams(None)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(socket), service)
        );
        tokio::select! {
            ended = &mut connection => return ended.map_err(io::Error::other),
            _ = is_draining.changed() => connection.as_mut().graceful_shutdown(),
        }
        connection.await.map_err(io::Error::other)
    }

    async fn answer(
        self: Rc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Infallible> {
        let method = request.uri().path().strip_prefix('/');
        if method.and_then(|method| method.strip_prefix(SERVICE)) != Some("/Process") {
            let response = self.health.clone().oneshot(request).await?;
            return Ok(response.map(Either::Right));
        }
        let (driver, buffers) = (self.driver.borrow().clone(), BufferSettings::default());
        let (decoder, limit) = (ProstDecoder::new(buffers), Some(driver.max_message_bytes));
        let messages = Streaming::new_request(decoder, request.into_body(), None, limit);
        let (encoder, answers) = (ProstEncoder::new(buffers), driver.process(messages));
        let body = EncodeBody::new_server(encoder, answers, None, Default::default(), None);
        let mut response = Response::new(Either::Left(body));
        (response.headers_mut()).insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        Ok(response)
    }
}

#[derive(Clone, Copy)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}
