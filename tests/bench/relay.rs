//! The xDS relay: `run` beside an Envoy that is connected directly, and the bootstrap runner with many real Envoys.

use std::time::{Duration, Instant};

use pillion_local::{Port, Process, command};
use pillion_tests::{Application, Mesh, Sidecar, Traffic, World, path_in, request, until};
use serde_json::{Value, json};

use crate::usage::{peak_mib, resident_mib};
use crate::{Report, built, median, serving};

const ROUNDS: usize = 31;
const ROTATIONS: usize = 100;
const PROXIES: usize = 500;

fn start_run(world: &World, mesh: &Mesh, sidecar: &Sidecar) -> Process {
    let mut run = sidecar.configure(world, mesh, command(built("pillion-bootstrap")));
    run.args(["run", &format!("{}.json", sidecar.name), "--drain-timeout", "0s", "--", "--concurrency", "1"]);
    Process::start(&format!("run-{}", sidecar.name), run, world.directory()).unwrap()
}

async fn start_direct(world: &World, mesh: &Mesh, sidecar: &Sidecar) -> Process {
    let bootstrap = world.path(&format!("{}-bootstrap.json", sidecar.name));
    let mut once = sidecar.configure(world, mesh, command(built("pillion-bootstrap")));
    once.args(["once", &format!("{}.json", sidecar.name), "--output"]).arg(&bootstrap);
    pillion_tests::run(once, b"").await.exits(0);
    mesh.envoy(sidecar.name, bootstrap)
}

/// The time in ms from `began` until a request is answered, or else refused.
async fn time_until(began: Instant, port: &Port, is_answered: bool) -> f64 {
    while request(port.number, None).await.is_ok() != is_answered {
        assert!(began.elapsed() < pillion_tests::PATIENCE, "the mesh does not follow");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    began.elapsed().as_secs_f64() * 1000.0
}

fn compare(report: &mut Report, what: &str, [direct, relayed]: [Vec<f64>; 2]) {
    let (direct, relayed) = (median(direct), median(relayed));
    report.figure(&format!("{what}: {relayed:.0} ms, direct {direct:.0} ms"), relayed / direct, "x", Some(1.1));
}

pub(crate) async fn run_beside_direct(report: &mut Report) {
    let world = World::with_acls().await;
    let (mesh, application) = (Mesh::on(&world).await, Application::start("hello").await);
    let ports = [(); 2].map(|()| Port::reserve().unwrap());
    let api = Sidecar::before("api", application.port);
    let direct = Sidecar::calling("direct", "api", ports[0].number);
    let relayed = Sidecar::calling("relayed", "api", ports[1].number);
    let mut token = world.service_identity("api").await;
    for caller in ["direct", "relayed"] {
        world.service_identity(caller).await;
        world.consul.allow(caller, "api").await;
    }
    let api_run = start_run(&world, &mesh, &api);
    api.until_readyz_says("ok").await;

    // The two take turns, and each starts with its service not registered.
    let mut starts = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let envoy = start_direct(&world, &mesh, &direct).await;
        starts[0].push(time_until(began, &ports[0], true).await);
        drop(envoy);
        world.consul.put("agent/service/deregister/direct", &json!({})).await;

        let began = Instant::now();
        let mut run = start_run(&world, &mesh, &relayed);
        starts[1].push(time_until(began, &ports[1], true).await);
        run.stop().await;
    }
    compare(report, "run, start to the first request", starts);

    // The upstream is redirected to nowhere and back, which both callers' Envoys hear of through xDS.
    let redirect = json!({"Kind": "service-resolver", "Name": "api", "Redirect": {"Service": "nowhere"}});
    let _callers = (start_direct(&world, &mesh, &direct).await, start_run(&world, &mesh, &relayed));
    futures::future::join_all(ports.iter().map(|port| time_until(Instant::now(), port, true))).await;
    let mut changes = [Vec::new(), Vec::new()];
    for is_in in [false, true].repeat(ROUNDS) {
        let began = Instant::now();
        if is_in {
            world.consul.delete("config/service-resolver/api").await;
        } else {
            world.consul.put("config", &redirect).await;
        }
        let took = futures::future::join_all(ports.iter().map(|port| time_until(began, port, is_in))).await;
        changes.iter_mut().zip(took).for_each(|(all, took)| all.push(took));
    }
    compare(report, "run, a change in Consul to its effect", changes);

    rotations(report, &world, &api, &mut token, &ports).await;
    report.figure("run, peak memory", peak_mib(&api_run), "MiB", Some(10.0));
}

/// `relayed` sends steady requests, and `direct` is denied straight after each rotation.
async fn rotations(
    report: &mut Report,
    world: &World,
    api: &Sidecar,
    token: &mut Value,
    [direct, relayed]: &[Port; 2],
) {
    let (traffic, mut slowest) = (Traffic::to(relayed.number).await, 0f64);
    for _ in 0..ROTATIONS {
        let streams = api.metric("pillion_xds_streams_total").await;
        *token = world.rotate("api", token).await;
        let began = Instant::now();
        world.consul.deny("direct", "api").await;
        slowest = slowest.max(time_until(began, direct, false).await);
        world.consul.allow("direct", "api").await;
        time_until(began, direct, true).await;
        until("a new stream", async || api.metric("pillion_xds_streams_total").await > streams).await;
    }
    let (sent, failed) = traffic.stop().await;
    report.figure(
        &format!("run, {ROTATIONS} rotations: failed of {sent} requests"),
        failed.len() as f64,
        "",
        Some(0.0),
    );
    report.figure("run, the slowest deny after a rotation", slowest / 1000.0, "s", Some(1.0));
}

pub(crate) async fn many_in_the_service(report: &mut Report) {
    let world = World::with_consul().await;
    let mesh = Mesh::on(&world).await;
    let runner = serving(&world, "pillion-bootstrap", &["--grpc-addr", &mesh.grpc_address().to_string()]).await;
    let ports = Vec::from_iter((0..PROXIES).map(|_| [(); 2].map(|()| Port::reserve().unwrap())));
    let apply = async |index: usize, relay: bool| {
        let [public, admin] = &ports[index];
        let sidecar = json!({"port": public.number, "check": {"ttl": "1h", "status": "passing"}});
        let service = json!({"id": format!("web-{index}"), "name": "web", "address": "127.0.0.1", "port": 1000 + index, "connect": {"sidecar_service": sidecar}});
        let spec = json!({"relay": relay, "admin_bind": admin.address(), "services": [service]});
        world.bus.apply_until(&format!("proxy.n1.web-{index}"), &spec, "ready").await
    };
    for index in 0..PROXIES {
        apply(index, false).await;
    }
    let before = resident_mib(&runner);

    let mut envoys = Vec::new();
    for index in 0..PROXIES {
        envoys.push(mesh.envoy(&index.to_string(), path_in(&apply(index, true).await)));
        world.bus.status_where(&format!("proxy.n1.web-{index}"), |status| status["result"]["accepted"] == true).await;
    }
    let after = resident_mib(&runner);
    let what = format!("{PROXIES} relayed proxies: {after:.1} MiB, {before:.1} with no relay; more for each");
    report.figure(&what, (after - before) * 1024.0 / PROXIES as f64, "KiB", Some(100.0));
}
