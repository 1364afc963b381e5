//! Times a rollout over 1,000 fake nodes, beside a script that publishes the same batches and waits for them.

use std::collections::HashMap;
use std::time::Instant;

use futures::StreamExt;
use pillion_tests::{FakeNodes, World};
use serde_json::{Value, json};

use crate::limits::default_of;
use crate::usage::peak_mib;
use crate::{Report, median, serving, time_until};

const NODES: usize = 1000;
const TURNS: usize = 7;

fn image(version: usize, node: &str) -> Value {
    let name = format!("hub.test/{node}/envoy:v${{NOMAD_envoy_version}}");
    json!({"platform": "linux/arm64", "versions": [format!("1.30.{version}")], "verify": "off", "image": name})
}

/// Gives its time in ms.
async fn script(world: &World, version: usize, batch: usize) -> f64 {
    let mut statuses = world.bus.0.subscribe("pillion.status.image.*.scripted").await.unwrap();
    let (began, nodes) = (Instant::now(), Vec::from_iter((0..NODES).map(FakeNodes::name)));
    for batch in [&nodes[..1]].into_iter().chain(nodes[1..].chunks(batch)) {
        let send = async |node: &String| {
            (node.clone(), world.bus.apply(&format!("image.{node}.scripted"), &image(version, node)).await)
        };
        let mut awaited: HashMap<_, _> = futures::stream::iter(batch).map(send).buffer_unordered(64).collect().await;
        while !awaited.is_empty() {
            let status: Value = serde_json::from_slice(&statuses.next().await.unwrap().payload).unwrap();
            let node = status["scope"].as_str().unwrap();
            if status["state"] == "ready" && status["generation"].as_u64() == awaited.get(node).copied() {
                awaited.remove(node);
            }
        }
    }
    began.elapsed().as_secs_f64() * 1000.0
}

pub(crate) async fn run(report: &mut Report) {
    let world = World::new().await;
    let _nodes = FakeNodes::start(&world, NODES, |_| json!({})).await;
    let _resolver = serving(&world, "pillion-resolver", &[]).await;
    let service = serving(&world, "pillion-rollout", &[]).await;
    let mut version = 0;
    let mut turn = async |batch: usize| {
        version += 1;
        let template = json!({"kind": "image", "name": "rolled", "spec": image(version, "${node.name}")});
        let message = json!({"spec": {"nodes": {}, "template": template, "batch": batch}});
        (time_until(&world, "rollout.shop.envoy", &message, "ready").await, script(&world, version, batch).await)
    };
    // The first turn makes the resources, and the others change them.
    turn(NODES).await;
    for batch in [250, 50] {
        let mut times = Vec::new();
        for _ in 0..TURNS {
            times.push(turn(batch).await);
        }
        let (ours, scripted) = times.into_iter().unzip();
        let (ours, scripted) = (median(ours), median(scripted));
        let what = format!("1,000 nodes, batches of {batch}: {ours:.0} ms, a script {scripted:.0} ms");
        report.figure(&what, ours / scripted, "x", Some(1.5));
    }
    report.figure("the service's peak memory", peak_mib(&service), "MiB", Some(default_of("ROLLOUT_MEMORY")));
}
