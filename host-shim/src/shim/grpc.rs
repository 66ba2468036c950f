//! A bidirectional gRPC method as a plain async function, with no generated code.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::routing::post;
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::server::Grpc;
use tonic::{Response, Status, Streaming};
use tonic_prost::ProstCodec;

use super::shared::Shared;

/// A filter's hello holds a configuration of up to 4 MiB, and a membership.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The replies of one stream, which ends when this is dropped.
pub type Outbox<T> = mpsc::Sender<Result<T, Status>>;

/// Runs `serve` in a task of its own for each stream that is opened at `path`.
pub fn route<In, Out, Served>(
    path: &str,
    shared: &Arc<Shared>,
    serve: fn(Arc<Shared>, Streaming<In>, Outbox<Out>) -> Served,
) -> Router
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    Served: Future<Output = ()> + Send + 'static,
{
    let shared = shared.clone();
    let open = tower::service_fn(move |request: tonic::Request<Streaming<In>>| {
        let (outbox, replies) = mpsc::channel(4);
        tokio::spawn(serve(shared.clone(), request.into_inner(), outbox));
        std::future::ready(Ok(Response::new(ReceiverStream::new(replies))))
    });
    let handler = |request: Request| async move {
        let codec = ProstCodec::<Out, In>::default();
        Grpc::new(codec)
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
            .streaming(open, request)
            .await
    };
    Router::new().route(path, post(handler))
}
