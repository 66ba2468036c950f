//! Replicas from a file and from DNS, and a cluster whose hosts are not the shim's.

use std::net::Ipv4Addr;

use serde_json::json;
use tokio::net::UdpSocket;
use tokio::sync::watch;
use warmpath_fleet::{Fleet, ReplicaConfig};

use crate::harness::{
    ANY_PORT, Deployment, Proxy, Scratch, eventually_always, quick, quick_fleet, served_by,
    slow_fleet,
};

#[tokio::test]
async fn a_watched_file_names_the_replicas_and_a_broken_one_changes_nothing() {
    let fleet = quick_fleet(3).await;
    let urls = fleet.urls();
    let scratch = Scratch::new();
    let path = scratch.write("targets", format!("{}\r\n{}\r\n", urls[0], urls[1]));
    let up = Proxy::up_with(json!({"policy": "round-robin"}), |up| {
        up.args(["--targets", &path])
    })
    .await;
    let Proxy { client, admin, .. } = &up;
    client.reaches(&[0, 1]).await;

    for (broken, problem) in [
        ("replicas: [", "not valid YAML"),
        ("", "write [] for an empty pool"),
    ] {
        std::fs::write(&path, broken).unwrap();
        admin.problem_becomes(Some(problem)).await;
        client.reaches(&[0, 1]).await;
    }
    std::fs::remove_file(&path).unwrap();
    admin.problem_becomes(Some("cannot read")).await;

    let targets = json!([{"url": urls[2], "id": "c"}, {"url": urls[0], "id": "c"}]);
    scratch.write(
        "targets",
        json!({"replicas": targets, "config": {"policy": "least-request"}}).to_string(),
    );
    admin
        .problem_becomes(Some("the id `c` is listed twice"))
        .await;
    client.reaches(&[2]).await;
    assert_eq!(admin.state().await["pools"][0]["policy"], "least-request");
}

/// Answers every question for IPv4 addresses with `records`, or fails while there are none to give.
async fn serve_dns(socket: UdpSocket, records: watch::Receiver<Option<Vec<Ipv4Addr>>>) {
    const HEADER: usize = 12;
    let mut query = [0; 512];
    loop {
        let (_, asker) = socket.recv_from(&mut query).await.unwrap();
        let name_end = HEADER + query[HEADER..].iter().position(|byte| *byte == 0).unwrap();
        let (code, addresses) = match records.borrow().clone() {
            None => (2, Vec::new()),
            Some(addresses) if addresses.is_empty() => (3, addresses),
            Some(addresses) if query[name_end + 2] == 1 => (0, addresses),
            Some(_) => (0, Vec::new()),
        };
        let mut reply = query[..name_end + 5].to_vec();
        reply[2..HEADER].copy_from_slice(&[
            0x85,
            0x80 | code,
            0,
            1,
            0,
            addresses.len() as u8,
            0,
            0,
            0,
            0,
        ]);
        for address in addresses {
            reply.extend(
                [0xC0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]
                    .iter()
                    .chain(&address.octets()),
            );
        }
        socket.send_to(&reply, asker).await.unwrap();
    }
}

#[tokio::test]
async fn every_address_of_a_name_is_a_replica() {
    let ips = [Ipv4Addr::new(127, 0, 0, 1), Ipv4Addr::new(127, 0, 0, 2)];
    let first = quick_fleet(1).await;
    let port = first[0].addr().port();
    let second = ReplicaConfig {
        addr: (ips[1], port).into(),
        name: "other".into(),
        ..quick()
    };
    let second = Fleet::start(1, second).await.unwrap();
    let urls = [first[0].url(), second[0].url()];
    let socket = UdpSocket::bind(ANY_PORT).await.unwrap();
    let dns = json!({"url": format!("http://vllm.example:{port}"), "interval": "50ms", "nameserver": socket.local_addr().unwrap()});
    let (records, current) = watch::channel(Some(ips.to_vec()));
    tokio::spawn(serve_dns(socket, current));

    let Proxy { client, admin, .. } = &Proxy::start(json!({"discovery": {"dns": dns}})).await;
    admin.serves(&urls).await;
    records.send_replace(None);
    admin.problem_becomes(Some("cannot resolve")).await;
    admin.serves(&urls).await;
    records.send_replace(Some(Vec::new()));
    admin.serves(&urls[..0]).await;
    records.send_replace(Some(ips[1..].to_vec()));
    admin.serves(&urls[1..]).await;
    eventually_always("requests on the second address", async || {
        let before = second[0].stats().received;
        client.ask("hello").await;
        second[0].stats().received == before + 1
    })
    .await;
}

#[tokio::test]
async fn another_control_plane_may_own_the_hosts_and_lack_some() {
    let fleet = slow_fleet(3).await;
    let deployment = Deployment::new().await;
    let document =
        json!({"replicas": fleet.urls()[..2], "policy": "round-robin", "envoy": {"eds": false}});
    let (_envoy, shim) = deployment.start(document).await;
    let client = &deployment.client;
    let checked = deployment.scratch.run(&["check", "envoy.yaml"]).await;
    assert_eq!((checked.code, &*checked.stderr), (Some(0), ""));
    for turn in 0..4 {
        assert_eq!(client.ask("hello").await, turn % 2);
    }

    // Envoy does not have the third replica, and sends its requests to the others.
    shim.admin.set_targets(fleet.urls()).await;
    shim.admin.serves(&fleet.urls()).await;
    let (mut streams, mut load) = (Vec::new(), [0; 3]);
    while shim.admin.metric("warmpath_reentries_total").await == 0 {
        streams.push(client.hold("hello").await);
        load[served_by(streams.last().unwrap().headers())] += 1;
    }
    shim.admin.column_becomes("load/requests", load).await;
    drop(streams);
    shim.admin.idle().await;

    fleet[0].stop().await;
    client.reaches(&[1]).await;
}
