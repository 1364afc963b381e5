//! What each container needs under load, beside the limits that `deploy/compose.yaml` gives it by default.

use futures::StreamExt;
use pillion_tests::{World, until};
use serde_json::{Value, json};

use crate::usage::{cpu_seconds, peak_mib};
use crate::{Report, launch, launch_plugin, serving};

const COMPOSE: &str = include_str!("../../deploy/compose.yaml");
/// The CPU limit must let a service take on the whole load within one resync.
const SECONDS: f64 = 60.0;

pub(crate) fn default_of(variable: &str) -> f64 {
    let (_, rest) = COMPOSE.split_once(&format!("${{{variable}:-")).unwrap();
    rest.split(['m', '}']).next().unwrap().parse().unwrap()
}

fn load() -> impl Iterator<Item = (String, Value)> {
    let image = |n| {
        let spec = json!({"platform": "linux/arm64", "versions": ["1.30.0"], "verify": "off"});
        (format!("image.node-{}.envoy-{n}", n % 200), spec)
    };
    let gateway = |n| {
        let listener = json!({"port": 80, "services": [{"name": format!("s{n}")}]});
        (format!("ingress.dc1.g{n}"), json!({"entry": {"listeners": [listener]}}))
    };
    let proxy = |n| {
        let sidecar = json!({"sidecar_service": {"check": {"ttl": "1h"}}});
        (format!("proxy.n1.p{n}"), json!({"services": [{"name": format!("p{n}"), "port": 80, "connect": sidecar}]}))
    };
    let volume =
        |n| (format!("volume.dir.v{n}"), json!({"external_id": format!("v{n}"), "access_mode": "single-node-writer"}));
    let claim = |n| (format!("claim.n1.dir.c{n}"), json!({"volume": format!("v{n}")}));
    let cluster = (0..10_000).map(image).chain((0..1000).map(gateway)).chain((0..1000).map(volume));
    cluster.chain((0..200).map(proxy)).chain((0..200).map(claim))
}

pub(crate) async fn run(report: &mut Report) {
    let world = World::with_consul().await;
    let (plugin, flag) = launch_plugin(&world);
    let mut services = vec![("CSI_PLUGIN", plugin)];
    for (name, program, arguments) in [
        ("RESOLVER", "pillion-resolver", &[][..]),
        ("INGRESS", "pillion-ingress", &[]),
        ("CSI_CONTROLLER", "pillion-csi", &["controller", "--plugin", &flag]),
        ("NODE", "pillion-node", &[]),
        ("BOOTSTRAP", "pillion-bootstrap", &[]),
        ("CSI_NODE", "pillion-csi", &["node", "--plugin", &flag]),
    ] {
        services.push((name, serving(&world, program, arguments).await));
    }
    let send = async |(key, spec): (String, Value)| (world.bus.apply(&key, &spec).await, key);
    let sent: Vec<_> = futures::stream::iter(load()).map(send).buffered(64).collect().await;
    for (generation, key) in sent {
        world.bus.reaches(&key, generation, "ready").await;
    }
    let port = pillion_local::Port::reserve().unwrap();
    services.push(("MONITOR", launch(&world, "pillion-monitor", &["--http", &port.address().to_string()])));
    let url = format!("http://{}/readyz", port.address());
    let readiness = async || pillion_tests::http(reqwest::Method::GET, &url, "", String::new()).await;
    until("the monitor", async || readiness().await.is_ok_and(|(status, _)| status == 200)).await;
    tokio::time::sleep(std::time::Duration::from_secs_f64(SECONDS)).await;

    for (name, process) in &services {
        let (peak, limit) = (peak_mib(process), default_of(&format!("{name}_MEMORY")));
        report.figure(
            &format!("{name}_MEMORY is {limit} MiB; half again of the peak, {peak:.1}"),
            peak * 1.5,
            "MiB",
            Some(limit),
        );
        let cores = default_of(&format!("{name}_CPUS"));
        report.figure(&format!("{name}_CPUS is {cores}; CPU time"), cpu_seconds(process), "s", Some(cores * SECONDS));
    }
}
