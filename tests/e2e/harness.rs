//! What the tests share: processes, clients, engines, and ways to wait for a condition.

mod admin;
mod authority;
mod batches;
mod client;
mod fake_engine;
mod fake_fleet;
mod guide;
pub mod markdown;
mod module;
mod own_envoy;
mod pending;
mod picker;
mod process;
mod proxy;
mod raw_http;
mod shared_envoy;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpSocket;
use warmpath_fleet::{Fleet, ReplicaConfig};

pub use self::admin::Admin;
pub use self::authority::Authority;
pub use self::batches::BatchClient;
pub use self::client::{CHAT, Client, Reply, chat, endless_chat, served_by, tenant, text};
pub use self::fake_engine::{ANSWERED_BY, Call, FakeEngine, Health, Stream};
pub use self::fake_fleet::FakeFleet;
pub use self::guide::Guide;
pub use self::module::{Crash, crash_a_worker, with_a_trap};
pub use self::own_envoy::{Deployment, filter_configurations};
pub use self::pending::{Pending, token_prompt};
pub use self::picker::{Gateway, Parts, Picker};
pub use self::process::{Outcome, Process, Scratch};
pub use self::proxy::Proxy;
pub use self::raw_http::RawHttp;

pub const ANY_PORT: &str = "127.0.0.1:0";
pub const SHIPPED_YAML: &str = include_str!("../../envoy/envoy.yaml");

const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

/// Awaits `future`, and fails the test if it hangs.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(DEADLINE, future).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls until `holds`.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    in_time(what, async {
        while !holds().await {
            tokio::time::sleep(POLL).await;
        }
    })
    .await;
}

/// Polls until `holds` ten times in a row, since a change reaches Envoy's workers one by one.
pub async fn eventually_always(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let mut in_a_row = 0;
    eventually(what, async || {
        in_a_row = if holds().await { in_a_row + 1 } else { 0 };
        in_a_row == 10
    })
    .await;
}

/// Runs `warmpath check` on a file named `file`.
pub async fn check(content: impl AsRef<[u8]>) -> Outcome {
    let scratch = Scratch::new();
    scratch.write("file", content);
    scratch.run(&["check", "file"]).await
}

/// `text` with its first `old` replaced.
#[track_caller]
pub fn edited(text: &str, old: &str, new: &str) -> String {
    assert!(text.contains(old), "there is no `{old}` to replace");
    text.replacen(old, new, 1)
}

/// Makes the shim poll quickly, and keeps a slow test from looking like a hung replica.
/// Keys that `document` sets itself stay.
fn fit_for_tests(document: &mut serde_json::Value) {
    for (key, value) in [("poll_interval", "100ms"), ("hang_timeout", "10m")] {
        if document[key].is_null() {
            document[key] = value.into();
        }
    }
}

pub fn gate(kind: &str, params: serde_json::Value) -> serde_json::Value {
    serde_json::json!({"gate_type": kind, "gate_params": params})
}

/// A simulated replica that answers a short request in about a millisecond.
pub fn quick() -> ReplicaConfig {
    ReplicaConfig {
        time_scale: 50.0,
        ..ReplicaConfig::default()
    }
}

pub async fn quick_fleet(replicas: usize) -> Fleet {
    Fleet::start(replicas, quick()).await.unwrap()
}

/// A fleet in real time, on which an [`endless_chat`] outlasts any test.
pub async fn slow_fleet(replicas: usize) -> Fleet {
    let fleet = Fleet::start(replicas, ReplicaConfig::default());
    fleet.await.unwrap()
}

/// A port that refuses connections and that no other test gets. An Envoy may listen on it.
pub struct Port {
    pub address: SocketAddr,
    _socket: TcpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        socket.set_reuseport(true).unwrap();
        Self {
            address: socket.local_addr().unwrap(),
            _socket: socket,
        }
    }

    /// A port for a server that binds with `SO_REUSEADDR`. It stays reserved while that is down.
    pub fn for_server() -> Self {
        let port = Self::reserve();
        port._socket.set_reuseaddr(true).unwrap();
        port
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}
