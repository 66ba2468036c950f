//! A failed start prints one line, which names the cause and the remedy.

use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{
    ANY_PORT, Deployment, Outcome, Port, Process, Proxy, RawHttp, Scratch, eventually, quick_fleet,
};

/// `up` on free ports, but for those that `flags` name.
fn up(scratch: &Scratch, replica: &Port, flags: &[&str]) -> Command {
    let mut command = scratch.warmpath(&["up", "--replica", &replica.url()]);
    for address in ["--listen", "--admin"] {
        if !flags.contains(&address) {
            command.args([address, ANY_PORT]);
        }
    }
    command.args(flags);
    command
}

async fn finish(command: &mut Command) -> Outcome {
    Process::spawn(command).exit().await
}

#[tokio::test]
async fn a_taken_port_is_named_with_its_flag() {
    let (scratch, replica) = (Scratch::new(), Port::reserve());
    let stranger = TcpListener::bind(ANY_PORT).unwrap();
    let other = Process::spawn(&mut up(&scratch, &replica, &[]));
    let other = Proxy::listening(other, Scratch::new()).await;
    for taken in [stranger.local_addr().unwrap(), other.client.address] {
        for flag in ["--listen", "--admin"] {
            let outcome = finish(&mut up(&scratch, &replica, &[flag, &taken.to_string()])).await;
            outcome.assert_stops_with(&[&format!("{taken} is already in use"), flag]);
        }
    }
}

#[tokio::test]
async fn of_two_that_start_together_on_one_port_only_one_gets_it() {
    let (scratch, replica) = (Scratch::new(), Port::reserve());
    // On an address that no other test uses, the reserved number is free.
    let number = Port::reserve();
    let address = format!("127.0.0.2:{}", number.address.port());
    let spawn = |()| Process::spawn(&mut up(&scratch, &replica, &["--listen", &address]));
    let mut both = [(); 2].map(spawn);
    eventually("both to speak", async || {
        both.iter().all(|up| up.log().contains(&address))
    })
    .await;
    both.sort_by_key(|up| up.log().contains("listening on"));
    let [loser, winner] = &mut both;
    assert!(!loser.log().contains("listening on"), "they share the port");
    loser
        .exit()
        .await
        .assert_stops_with(&["already in use", "--listen"]);
    winner.logs("listening on").await;
}

#[tokio::test]
async fn a_port_can_be_used_again_straight_after_a_stop() {
    let (fleet, number) = (quick_fleet(1).await, Port::reserve());
    let address = format!("127.0.0.2:{}", number.address.port());
    for _ in 0..2 {
        let scratch = Scratch::new();
        let mut command = scratch.warmpath(&["up", "--replica", &fleet[0].url()]);
        command.args(["--listen", &address, "--admin", ANY_PORT]);
        let mut up = Proxy::listening(Process::spawn(&mut command), scratch).await;
        // Envoy closes this connection first, so its end lingers on the port.
        let _idle = RawHttp::connect(up.client.address).await;
        up.client.ask("hello").await;
        up.process.signal(Signal::TERM);
        assert_eq!(up.process.exit().await.code, Some(0));
    }
}

#[tokio::test]
async fn a_missing_envoy_is_explained() {
    let (scratch, replica) = (Scratch::new(), Port::reserve());
    let up = || up(&scratch, &replica, &[]);
    let outcome = finish(up().env("ENVOY_BIN", scratch.path("absent"))).await;
    outcome.assert_stops_with(&["absent", "point it at an Envoy"]);

    let outcome = finish(up().env("ENVOY_BIN", "false")).await;
    outcome.assert_stops_with(&["Envoy stopped", "set ENVOY_BIN"]);

    let nothing = scratch.path("nothing");
    let bare = [
        ("ENVOY_BIN", ""),
        ("PATH", &nothing),
        ("XDG_CACHE_HOME", &nothing),
    ];
    let outcome = finish(up().envs(bare)).await;
    outcome.assert_stops_with(&["not on PATH", "pip is missing", "set ENVOY_BIN"]);
}

#[tokio::test]
async fn a_bad_flag_is_explained() {
    let (scratch, replica) = (Scratch::new(), Port::reserve());
    let cases: [(&[&str], &[&str]); 9] = [
        (
            &["--policy", "round_robin"],
            &["policy", "did you mean `round-robin`"],
        ),
        (&["--policy", "best"], &["`best`", "eta, power-of-two"]),
        (
            &["--replica", "localhost:1"],
            &["`localhost:1`", "start it with http://"],
        ),
        (&["--replica", "http://local\nhost"], &["not a replica URL"]),
        (
            &["--replica", &replica.url()],
            &["listed twice", "remove one"],
        ),
        (&["--listen", "8080"], &["--listen", "HOST:PORT"]),
        (&["--workers", "0"], &["--workers", "1..=256"]),
        (&["--drain-timeout", "soon"], &["--drain-timeout"]),
        (&["--config", "absent.yaml"], &["cannot read absent.yaml"]),
    ];
    for (flags, phrases) in cases {
        finish(&mut up(&scratch, &replica, flags))
            .await
            .assert_stops_with(phrases);
    }
    let outcome = scratch
        .run(&["up", "--listen", ANY_PORT, "--admin", ANY_PORT])
        .await;
    outcome.assert_stops_with(&["replicas: none given", "at least one"]);
}

#[tokio::test]
async fn a_bad_document_is_explained() {
    let (scratch, replica) = (Scratch::new(), Port::reserve());
    let https = format!("https://{}", replica.address);
    let no_authority = json!({"replicas": [https], "ca_file": "warmpath.yaml"}).to_string();
    let cases: [(&str, &[&str]); 9] = [
        (
            "polcy: eta",
            &["unknown key `polcy`", "did you mean `policy`"],
        ),
        ("replicas: [", &["warmpath.yaml", "not valid YAML or JSON"]),
        ("- a list", &["must be a map of settings"]),
        (
            "envoy: {reentry_address: '0.0.0.0:1'}",
            &["envoy.reentry_address", "loopback"],
        ),
        (
            "api_key: {env: UNSET_ENGINE_KEY}",
            &["UNSET_ENGINE_KEY", "export it"],
        ),
        (
            "api_key: {file: absent}",
            &["cannot read the api_key file absent"],
        ),
        ("api_key: hunter", &["api_key", "{env: NAME}"]),
        (&no_authority, &["ca_file", "no PEM certificate"]),
        (
            "static_resources: {}",
            &["not Envoy's YAML", "warmpath shim"],
        ),
    ];
    for (document, phrases) in cases {
        scratch.write("warmpath.yaml", document);
        let outcome = finish(&mut up(&scratch, &replica, &["--config", "warmpath.yaml"])).await;
        outcome.assert_stops_with(phrases);
        assert!(!outcome.stderr.contains("hunter"));
    }
    // Serde reads a struct from a list too, which must not end in a panic.
    scratch.write("warmpath.yaml", "envoy: []");
    let mut command = up(&scratch, &replica, &["--config", "warmpath.yaml"]);
    let outcome = finish(command.env("ENVOY_BIN", "false")).await;
    outcome.assert_stops_with(&[]);
}

#[tokio::test]
async fn a_link_that_the_shim_cannot_have_is_explained() {
    let deployment = Deployment::new().await;
    let _first = deployment.shim().await;
    let file = deployment.scratch.write("precious", "kept");
    for (link, phrases) in [
        (&*deployment.link, ["another shim is using it", "--link"]),
        (&file, ["not a socket", "--link"]),
        (ANY_PORT, ["needs a token", "WARMPATH_LINK_TOKEN"]),
    ] {
        let arguments = ["shim", "--link", link, "--admin", ANY_PORT];
        deployment
            .scratch
            .run(&arguments)
            .await
            .assert_stops_with(&phrases);
    }
    assert_eq!(std::fs::read_to_string(file).unwrap(), "kept");
}
