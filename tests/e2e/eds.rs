//! Clients of the shim's endpoint discovery service that misbehave.

use bytes::Bytes;
use serde_json::json;

use crate::harness::{Client, Deployment, quick_fleet};

const METHOD: &str = "envoy.service.endpoint.v3.EndpointDiscoveryService/StreamEndpoints";

#[tokio::test]
async fn a_stream_that_never_acknowledges_does_not_stop_membership() {
    let (fleet, deployment) = (quick_fleet(2).await, Deployment::new().await);
    let (_envoy, shim) = deployment
        .start(json!({"replicas": [fleet[0].url()]}))
        .await;
    let client = Client::builder().unix_socket(&*deployment.link);
    let client = client.http2_prior_knowledge().build().unwrap();
    let silence = futures::stream::pending::<std::io::Result<Bytes>>();
    let call = client
        .post(format!("http://shim/{METHOD}"))
        .header("content-type", "application/grpc")
        .body(reqwest::Body::wrap_stream(silence));
    let stuck = call.send().await.unwrap();
    assert_eq!(stuck.status(), 200);

    for replica in [1, 0] {
        shim.admin.set_targets([fleet[replica].url()]).await;
        deployment.client.reaches(&[replica]).await;
    }
}
