//! gRPC's health service, for the kubelet and for gateways.

use axum::Router;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use axum::routing::post;
use prost::Message;
use tokio::net::TcpListener;
use tonic::server::Grpc;
use tonic::{Response, Status};
use tonic_prost::ProstCodec;

use super::messages::SERVICE;
use crate::shim::ShimHandle;

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub fn routes(shim: ShimHandle) -> Router {
    Router::new()
        .route("/grpc.health.v1.Health/Check", post(check))
        .with_state(shim)
}

pub async fn serve(listener: TcpListener, shim: ShimHandle) {
    // `serve` retries failed accepts and never returns.
    let _ = axum::serve(listener, routes(shim)).await;
}

async fn check(State(shim): State<ShimHandle>, request: Request) -> impl IntoResponse {
    let answer = tower::service_fn(move |request: tonic::Request<HealthCheckRequest>| {
        let is_serving = match &*request.get_ref().service {
            "liveness" => Ok(true),
            // GKE names no service.
            "readiness" | SERVICE | "" => Ok(shim.is_ready()),
            _ => Err(Status::not_found("ask for liveness or readiness")),
        };
        std::future::ready(is_serving.map(|is_serving| {
            let status = if is_serving { SERVING } else { NOT_SERVING };
            Response::new(HealthCheckResponse { status })
        }))
    });
    Grpc::new(ProstCodec::default())
        .unary(answer, request)
        .await
}
