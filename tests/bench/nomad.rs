//! `pillion-nomad` and `pillion audit` on 1,000 nodes. Nomad is a fake, since so many cannot be run. Consul is real.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;
use pillion_tests::{FakeHttp, Registry, World, assert_has, run as run_to_end, until};
use serde_json::{Value, json};

use crate::usage::{cpu_seconds, peak_mib};
use crate::{Report, built, launch, serving};

const NODES: usize = 1000;
const JOB: &str = include_str!("../../deploy/nomad/bridge.nomad.hcl");

/// By node id, the dynamic meta.
type Pins = Arc<Mutex<BTreeMap<String, Value>>>;

const COPIES: usize = 10;

fn allocation_id(job: usize, copy: usize) -> String {
    format!("{job:08}-{copy:04}-4000-8000-000000000000")
}

/// There is a job for each node, with ten allocations on the nodes from that one on.
fn node_of(job: usize, copy: usize, nodes: usize) -> String {
    format!("n{}", (job + copy) % nodes)
}

/// Each job's sidecar calls the first job.
fn job(id: &str) -> Value {
    let sidecar = json!({"Proxy": {"Upstreams": [{"DestinationName": "j0"}]}});
    let proxy = json!({"Name": "proxy", "Kind": format!("connect-proxy:{id}"), "Config": {"image": "${meta.connect.sidecar_image}"}});
    let group = json!({"Name": "main", "Count": COPIES, "Services": [{"Name": id, "Connect": {"SidecarService": sidecar}}], "Tasks": [{"Name": "app"}, proxy]});
    json!({"ID": id, "Namespace": "default", "Type": "service", "TaskGroups": [group]})
}

fn allocations(nodes: usize) -> Value {
    // A real event has about twenty more fields.
    let event = |kind| Value::from_iter((0..20).map(|n| (format!("Field{n}"), "")).chain([("Type".into(), kind)]));
    let task = json!({"State": "running", "Events": (["Received", "Task Setup", "Driver", "Started"].map(event))});
    let allocation = |job, copy| {
        json!({
            "ID": allocation_id(job, copy), "Name": format!("j{job}.main[{copy}]"), "Namespace": "default", "JobID": format!("j{job}"),
            "TaskGroup": "main", "NodeID": node_of(job, copy, nodes), "DesiredStatus": "run", "ClientStatus": "running",
            "TaskStates": {"app": task, "proxy": task},
        })
    };
    (0..nodes * COPIES).map(|n| allocation(n / COPIES, n % COPIES)).collect()
}

/// Registers each allocation's service and sidecar.
async fn fill_catalog(world: &World, nodes: usize) {
    let mut steps = Vec::new();
    for (job, copy) in (0..nodes * COPIES).map(|n| (n / COPIES, n % COPIES)) {
        let (id, name) = (format!("_nomad-task-{}-group-main-j{job}-80", allocation_id(job, copy)), format!("j{job}"));
        let sidecar = json!({"ID": format!("{id}-sidecar-proxy"), "Service": format!("{name}-sidecar-proxy"), "Kind": "connect-proxy", "Port": 81, "Proxy": {"DestinationServiceName": name}});
        for service in [json!({"ID": id, "Service": name, "Port": 80}), sidecar] {
            steps.push(json!({"Node": node_of(job, copy, nodes), "Address": "127.0.0.1", "Service": service}));
        }
    }
    let register = async |step| drop(world.consul.put("catalog/register", step).await);
    futures::stream::iter(&steps).for_each_concurrent(16, register).await;
}

async fn fake_nomad(nodes: usize, template: String, pins: Pins) -> FakeHttp {
    let configured = json!({"connect.sidecar_image": template, "connect.gateway_image": template});
    let stubs = Value::from_iter(
        (0..nodes)
            .map(|n| json!({"ID": format!("n{n}"), "Name": format!("n{n}"), "Status": "ready", "ModifyIndex": 1})),
    );
    let allocations = allocations(nodes).to_string();
    FakeHttp::start(move |request, _| {
        let target = request.split(' ').nth(1).unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let body = match (path, path.strip_prefix("/v1/node/")) {
            (_, Some(id)) => {
                let processor = if id.ends_with(['0', '2', '4', '6', '8']) { "arm64" } else { "amd64" };
                let mut attributes = json!({
                    "kernel.name": "linux", "cpu.arch": processor, "driver.docker": "1",
                    "consul.version": "1.8.7", "consul.grpc": "8502", "consul.datacenter": "dc1", "unique.consul.name": id,
                });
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
            ("/v1/namespaces", _) => json!([{"Name": "default"}]),
            ("/v1/jobs", _) if query.contains("default") => (0..nodes).map(|n| json!({"ID": format!("j{n}")})).collect(),
            ("/v1/allocations", _) => return (200, String::new(), allocations.clone()),
            _ => path.strip_prefix("/v1/job/").map_or(json!([]), job),
        };
        (200, "X-Nomad-Index: 1".into(), body.to_string())
    })
    .await
}

/// Returns the fake, and the median of three audits' seconds.
async fn time_audit(world: &World, registry: &Registry, nodes: usize, pins: Pins) -> (FakeHttp, f64) {
    let nomad = fake_nomad(nodes, format!("{}/envoy:v${{NOMAD_envoy_version}}", registry.host()), pins).await;
    fill_catalog(world, nodes).await;
    let mut seconds = Vec::new();
    for _ in 0..3 {
        let mut audit = pillion_local::command(built("pillion"));
        audit.args([
            "audit",
            "--skip",
            "pause-images",
            "--plain-http",
            registry.host(),
            "--nomad-addr",
            &nomad.address,
        ]);
        audit.env("CONSUL_HTTP_ADDR", world.consul.address.to_string());
        let (began, ended) = (Instant::now(), run_to_end(audit, b"").await.exits(1));
        seconds.push(began.elapsed().as_secs_f64());
        assert_has(ended.out, &format!("and {} more", nodes / 2 - 5));
        assert_has(
            ended.err,
            &format!(
                "1 finding, 0 unchecked, pause-images skipped; saw {nodes} nodes, {nodes} jobs and {}",
                nodes * COPIES
            ),
        );
    }
    seconds.sort_by(f64::total_cmp);
    (nomad, seconds[1])
}

pub(crate) async fn run(report: &mut Report) {
    let (world, pins) = (World::with_consul().await, Pins::default());
    let registry = Registry::start(&world).await;
    registry.release("envoy", "1.14.5", "amd64").await;
    registry.release("envoy", "1.13.6", "arm64").await;
    let (_, tenth) = time_audit(&World::with_consul().await, &registry, NODES / 10, Pins::default()).await;
    let (nomad, whole) = time_audit(&world, &registry, NODES, pins.clone()).await;
    report.figure("100 Nomad nodes: the audit", tenth, "s", None);
    report.figure("1,000 Nomad nodes: the audit", whole, "s", Some(5.0));
    report.figure("1,000 Nomad nodes: the audit, over that of 100", whole / tenth, "times", Some(12.0));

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
