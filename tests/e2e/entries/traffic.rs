//! Requests through real Envoys that are steered by entries.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_local::{Port, Process};
use pillion_tests::{Application, Mesh, Service, Traffic, World, path_in, request, until, until_answered};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::mesh::{Ports, client_of_api, envoy_from_the_service, sidecar, start_bootstrap_service};

async fn start_mesh() -> (World, Mesh, [Service; 2]) {
    let world = World::with_acls().await;
    let mesh = Mesh::on(&world).await;
    let writer = writer(&world).with("CONSUL_HTTP_TOKEN", &world.consul.token).up().await;
    let bootstrap = start_bootstrap_service(&world, &mesh).await;
    (world, mesh, [writer, bootstrap])
}

/// Starts an application that answers with its own name, behind a sidecar that lets `client` in.
async fn backend(world: &World, mesh: &Mesh, name: &str, client: &str) -> (Application, Process, Ports) {
    let (application, ports) = (Application::start(name).await, Ports::reserve());
    world.consul.allow(client, name).await;
    let envoy = envoy_from_the_service(world, mesh, name, &sidecar(name, application.port, &ports, json!({}))).await;
    (application, envoy, ports)
}

#[tokio::test]
async fn a_route_and_a_split_that_were_applied_as_files_steer_requests() {
    let (world, mesh, _services) = start_mesh().await;
    std::fs::create_dir(world.path("mesh")).unwrap();
    let split = |old: u8| {
        let splits = format!("Splits {{ Weight = {old} }}\nSplits {{ Weight = {}, Service = \"canary\" }}", 100 - old);
        world.write("mesh/a-split.hcl", format!("Kind = \"service-splitter\"\nName = \"api\"\n{splits}"));
    };
    split(50);
    let route = "{match: {http: {header: [{name: ':authority', exact: admin.test}]}}, destination: {service: admin}}";
    world.write("mesh/b-route.yaml", format!("apiVersion: consul.hashicorp.com/v1alpha1\nkind: ServiceRouter\nmetadata: {{name: api}}\nspec: {{routes: [{route}]}}"));
    world.write(
        "mesh/c-agent.hcl",
        r#"config_entries { bootstrap { kind = "proxy-defaults" name = "global" config { protocol = "http" } } }"#,
    );
    cli(&world, "apply -f mesh --wait", "").await.exits(0);

    let mut backends = Vec::new();
    for name in ["api", "canary", "admin"] {
        backends.push(backend(&world, &mesh, name, "client").await);
    }
    let (client, upstream) = (Ports::reserve(), Port::reserve().unwrap());
    let _client = envoy_from_the_service(&world, &mesh, "client", &client_of_api(&client, &upstream, "http")).await;
    assert_eq!(until_answered(upstream.number, Some("admin.test")).await, "admin");
    let mut answers = BTreeSet::new();
    until("both sides of the split", async || {
        answers.insert(until_answered(upstream.number, None).await) && answers.len() == 2
    })
    .await;
    assert_eq!(Vec::from_iter(answers), ["api", "canary"]);

    split(0);
    cli(&world, "apply -f mesh --wait", "").await.exits(0);
    let mut in_a_row = 0;
    until("only the canary", async || {
        in_a_row = if request(upstream.number, None).await == Ok("canary".into()) { in_a_row + 1 } else { 0 };
        in_a_row == 30
    })
    .await;
}

/// Sends each new connection to one port of whichever address is chosen at that moment.
struct LoadBalancer {
    port: u16,
    _server: AbortOnDropHandle<()>,
}

impl LoadBalancer {
    async fn start(chosen: Arc<Mutex<Ipv4Addr>>, to_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let target = SocketAddr::from((*chosen.lock(), to_port));
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await
                });
            }
        });
        Self { port, _server: AbortOnDropHandle::new(server) }
    }
}

/// This is the cut-over that the manual gives.
#[tokio::test]
async fn an_ingress_is_migrated_under_steady_requests_and_none_fails() {
    let (world, mesh, [writer, _bootstrap]) = start_mesh().await;
    if lacks_api_gateways(&world) {
        return;
    }
    let [tcp, http] = [(); 2].map(|()| Port::reserve().unwrap());
    let listeners = json!([{"port": tcp.number, "services": [{"name": "db"}]},
        {"port": http.number, "protocol": "http", "services": [{"name": "web", "hosts": ["*"]}]}]);
    world
        .bus
        .apply_until("ingress.dc1.edge", &json!({"manage_protocols": true, "entry": {"listeners": listeners}}), "ready")
        .await;
    let _backends = (backend(&world, &mesh, "db", "edge").await, backend(&world, &mesh, "web", "edge").await);

    let reads = r#"mesh = "read" service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }"#;
    world.token("edge", &format!(r#"{reads} service "edge" {{ policy = "write" }}"#)).await;
    let gateway = async |kind: &str, address: Ipv4Addr| {
        let ports = Ports::reserve();
        let service =
            json!({"kind": kind, "name": "edge", "id": kind, "address": address, "port": ports.public.number});
        let spec = json!({"token": "edge", "admin_bind": ports.admin.address(), "services": [service]});
        let status = world.bus.apply_until(&format!("proxy.n1.{kind}"), &spec, "ready").await;
        (mesh.envoy(kind, path_in(&status)), ports)
    };
    let (old, new) = (Ipv4Addr::LOCALHOST, Ipv4Addr::new(127, 0, 0, 2));
    let old_envoy = gateway("ingress-gateway", old).await;
    let chosen = Arc::new(Mutex::new(old));
    let (mut balancers, mut traffic) = (Vec::new(), Vec::new());
    for port in [&tcp, &http] {
        balancers.push(LoadBalancer::start(chosen.clone(), port.number).await);
        traffic.push(Traffic::to(balancers.last().unwrap().port).await);
    }

    let printed = cli(&world, "migrate ingress edge", "").await.exits(0).out;
    cli(&world, "apply -f - --wait", &printed).await.exits(0);
    let _new_envoy = gateway("api-gateway", new).await;
    for (port, name) in [(&tcp, "db"), (&http, "web")] {
        let direct = LoadBalancer::start(Arc::new(new.into()), port.number).await;
        assert_eq!(until_answered(direct.port, None).await, name);
    }
    *chosen.lock() = new;
    for requests in &traffic {
        requests.let_some_go_by().await;
    }
    world.bus.delete_and_wait("ingress.dc1.edge").await;
    world.bus.delete_and_wait("proxy.n1.ingress-gateway").await;
    drop(old_envoy);
    writer.passes(20).await;
    for requests in traffic {
        requests.assert_none_failed().await;
    }
    assert_eq!(world.consul.gateway_names().await, [""; 0]);
    cli(&world, "diff -f -", &printed).await.exits(0);
}
