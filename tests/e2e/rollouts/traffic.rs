//! A rollout under steady requests through real Envoys. The three nodes share one Consul agent.

use pillion_local::Port;
use pillion_tests::{Application, Mesh, Traffic, path_in, until_answered};

use super::*;
use crate::mesh::{Ports, envoy_from_the_service, sidecar, start_bootstrap_service};

fn clients(token: &str) -> Value {
    let upstreams = json!([{"destination_name": "api", "local_bind_port": "${node.meta.upstream}"}]);
    let sidecar = json!({"port": "${node.meta.public}", "proxy": {"upstreams": upstreams}, "check": {"ttl": "1h", "status": "passing"}});
    let service = json!({"id": "client-${node.name}", "name": "client", "address": "127.0.0.1", "port": 1, "connect": {"sidecar_service": sidecar}});
    let proxy =
        json!({"token": token, "relay": true, "admin_bind": "127.0.0.1:${node.meta.admin}", "services": [service]});
    json!({"nodes": {}, "template": {"kind": "proxy", "name": "client", "spec": proxy}})
}

#[tokio::test]
async fn a_proxy_whose_token_is_wrong_fails_no_request_on_the_other_two_nodes() {
    let world = World::with_acls().await;
    let (mesh, application, api) = (Mesh::on(&world).await, Application::start("hello").await, Ports::reserve());
    let _bootstrap = start_bootstrap_service(&world, &mesh).await;
    let _api = envoy_from_the_service(&world, &mesh, "api", &sidecar("api", application.port, &api, json!({}))).await;
    world.consul.allow("client", "api").await;
    world.service_identity("client").await;
    world.write("secrets/wrong", "11111111-2222-4333-8444-555555555555");

    let nodes = ["a", "b", "c"].map(|name| (name, Ports::reserve(), Port::reserve().unwrap()));
    let mut services = vec![world.service("rollout", &["rollout"]).up().await];
    for (node, Ports { public, admin }, upstream) in &nodes {
        let on_node = |name| {
            let service = world.service(&format!("{name}-{node}"), &[name]).with("PILLION_NODE", node);
            let service = service.with("PILLION_STATE_DIR", world.path(node).display()).with("PILLION_RESYNC", "2s");
            let service = service.with("PILLION_OUTPUT_DIR", world.path(&format!("proxies-{node}")).display());
            service.with("CONSUL_GRPC_ADDR", mesh.grpc_address()).up()
        };
        services.extend([on_node("node").await, on_node("bootstrap").await]);
        let meta = [("public", public), ("admin", admin), ("upstream", upstream)]
            .map(|(key, port)| (key, port.number.to_string()));
        let spec = json!({"meta": Value::from_iter(meta)});
        world.bus.status_where(&format!("node.{node}.agent"), |_| true).await;
        world.bus.apply(&format!("node.{node}.agent"), &spec).await;
        world.bus.status_where(&format!("node.{node}.agent"), |status| status["result"]["meta"] == spec["meta"]).await;
    }
    assert_eq!(counts(&world.bus.apply_until(KEY, &clients("client"), "ready").await), [3, 3, 3, 0]);
    let proxy = async |node: &str| world.bus.status(&format!("proxy.{node}.client")).await.unwrap();
    let mut envoys = Vec::new();
    for (node, ..) in &nodes {
        envoys.push(mesh.envoy(node, path_in(&proxy(node).await)));
    }

    let traffic = [Traffic::to(nodes[1].2.number).await, Traffic::to(nodes[2].2.number).await];
    let generations = async || [proxy("b").await["generation"].take(), proxy("c").await["generation"].take()];
    let before = generations().await;
    let failed = world.bus.apply_until(KEY, &clients("wrong"), "RolloutReverted").await;
    assert_has(&failed["message"], "reverted, since the node `a` failed: TokenNotFound");
    for requests in traffic {
        requests.assert_none_failed().await;
    }
    assert_eq!(generations().await, before);
    assert_eq!(until_answered(nodes[0].2.number, None).await, "hello");
}
