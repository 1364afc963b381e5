//! `pillion-nomad` and `pillion audit` on 1,000 nodes. Nomad is a fake, since so many cannot be run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_tests::{FakeHttp, Registry, World, run as run_to_end, until};
use serde_json::{Value, json};

use crate::usage::{cpu_seconds, peak_mib};
use crate::{Report, built, launch, serving};

const NODES: usize = 1000;
const JOB: &str = include_str!("../../deploy/nomad/bridge.nomad.hcl");

/// By node id, the dynamic meta.
type Pins = Arc<Mutex<BTreeMap<String, Value>>>;

async fn fake_nomad(template: String, pins: Pins) -> FakeHttp {
    let configured = json!({"connect.sidecar_image": template, "connect.gateway_image": template});
    let stubs = Value::from_iter(
        (0..NODES)
            .map(|n| json!({"ID": format!("n{n}"), "Name": format!("n{n}"), "Status": "ready", "ModifyIndex": 1})),
    );
    FakeHttp::start(move |request, _| {
        let target = request.split(' ').nth(1).unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let body = match (path, path.strip_prefix("/v1/node/")) {
            (_, Some(id)) => {
                let processor = if id.ends_with(['0', '2', '4', '6', '8']) { "arm64" } else { "amd64" };
                let mut attributes = json!({"kernel.name": "linux", "cpu.arch": processor, "driver.docker": "1", "consul.version": "1.8.7", "consul.grpc": "8502"});
                // A real node has about as many.
                (0..55).for_each(|n| attributes[format!("plugins.cni.version.plugin-{n}")] = "1.0.0".into());
                json!({"ID": id, "Name": id, "Attributes": attributes, "Meta": configured})
            }
            ("/v1/client/metadata", _) => {
                let mut pins = pins.lock();
                let dynamic = pins.entry(query.trim_start_matches("node_id=").into()).or_insert(json!({}));
                let sent: Value = serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap_or_default();
                sent["Meta"].as_object().into_iter().flatten().for_each(|(key, value)| dynamic[key] = value.clone());
                json!({"Dynamic": dynamic, "Static": configured})
            }
            ("/v1/nodes", _) => stubs.clone(),
            ("/v1/regions", _) => json!(["global"]),
            _ => json!([]),
        };
        (200, "X-Nomad-Index: 1".into(), body.to_string())
    })
    .await
}

pub(crate) async fn run(report: &mut Report) {
    let (world, pins) = (World::with_consul().await, Pins::default());
    let registry = Registry::start(&world).await;
    registry.release("envoy", "1.14.5", "amd64").await;
    registry.release("envoy", "1.13.6", "arm64").await;
    let nomad = fake_nomad(format!("{}/envoy:v${{NOMAD_envoy_version}}", registry.host()), pins.clone()).await;

    let mut audit = pillion_local::command(built("pillion"));
    audit.args(["audit", "--skip", "pause-images", "--plain-http", registry.host(), "--nomad-addr", &nomad.address]);
    audit.env("CONSUL_HTTP_ADDR", world.consul.address.to_string());
    let began = Instant::now();
    assert!(run_to_end(audit, b"").await.exits(1).out.contains("and 495 more"));
    report.figure("1,000 Nomad nodes: the audit", began.elapsed().as_secs_f64(), "s", None);

    let _resolver = serving(&world, "pillion-resolver", &["--plain-http", registry.host()]).await;
    let (began, bridge) = (Instant::now(), launch(&world, "pillion-nomad", &["--pin", "--nomad-addr", &nomad.address]));
    let is_pinned =
        |meta: &&Value| meta["connect.sidecar_image"].is_string() && meta["connect.gateway_image"].is_string();
    until("every pin", async || pins.lock().values().filter(is_pinned).count() == NODES).await;
    report.figure("1,000 Nomad nodes: all pinned", began.elapsed().as_secs_f64(), "s", None);
    // Past the first resync.
    tokio::time::sleep(Duration::from_secs(70)).await;
    let writes = nomad.requests().iter().filter(|request| request.starts_with("POST")).count();
    report.figure("1,000 Nomad nodes: writes", writes as f64, "", Some(2.0 * NODES as f64));
    let default = JOB
        .split("variable \"memory\"")
        .nth(1)
        .and_then(|block| block.split_whitespace().find_map(|word| word.parse().ok()));
    let peak = peak_mib(&bridge);
    report.figure(&format!("1,000 Nomad nodes: half again of the peak, {peak:.1}"), peak * 1.5, "MiB", default);
    report.figure("1,000 Nomad nodes: CPU time", cpu_seconds(&bridge), "s", Some(15.0));
}
