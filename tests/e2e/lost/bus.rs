//! Messages that the client library cannot read, and a cluster's copies.

use std::net::SocketAddr;

use pillion_local::provision::{NATS_NEWEST, NATS_OLDEST};
use pillion_tests::{Authority, Client, Cluster, World, assert_has, eventually, until};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::commands::{image, spec};
use crate::gitops::{cli, column};

const STREAMS: [&str; 4] = ["PILLION_DESIRED", "KV_pillion_status", "KV_pillion_state", "KV_pillion_leases"];
const TRACED: &[u8] = b"NATS/1.0\r\nTrace Id: 7\r\n\r\n";

/// Client libraries differ in what they let through, so this is written by hand. Gives the generation.
async fn publish(nats: SocketAddr, key: &str, head: &[u8], spec: &Value) -> u64 {
    let body = json!({"spec": spec}).to_string();
    let sizes = format!("{} {}", head.len(), head.len() + body.len());
    let start = format!("CONNECT {{\"headers\":true}}\r\nSUB ack 1\r\nHPUB pillion.desired.{key} ack {sizes}\r\n");
    let mut socket = tokio::net::TcpStream::connect(nats).await.unwrap();
    socket.write_all(&[start.as_bytes(), head, body.as_bytes(), b"\r\n"].concat()).await.unwrap();
    let mut lines = BufReader::new(socket).lines();
    loop {
        if let Ok(ack) = serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()) {
            return ack["seq"].as_u64().unwrap();
        }
    }
}

#[tokio::test]
async fn every_command_works_past_a_malformed_header_under_its_role() {
    for nats in [NATS_OLDEST, NATS_NEWEST] {
        let mut world = World::on(&nats).await;
        world.restrict().await;
        world.cli_as("admin", "setup").await.exits(0);
        let heads = [TRACED, b"NATS/1.0\r\nno colon\r\nA: \xff\r\n\r\n", b"NATS/1.0 100 Idle Heartbeat\r\n\r\n"];
        for (name, head) in ["a", "b", "c"].into_iter().zip(heads) {
            publish(world.nats.address(), &format!("image.n1.{name}"), head, &spec(0)).await;
        }
        assert_has(world.cli_as("subscriber", "get image n1 a").await.exits(1).err, "no service has reported");
        let _resolver = world.service("resolver", &["resolver"]).up().await;
        let monitor = world.service("monitor", &["monitor"]).up().await;
        world.write("files.yaml", ["a", "b", "c", "d"].map(|name| image(name, 0)).concat().replace("repo: shop", ""));
        for (user, line, code) in [
            ("subscriber", "diff -f files.yaml", 1),
            ("publisher", "apply -f files.yaml --wait", 0),
            ("subscriber", "diff -f files.yaml", 0),
            ("subscriber", "get --stuck 0s", 0),
            ("publisher", "delete image n1 d --wait", 0),
            ("admin", "gc --older-than 0s", 0),
        ] {
            world.cli_as(user, line).await.exits(code);
        }
        for line in ["export -o json", "get -o json"] {
            assert_eq!(column(&world.cli_as("subscriber", line).await.exits(0), "name"), json!(["a", "b", "c"]));
        }
        until("the monitor", async || monitor.metric("pillion_fleet_read_timestamp_seconds").await > 0.0).await;
        world.cli_as("publisher", "delete image n1 a --wait").await.exits(0);
        assert_eq!(world.violations(), [""; 0]);
    }
}

#[tokio::test]
async fn a_nodes_service_reads_malformed_headers_under_its_role_and_stops_reconnecting_for_them() {
    let mut world = World::new().await;
    world.restrict().await;
    world.cli_as("admin", "setup").await.exits(0);
    let (service, mut connections) = (world.service("bootstrap", &["bootstrap"]).up().await, Vec::new());
    for name in ["a", "b", "c", "d"] {
        let key = format!("proxy.n1.{name}");
        let generation = publish(world.nats.address(), &key, TRACED, &json!({"proxy_id": name})).await;
        world.bus.reaches(&key, generation, "ConsulUnreachable").await;
        connections.push(service.log().matches("connected to NATS").count());
    }
    assert_eq!(connections, [connections[0]; 4]);
    assert_eq!(world.violations(), [""; 0]);
}

#[tokio::test]
async fn the_way_past_a_malformed_header_has_tls_and_an_nkey() {
    let mut world = World::new().await;
    cli(&world, "setup", "").await.exits(0);
    publish(world.nats.address(), "image.n1.a", TRACED, &spec(0)).await;
    let (ca, user) = (Authority::new(&world.path("ca.pem")), nkeys::KeyPair::new_user());
    ca.issue(&world.path("server"), "127.0.0.1", 2100);
    ca.issue(&world.path("client"), "client.test", 2100);
    world.write("user.nk", user.seed().unwrap());
    let [ca, cert, key] = ["ca.pem", "server.pem", "server.key"].map(|file| json!(world.path(file)));
    world.nats.config = format!(
        "tls {{ ca_file: {ca}, cert_file: {cert}, key_file: {key}, verify: true }}\nauthorization {{ users = [{{ nkey: {} }}] }}",
        user.public_key()
    );
    world.nats.start().await.unwrap();
    let line = "export -o json --nkey user.nk --tlsca ca.pem --tlscert client.pem --tlskey client.key";
    assert_eq!(column(&cli(&world, line, "").await.exits(0), "spec"), json!([spec(0)]));
}

#[tokio::test]
async fn a_server_that_wants_tls_first_is_reached_with_the_flag_even_past_a_malformed_header() {
    let mut world = World::new().await;
    cli(&world, "setup", "").await.exits(0);
    publish(world.nats.address(), "image.n1.a", TRACED, &spec(0)).await;
    Authority::new(&world.path("ca.pem")).issue(&world.path("server"), "127.0.0.1", 2100);
    assert_has(cli(&world, "get --tlsca ca.pem --tlsfirst", "").await.exits(1).err, "leave out --tlsfirst");
    let [cert, key] = ["server.pem", "server.key"].map(|file| json!(world.path(file)));
    world.nats.config = format!("tls {{ cert_file: {cert}, key_file: {key}, handshake_first: true, timeout: 4 }}");
    world.nats.domain = "hub".into();
    world.nats.start().await.unwrap();

    let with_the_flag = async {
        let resolver = world.service("resolver", &["resolver"]).with("NATS_CA", world.path("ca.pem").display());
        let _resolver = resolver.with("NATS_TLSFIRST", "true").up().await;
        let line = "export -o json --tlsca ca.pem --tlsfirst --js-domain hub";
        assert_eq!(column(&cli(&world, line, "").await.exits(0), "spec"), json!([spec(0)]));
    };
    let (without, ()) = futures::join!(cli(&world, "get --tlsca ca.pem", ""), with_the_flag);
    assert_has(without.exits(1).err, "set --tlsfirst");
}

/// A cluster that has just formed may need a moment.
async fn on(cluster: &Cluster, world: &World, line: &str, input: &str) -> String {
    eventually(line, async || {
        let run = cli(world, &format!("{line} --nats {}", cluster.urls()), input).await;
        if run.code == Some(0) { Ok(run.out) } else { Err(run) }
    })
    .await
}

#[tokio::test]
async fn streams_get_three_replicas_on_three_servers_unless_someone_chooses() {
    let world = World::new().await;
    let cluster = Cluster::start(world.directory()).await;
    let bus = Client::connect(&cluster.servers[0].url()).await;
    let replicas = async || {
        futures::future::join_all(STREAMS.map(async |name| bus.stream(name).await["config"]["num_replicas"].take()))
            .await
    };
    on(&cluster, &world, "apply -f -", &image("a", 0)).await;
    assert_eq!(replicas().await, [3; 4]);

    on(&cluster, &world, "setup --replicas 1", "").await;
    assert_eq!(on(&cluster, &world, "setup", "").await.matches("unchanged").count(), 5);
    assert_eq!(replicas().await, [1; 4]);

    // As the first release made them.
    for name in STREAMS {
        let mut config = bus.stream(name).await["config"].take();
        config["metadata"] = json!({});
        let updated = bus.request(&format!("$JS.API.STREAM.UPDATE.{name}"), config.to_string().as_bytes()).await;
        assert_eq!(updated.unwrap()["error"], Value::Null);
    }
    on(&cluster, &world, "setup", "").await;
    assert_eq!(replicas().await, [3; 4]);
    assert_has(on(&cluster, &world, "export", "").await, "name: a");

    cli(&world, "setup", "").await.exits(0);
    assert_eq!(world.bus.stream(STREAMS[0]).await["config"]["num_replicas"], 1);
}

#[tokio::test]
async fn a_snapshot_comes_from_the_leader_and_not_from_a_replica_that_is_catching_up() {
    let world = World::new().await;
    let mut cluster = Cluster::start(world.directory()).await;
    let files = |version| (0..200).map(|index| image(&format!("i{index}"), version)).collect::<String>();
    on(&cluster, &world, "setup --replicas 3", "").await;
    on(&cluster, &world, "apply -f -", &files(0)).await;
    let leader_of = async |bus: &Client| bus.stream(STREAMS[0]).await["cluster"]["leader"].take();
    let leader = leader_of(&Client::connect(&cluster.servers[0].url()).await).await;
    let leader: usize = leader.as_str().unwrap()[1..].parse().unwrap();
    let (bus, follower) = (Client::connect(&cluster.servers[leader].url()).await, (leader + 1) % 3);

    let mut resolver = world.service("resolver", &["resolver"]).with("NATS_URL", cluster.urls());
    for _ in 0..5 {
        resolver.start();
        until("it to serve", async || resolver.metric("pillion_active").await == 1.0).await;
        let list = bus.request("$JS.API.CONSUMER.LIST.PILLION_DESIRED", b"").await.unwrap();
        let feeds = list["consumers"].as_array().unwrap().iter().filter(|consumer| consumer["push_bound"] == true);
        assert_eq!(Vec::from_iter(feeds.map(|feed| feed["cluster"]["leader"].clone())), [leader_of(&bus).await]);
        resolver.stop().await;
    }

    cluster.servers[follower].process.take().unwrap().stop().await;
    on(&cluster, &world, "apply -f - --force", &files(1)).await;
    cluster.servers[follower].launch().unwrap();
    for _ in 0..10 {
        assert_eq!(on(&cluster, &world, "export", "").await.matches("1.30.1").count(), 200);
    }
}
