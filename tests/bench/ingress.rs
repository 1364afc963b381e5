//! 1,000 ingress entries, beside a loop of `consul config write`.

use std::time::{Duration, Instant};

use futures::StreamExt;
use pillion_tests::{World, run as run_command, until};
use serde_json::{Value, json};

use crate::usage::peak_mib;
use crate::{Report, serving};

const ENTRIES: usize = 1000;
/// Longer than a blocking query waits, and than a resync.
const IDLE: Duration = Duration::from_secs(70);

fn entry(index: usize, port: u16) -> Value {
    json!({"Kind": "ingress-gateway", "Name": format!("g{index}"), "Listeners": [{"Port": port, "Services": [{"Name": format!("s{index}")}]}]})
}

/// The time until all have this state.
async fn send_to_all(world: &World, count: usize, message: impl Fn(usize) -> Value, state: &str) -> f64 {
    let (mut statuses, began) = (world.bus.0.subscribe("pillion.status.>").await.unwrap(), Instant::now());
    let send = async |index| world.bus.send(&format!("ingress.dc1.g{index}"), &message(index)).await;
    futures::stream::iter(0..count).map(send).buffer_unordered(64).count().await;
    for _ in 0..count {
        while serde_json::from_slice::<Value>(&statuses.next().await.unwrap().payload).unwrap()["state"] != state {}
    }
    began.elapsed().as_secs_f64()
}

async fn converge(world: &World, count: usize) -> f64 {
    send_to_all(world, count, |index| json!({"spec": {"entry": entry(index, 80)}}), "ready").await
}

pub(crate) async fn run(report: &mut Report) {
    let (peer, world, small) = futures::join!(World::with_consul(), World::with_consul(), World::with_consul());
    (0..ENTRIES)
        .for_each(|index| std::fs::write(peer.path(&format!("{index}.json")), entry(index, 80).to_string()).unwrap());
    let began = Instant::now();
    for index in 0..ENTRIES {
        run_command(peer.consul_command(&format!("config write {index}.json")), b"").await.exits(0);
    }
    let theirs = began.elapsed().as_secs_f64();
    let mut direct = serving(&world, "pillion-ingress", &["--writes-per-second", "0"]).await;
    let ours = converge(&world, ENTRIES).await;
    report.gain(&format!("1,000 entries: {ours:.2} s, consul config write {theirs:.1} s"), theirs / ours, "x", 20.0);

    let mut slowest = 0.0_f64;
    for index in 0..20 {
        let began = Instant::now();
        world.consul.put("config", &entry(index, 81)).await;
        let path = format!("config/ingress-gateway/g{index}");
        until("the repair", async || world.consul.get(&path).await["Listeners"][0]["Port"] == 80).await;
        slowest = slowest.max(began.elapsed().as_secs_f64());
    }
    report.figure("1,000 entries: the slowest of 20 foreign edits, until undone", slowest, "s", Some(1.0));

    // From here on through a proxy, which counts.
    direct.stop().await;
    let counted =
        async |world: &World| serving(world, "pillion-ingress", &["--http-addr", &world.to_consul.address]).await;
    let _writers = futures::join!(counted(&world), counted(&small));
    converge(&small, 1).await;
    converge(&world, ENTRIES).await;
    report.figure("1,000 entries sent again: writes", world.to_consul.count("PUT /v1/") as f64, "", Some(0.0));
    tokio::time::sleep(Duration::from_secs(1)).await;
    let requests = || [&world, &small].map(|world| world.to_consul.count(" /v1/") as f64);
    let before = requests();
    tokio::time::sleep(IDLE).await;
    let [many, one] = [0, 1].map(|at| requests()[at] - before[at]);
    report.figure("idle for 70 s with 1,000 entries: requests, beside those with one", many, "", Some(one));
    deletion(report).await;
}

/// Deletes 1,000 gateways that manage their protocols, all at once. The limit is that of the writer's container.
async fn deletion(report: &mut Report) {
    let world = World::with_consul().await;
    let writer = serving(&world, "pillion-ingress", &[]).await;
    let managing = |index: usize| {
        let listener = json!({"Port": 80, "Protocol": "http", "Services": [{"Name": format!("s{index}")}]});
        json!({"spec": {"manage_protocols": true, "entry": {"Listeners": [listener]}}})
    };
    send_to_all(&world, ENTRIES, managing, "ready").await;
    let seconds = send_to_all(&world, ENTRIES, |_| json!({"deleted": true}), "deleted").await;
    assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
    let what = format!("1,000 gateways with manage_protocols, deleted in {seconds:.0} s: peak memory");
    report.figure(&what, peak_mib(&writer), "MiB", Some(80.0));
}
