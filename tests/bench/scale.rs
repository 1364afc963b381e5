//! Restarting a cluster service that has many resources, beside a bare replay of the same records.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::StreamExt;
use pillion_local::{Port, Process};
use pillion_tests::World;
use pillion_tests::fake_csi::{Abilities, FakeCsi};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use crate::usage::{peak_mib, resident_mib};
use crate::{Report, fake_nodes, image, launch, median, serving};

const SCOPES: usize = 1000;
const TURNS: usize = 5;
const REPLAY: [&str; 4] = ["paced-replay", "PILLION_DESIRED", "KV_pillion_state", "KV_pillion_status"];

type Message = (String, Vec<u8>);

/// Medians of the turns.
struct Restart {
    count: usize,
    seconds: f64,
    floor: f64,
    /// The peak, less what the service holds with no resource.
    mib: f64,
}

/// How many resources this process has checked and found `ready`. It is asked often, so it is asked cheaply.
async fn ready(address: SocketAddr) -> std::io::Result<usize> {
    let (mut socket, mut text) = (tokio::net::TcpStream::connect(address).await?, String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    socket.read_to_string(&mut text).await?;
    let gauges = text.lines().filter(|line| line.starts_with("pillion_resources{"));
    Ok(gauges.filter_map(|line| line.split_once("state=\"ready\"} ")?.1.parse::<usize>().ok()).sum())
}

async fn until_ready(process: &Process, address: SocketAddr, count: usize) {
    let began = Instant::now();
    while ready(address).await.unwrap_or(0) < count {
        assert!(began.elapsed() < Duration::from_secs(600), "{}", process.log());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn measure(world: &World, command: &[&str], count: usize, message: fn(usize) -> Message) -> Restart {
    let port = Port::reserve().unwrap();
    let address = port.address().to_string();
    let (program, arguments) = (command[0], [&command[1..], &["--http", &address]].concat());
    let mut service = serving(world, program, &arguments).await;
    let empty = resident_mib(&service);
    for first in (0..count).step_by(SCOPES) {
        let send = async |(key, body): Message| world.bus.send_bytes(&key, &body).await;
        futures::stream::iter(first..first + SCOPES).map(message).map(send).buffer_unordered(64).count().await;
        until_ready(&service, port.address(), first + SCOPES).await;
    }
    // A volume's status names its claim a moment after that is ready.
    let mut marks = Default::default();
    while marks != world.bus.write_marks().await {
        marks = world.bus.write_marks().await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    service.stop().await;

    let (mut seconds, mut floor, mut mib) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..TURNS {
        let (began, mut service) = (Instant::now(), launch(world, program, &arguments));
        until_ready(&service, port.address(), count).await;
        seconds.push(began.elapsed().as_secs_f64());
        mib.push(peak_mib(&service) - empty);
        service.stop().await;
        floor.push(crate::timed(world, "pillion-bench", &REPLAY) / 1000.0);
    }
    let newest = json!({"last_by_subj": "$KV.pillion_state.>"}).to_string();
    let newest = world.bus.request("$JS.API.STREAM.MSG.GET.KV_pillion_state", newest.as_bytes()).await.unwrap();
    let problem = format!("a restart of {program} wrote; the newest record is {}", newest["message"]["subject"]);
    assert_eq!(world.bus.write_marks().await, marks, "{problem}");
    Restart { count, seconds: median(seconds), floor: median(floor), mib: median(mib) }
}

fn applied(key: String, spec: &Value) -> Message {
    (key, json!({"spec": spec, "labels": {"repo": "shop"}}).to_string().into())
}

async fn resolver(count: usize) -> Restart {
    let message = |index| (format!("image.node-{}.envoy-{}", index % SCOPES, index / SCOPES), image(0));
    measure(&World::new().await, &["pillion-resolver"], count, message).await
}

/// Half of the resources are volumes, and each has one claim.
async fn csi_controller(count: usize) -> Restart {
    let world = World::new().await;
    let plugin =
        FakeCsi::new(&world.path("data"), Abilities { mounts: false, attaches: false, ..Abilities::default() });
    let _socket = plugin.serve(&world.path("csi.sock"), "controller");
    let _nodes = AbortOnDropHandle::new(tokio::spawn(fake_nodes::serve(world.bus.clone(), SCOPES)));
    let message = |index: usize| {
        let (node, volume) = (index % SCOPES, format!("v{}-{}", index % SCOPES, index / SCOPES / 2));
        if (index / SCOPES).is_multiple_of(2) {
            applied(
                format!("volume.disk.{volume}"),
                &json!({"external_id": volume, "access_mode": "single-node-writer"}),
            )
        } else {
            applied(format!("claim.node-{node}.disk.{volume}"), &json!({"volume": volume}))
        }
    };
    let flag = format!("disk=unix://{}", world.path("csi.sock").display());
    measure(&world, &["pillion-csi", "controller", "--plugin", &flag], count, message).await
}

async fn ingress(count: usize) -> Restart {
    let message = |index| {
        let listener = json!({"port": 80, "services": [{"name": format!("s{index}")}]});
        applied(format!("ingress.dc1.g{index}"), &json!({"entry": {"listeners": [listener]}}))
    };
    measure(&World::with_consul().await, &["pillion-ingress", "--writes-per-second", "0"], count, message).await
}

/// `is_judged` holds the larger of the two to the limits.
fn compare(report: &mut Report, name: &str, sizes: &[Restart; 2], is_judged: bool) {
    for (Restart { count, seconds, floor, mib }, is_judged) in sizes.iter().zip([false, is_judged]) {
        let what = format!("{name}, {count}: current in {seconds:.2} s, bare {floor:.2} s");
        report.figure(&what, seconds / floor, "x", is_judged.then_some(3.0));
        let each = mib * 1024.0 / *count as f64;
        report.figure(&format!("{name}, {count}: memory for each"), each, "KiB", is_judged.then_some(2.0));
    }
    let [small, large] = sizes;
    for (what, growth) in [("time", large.seconds / small.seconds), ("memory", large.mib / small.mib)] {
        report.figure(&format!("{name}, ten times as many: {what}"), growth, "x", is_judged.then_some(12.0));
    }
}

pub(crate) async fn run(report: &mut Report) {
    compare(report, "resolver", &[resolver(10_000).await, resolver(100_000).await], true);
    compare(report, "CSI controller", &[csi_controller(10_000).await, csi_controller(100_000).await], true);
    // A writer has one scope, and a real Consul takes ever longer over each write.
    compare(report, "ingress writer", &[ingress(1000).await, ingress(10_000).await], false);
}

pub(crate) async fn a_million(report: &mut Report) {
    compare(report, "resolver", &[resolver(100_000).await, resolver(1_000_000).await], true);
}
