//! What other users of the machine, and web pages in the operator's browser, cannot do.
//!
//! Only root can act as another user, so the cases that need a second one are unit tests.

use std::fs::{self, Permissions};
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use http::Method;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{
    ANY_PORT, Admin, Deployment, Port, Process, Proxy, Reply, Scratch, eventually, quick_fleet,
};

const TARGETS: &str = "/v1/pools/default/targets";
const IN_POD: &str = "KUBERNETES_SERVICE_HOST";

fn directory(scratch: &Scratch, name: &str, mode: u32) -> String {
    let path = scratch.path(name);
    fs::create_dir(&path).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    path
}

fn mode(path: &str) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn shim(scratch: &Scratch, flags: &[&str]) -> std::process::Command {
    let mut command = scratch.warmpath(&["shim", "--admin", ANY_PORT]);
    command.args(flags).env_remove(IN_POD);
    command
}

#[tokio::test]
async fn a_page_under_another_name_and_a_caller_behind_a_proxy_are_not_the_operator() {
    let fleet = quick_fleet(1).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let status = async |path, (name, value): (&str, &str)| {
        let request = up.admin.client.request(Method::GET, path);
        Reply::to(request.header(name, value)).await.status
    };
    let broadcast = "/v1/pools/default/broadcast/health";
    let decisions = "/v1/pools/default/decisions";
    for host in [
        "rebound.example:9190",
        "localhost.example",
        "0.0.0.0:9190",
        "[::ffff:127.0.0.1]:9190",
    ] {
        for path in [broadcast, decisions, "/state", TARGETS, "/"] {
            assert_eq!(status(path, ("host", host)).await, 403, "{host}{path}");
        }
        for path in ["/ready", "/metrics"] {
            assert_eq!(status(path, ("host", host)).await, 200, "{host}{path}");
        }
    }
    for path in [broadcast, decisions] {
        assert_eq!(status(path, ("x-forwarded-for", "192.0.2.1")).await, 403);
        for host in ["localhost:8000", "127.0.0.1", "[::1]:9190"] {
            assert_eq!(status(path, ("host", host)).await, 200, "{host}{path}");
        }
    }
    let from_the_page = ("sec-fetch-site", "same-origin");
    assert_eq!(status(decisions, from_the_page).await, 200);
    assert_eq!(status(broadcast, from_the_page).await, 403);
}

/// The kernel lists a socket that its process has closed as root's.
#[tokio::test]
async fn a_caller_that_has_closed_its_socket_is_not_the_operator() {
    let deployment = Deployment::new().await;
    let shim = deployment.shim().await;
    let set = |pool: &str| {
        let mut stream = std::net::TcpStream::connect(shim.admin.client.address).unwrap();
        let head = format!("PUT /v1/pools/{pool}/targets HTTP/1.1\r\nhost: localhost\r\n");
        // What follows the request keeps the server from seeing the end first.
        let call = format!("{head}content-length: 2\r\n\r\n[]GET");
        stream.write_all(call.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream
    };
    shim.process.freeze();
    let closed = set("closed");
    let file = fs::metadata(format!("/proc/self/fd/{}", closed.as_raw_fd()));
    let inode = format!(" {} ", file.unwrap().ino());
    drop(closed);
    // A child that another test is starting holds a copy until its exec.
    eventually("the socket to close", async || {
        !fs::read_to_string("/proc/net/tcp")
            .unwrap()
            .contains(&inode)
    })
    .await;
    let _held = set("held");
    shim.process.signal(Signal::CONT);
    let pools = |state: &serde_json::Value| state["pools"].to_string();
    shim.admin
        .state_shows("the pool", |state| pools(state).contains("\"held\""))
        .await;
    assert!(!pools(&shim.admin.state().await).contains("\"closed\""));
}

#[tokio::test]
async fn the_default_link_is_private_and_beside_the_module() {
    let (fleet, deployment) = (quick_fleet(1).await, Deployment::new().await);
    let (scratch, reentry) = (&deployment.scratch, Port::reserve());
    let document = json!({"replicas": fleet.urls(), "envoy": {"reentry_address": reentry.address}});
    let config = scratch.write("warmpath.json", document.to_string());
    let listen = deployment.client.address.to_string();
    let arguments = ["envoy-config", "--config", &config, "--listen", &listen];
    let yaml = scratch.run(&arguments).await.stdout;
    assert!(!yaml.contains("/tmp/"));

    let mut process = Process::spawn(&mut shim(scratch, &[]));
    let admin = Admin::new(process.logged_address("admin on http://").await);
    assert_eq!(mode(&scratch.path("warmpath.sock")), 0o600);
    let _envoy = deployment.envoy(&yaml).await;
    admin.ready().await;
    deployment.client.ask("hello").await;
}

#[tokio::test]
async fn a_link_is_open_to_a_group_only_if_its_directory_hands_one_down() {
    let scratch = Scratch::new();
    for (name, of_directory, expected) in [("own", 0o755, 0o600), ("group", 0o2750, 0o660)] {
        let link = directory(&scratch, name, of_directory) + "/link.sock";
        let mut process = Process::spawn(&mut shim(&scratch, &["--link", &link]));
        process.logs("waiting for Envoy").await;
        assert_eq!(mode(&link), expected, "{name}");
    }
}

#[tokio::test]
async fn no_link_is_made_where_another_user_could_put_one() {
    let scratch = Scratch::new();
    let open = directory(&scratch, "open", 0o777);
    symlink(directory(&scratch, "open/own", 0o700), scratch.path("way")).unwrap();
    for link in ["open/link.sock", "open/own/link.sock", "way/link.sock"] {
        let mut process = Process::spawn(&mut shim(&scratch, &["--link", link]));
        let outcome = process.exit().await;
        outcome.assert_stops_with(&["any user can write to", &open, "--link"]);
    }
    let shared = directory(&scratch, "shared", 0o1777);
    let mut process = Process::spawn(shim(&scratch, &[]).current_dir(shared));
    let outcome = process.exit().await;
    outcome.assert_stops_with(&["ahead of the shim", "--link"]);

    // An emptyDir has this mode.
    let mut in_pod = shim(&scratch, &["--link", "open/link.sock"]);
    let mut process = Process::spawn(in_pod.env(IN_POD, "127.0.0.1"));
    process.logs("waiting for Envoy").await;
}

#[tokio::test]
async fn up_runs_nothing_that_another_user_could_replace() {
    let (scratch, replica) = (Scratch::new(), Port::reserve());
    let open = directory(&scratch, "open", 0o777);
    directory(&scratch, "open/warmpath", 0o755);
    let planted = scratch.write("open/warmpath/envoy-1.40.2", "#!/bin/sh\n");
    fs::set_permissions(planted, Permissions::from_mode(0o755)).unwrap();
    let cases: [&[(&str, &str)]; 2] = [
        &[("TMPDIR", &open)],
        &[("XDG_CACHE_HOME", &open), ("ENVOY_BIN", ""), ("PATH", "")],
    ];
    for variables in cases {
        let mut up = scratch.warmpath(&["up", "--replica", &replica.url()]);
        up.args(["--listen", ANY_PORT, "--admin", ANY_PORT]);
        up.env_remove(IN_POD).envs(variables.iter().copied());
        let outcome = Process::spawn(&mut up).exit().await;
        outcome.assert_stops_with(&["any user can write to", &open]);
    }
}
