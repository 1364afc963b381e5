//! Releasing volumes, beside the same calls made straight to the plugin. The plugin is a fake.

use std::time::{Duration, Instant};

use futures::StreamExt;
use pillion_csi_spec::controller_client::ControllerClient;
use pillion_csi_spec::node_client::NodeClient;
use pillion_csi_spec::{Detach, Undo};
use pillion_tests::fake_csi::{Abilities, FakeCsi, Gate, Twist};
use pillion_tests::{Fault, World, until};
use serde_json::{Value, json};
use tonic::Code;

use crate::{Report, launch, median, serving, time_until};

const CLAIM: &str = "claim.n1.disk.app";
const OTHERS: usize = 1000;
/// Long enough for the pause between retries to have grown to several seconds.
const ABSENCE: Duration = Duration::from_secs(12);

fn want(volume: &str, want: &str) -> Value {
    json!({"spec": {"volume": volume, "want": want}})
}

async fn declare(world: &World, volume: &str) {
    let spec = json!({"external_id": volume, "access_mode": "single-node-writer"});
    world.bus.apply_until(&format!("volume.disk.{volume}"), &spec, "ready").await;
}

pub(crate) async fn run(report: &mut Report) {
    let world = World::new().await;
    let plugin = FakeCsi::new(
        &world.path("data"),
        Abilities { mounts: false, delay: Duration::from_millis(20), ..Abilities::default() },
    );
    let (_socket, endpoint) =
        (plugin.serve(&world.path("csi.sock"), "n1"), format!("unix://{}", world.path("csi.sock").display()));
    let flag = format!("disk={endpoint}");
    let _controller = serving(&world, "pillion-csi", &["controller", "--plugin", &flag]).await;
    let direct = ["node", "--plugin", &flag];
    let mut node = serving(&world, "pillion-csi", &direct).await;
    declare(&world, "v").await;

    let channel = tonic::transport::Endpoint::from_shared(endpoint).unwrap().connect_lazy();
    let (mut ours, mut floor) = (Vec::new(), Vec::new());
    for _ in 0..51 {
        time_until(&world, CLAIM, &want("v", "published"), "ready").await;
        ours.push(time_until(&world, CLAIM, &want("v", "released"), "ready").await);
        let (began, undo) = (Instant::now(), || Undo { volume_id: "w".into(), path: "/w".into() });
        NodeClient::new(channel.clone()).node_unpublish_volume(undo()).await.unwrap();
        NodeClient::new(channel.clone()).node_unstage_volume(undo()).await.unwrap();
        let detach = Detach { volume_id: "w".into(), node_id: "n1".into(), ..Detach::default() };
        ControllerClient::new(channel.clone()).controller_unpublish_volume(detach).await.unwrap();
        floor.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    let [ours, floor] = [ours, floor].map(median);
    report.figure(&format!("a release: {ours:.1} ms, its three calls {floor:.1} ms"), ours / floor, "x", Some(1.25));
    beside_a_stuck_volume(report, &world, &plugin).await;

    let through_proxy = ["node", "--plugin", &flag, "--nats", &world.to_nats.address];
    for is_killed in [true, false] {
        time_until(&world, CLAIM, &want("v", "published"), "ready").await;
        if is_killed {
            node.stop().await;
        } else {
            world.to_nats.set(Fault::Cut);
        }
        let generation = world.bus.send(CLAIM, &want("v", "released")).await;
        tokio::time::sleep(ABSENCE).await;
        let began = Instant::now();
        if is_killed {
            node = launch(&world, "pillion-csi", &through_proxy);
        }
        world.to_nats.set(Fault::None);
        world.bus.reaches(CLAIM, generation, "ready").await;
        let what = format!(
            "a release that waits, from the {}",
            if is_killed { "start of its node" } else { "end of a partition" }
        );
        report.figure(&what, began.elapsed().as_secs_f64(), "s", Some(1.0));
    }
}

async fn beside_a_stuck_volume(report: &mut Report, world: &World, plugin: &FakeCsi) {
    futures::stream::iter(0..OTHERS)
        .for_each_concurrent(64, async |index| declare(world, &format!("o{index}")).await)
        .await;
    let cycle_all = async || {
        let (began, heard) = (Instant::now(), world.bus.listen().await);
        for wanted in ["published", "released"] {
            let send = async |index| {
                world.bus.send(&format!("claim.n1.disk.o{index}"), &want(&format!("o{index}"), wanted)).await;
            };
            futures::stream::iter(0..OTHERS).for_each_concurrent(64, send).await;
            until("all", async || {
                heard.count(|status| status["state"] == "ready" && status["result"]["step"] == wanted) >= OTHERS
            })
            .await;
        }
        began.elapsed().as_secs_f64()
    };
    cycle_all().await;
    let (mut alone, mut beside) = (Vec::new(), Vec::new());
    for round in 0..5 {
        alone.push(cycle_all().await);
        time_until(world, CLAIM, &want("v", "published"), "ready").await;
        // In turn, a call that hangs and one that fails each time.
        let (gate, hung) = (Gate::new(), round % 2 == 0);
        let twist = if hung { Twist::Slow(gate.clone()) } else { Twist::Answer(Code::Internal) };
        plugin.set_fate(move |call| (call.volume == "v").then(|| twist.clone()));
        let generation = world.bus.send(CLAIM, &want("v", "released")).await;
        world.bus.reaches(CLAIM, generation, "reconciling").await;
        beside.push(cycle_all().await);
        plugin.set_fate(|_| None);
        gate.cancel();
        time_until(world, CLAIM, &want("v", "released"), "ready").await;
    }
    let [alone, beside] = [alone, beside].map(median);
    let what = format!("1,000 claims and releases beside a stuck one: {beside:.2} s, alone {alone:.2} s");
    report.figure(&what, beside / alone, "x", Some(1.1));
}
