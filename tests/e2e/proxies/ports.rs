//! A proxy's ports are its own.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use pillion_tests::{World, assert_has, eventually, run};
use serde_json::{Value, json};

use super::{KEY, runner, verdict, with_sidecar};

/// An agent that writes each registration to disk is slow enough for many to cross.
async fn with_a_data_directory() -> World {
    let mut world = World::new().await;
    world.agent.config["data_dir"] = world.path("raft").to_str().into();
    for (setting, value) in [("server", json!(true)), ("bootstrap", json!(true)), ("connect", json!({"enabled": true}))]
    {
        world.agent.config[setting] = value;
    }
    world.agent.config["performance"] = json!({"raft_multiplier": 1});
    world.agent.start().await.unwrap();
    world
}

/// Waits for `count` sidecars with a port each, and gives the ports by id.
async fn ports(world: &World, count: usize) -> BTreeMap<String, u64> {
    eventually("a port for each sidecar", async || {
        let services = world.consul.get("agent/services").await;
        let sidecars = services.as_object().unwrap().iter().filter(|(_, service)| service["Kind"] == "connect-proxy");
        let ports = BTreeMap::from_iter(sidecars.map(|(id, service)| (id.clone(), service["Port"].as_u64().unwrap())));
        let is_right = ports.len() == count && BTreeSet::from_iter(ports.values()).len() == count;
        if is_right { Ok(ports) } else { Err(ports) }
    })
    .await
}

fn resources(count: usize) -> String {
    let resource = |index| {
        let name = format!("s{index}");
        json!({"kind": "proxy", "scope": "n1", "name": name, "spec": with_sidecar(&name, json!({}))})
    };
    Value::from_iter((0..count).map(resource)).to_string()
}

#[tokio::test]
async fn sidecars_that_are_applied_together_get_a_port_each() {
    let world = with_a_data_directory().await;
    let _runner = runner(&world).await;
    world.cli(&["apply", "-f", "-", "--wait"], &resources(20)).await.exits(0);
    let services = world.consul.get("agent/services").await;
    let all = BTreeSet::from_iter(services.as_object().unwrap().values().map(|service| service["Port"].as_u64()));
    assert_eq!(all.len(), 20 + 1, "{all:?}");
}

#[tokio::test]
async fn init_containers_that_start_together_get_a_port_each() {
    let world = with_a_data_directory().await;
    let once = async |index| {
        let service = &with_sidecar(&format!("s{index}"), json!({}))["services"][0];
        run(world.hook("once -"), service.to_string().as_bytes()).await.exits(0)
    };
    join_all((0..10).map(once)).await;
    ports(&world, 10).await;
}

#[tokio::test]
async fn each_sidecar_keeps_its_port_when_the_agent_comes_back_empty_and_the_service_restarts() {
    let mut world = World::with_consul().await;
    let mut runner = runner(&world).await;
    world.cli(&["apply", "-f", "-", "--wait"], &resources(7)).await.exits(0);
    // Consul would give the first port that is free, which is now this one's.
    let first = ports(&world, 7).await.into_iter().min_by_key(|(_, port)| *port).unwrap().0;
    world.bus.delete_and_wait(&format!("proxy.n1.{}", first.trim_end_matches("-sidecar-proxy"))).await;
    let before = ports(&world, 6).await;

    world.agent.start().await.unwrap();
    assert_eq!(ports(&world, 6).await, before);
    runner.kill();
    world.agent.start().await.unwrap();
    runner.start();
    assert_eq!(ports(&world, 6).await, before);
}

#[tokio::test]
async fn sidecars_that_already_share_a_port_are_moved_apart() {
    let world = World::with_consul().await;
    let mut runner = runner(&world).await;
    world.cli(&["apply", "-f", "-", "--wait"], &resources(4)).await.exits(0);
    runner.kill();
    for index in 0..4 {
        let meta = world.consul.get(&format!("agent/service/s{index}")).await["Meta"].take();
        let sidecar = json!({"SidecarService": {"Port": 21000}});
        let service = json!({"Name": format!("s{index}"), "Port": 8080, "Meta": meta, "Connect": sidecar});
        world.consul.put("agent/service/register", &service).await;
    }
    runner.start();
    ports(&world, 4).await;
}

#[tokio::test]
async fn a_second_sidecar_on_one_address_and_port_is_refused_even_if_acls_hide_the_first() {
    let world = World::with_acls().await;
    let _runner = runner(&world).await;
    let mut specs = BTreeMap::new();
    for (name, address) in [("web", ""), ("api", "127.0.0.1"), ("db", "192.0.2.1")] {
        world.token(name, &crate::bootstrap::rules(name)).await;
        let mut spec = with_sidecar(name, json!({"port": 21500, "address": address, "check": {"ttl": "1h"}}));
        spec["token"] = name.into();
        specs.insert(name, spec);
    }
    world.bus.apply_until(KEY, &specs["web"], "ready").await;
    world.bus.apply_until("proxy.n1.db", &specs["db"], "ready").await;
    let refused = verdict(&world, "proxy.n1.api", &specs["api"]).await;
    assert_eq!(refused["reason"], "PortConflict");
    assert_has(&refused["message"], "`web-sidecar-proxy`, of the proxy `web`, has port 21500");
    assert!(!world.consul.service_ids().await.contains(&"api".into()));
    assert_eq!(world.bus.status(KEY).await.unwrap()["state"], "ready");

    world.bus.delete_and_wait(KEY).await;
    world.bus.reaches("proxy.n1.api", refused["generation"].as_u64().unwrap(), "ready").await;
}

#[tokio::test]
async fn another_programs_service_on_the_port_is_named_by_the_service_by_once_and_when_it_comes_later() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    let spec = with_sidecar("web", json!({"port": 21500}));
    let generation = world.bus.apply_until(KEY, &spec, "ready").await["generation"].as_u64().unwrap();
    world.consul.put("agent/service/register", &json!({"Name": "squatter", "Port": 21500})).await;
    assert_has(&world.bus.reaches(KEY, generation, "PortConflict").await["message"], "`squatter` has port 21500");

    world.bus.delete_and_wait(KEY).await;
    let once = run(world.hook("once - -timeout 0s"), spec["services"][0].to_string().as_bytes()).await.exits(1);
    assert_has(once.err, "PortConflict: `squatter` has port 21500");
    assert_eq!(world.consul.service_ids().await, ["squatter"]);
}

#[tokio::test]
async fn two_proxies_can_swap_their_ports_and_a_renamed_one_keeps_its_own() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    for [(one, its_port), (other, other_port)] in
        [[("a", 21500), ("b", 21501)], [("a", 21501), ("b", 21500)], [("c", 21501), ("b", 21500)]]
    {
        let first = world.bus.apply("proxy.n1.first", &with_sidecar(one, json!({"port": its_port}))).await;
        world.bus.apply_until("proxy.n1.second", &with_sidecar(other, json!({"port": other_port})), "ready").await;
        world.bus.reaches("proxy.n1.first", first, "ready").await;
        assert_eq!(ports(&world, 2).await[&format!("{one}-sidecar-proxy")], its_port);
    }
}

#[tokio::test]
async fn two_listeners_of_one_proxy_on_one_port_are_refused_by_its_number() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    let upstream = |port: u16| json!([{"destination_name": "api", "local_bind_port": port}]);
    for (sidecar, port, word) in [
        (json!({"port": 21500, "proxy": {"upstreams": upstream(21500)}}), 21500, "rejected"),
        (json!({"proxy": {"upstreams": upstream(19000)}}), 19000, "rejected"),
        (json!({"proxy": {"upstreams": upstream(8080)}}), 8080, "rejected"),
        (json!({"port": 19000}), 19000, "rejected"),
        (
            json!({"proxy": {"upstreams": upstream(9102), "config": {"envoy_prometheus_bind_addr": ":9102"}}}),
            9102,
            "PortConflict",
        ),
        // The port that Consul chooses.
        (json!({"proxy": {"upstreams": upstream(21000)}}), 21000, "PortConflict"),
    ] {
        let status = verdict(&world, KEY, &with_sidecar("web", sidecar)).await;
        assert!(status["state"] == word || status["reason"] == word, "{status:#}");
        assert_has(&status["message"], &format!("port {port}"));
    }
}

#[tokio::test]
async fn two_proxies_with_one_admin_address_are_both_warned_until_one_moves() {
    let world = World::with_consul().await;
    let _runner = world.service("bootstrap", &["bootstrap"]).with("PILLION_RESYNC", "1h").up().await;
    assert_eq!(world.bus.apply_until(KEY, &with_sidecar("web", json!({})), "ready").await["warnings"], json!([]));
    let mut spec = with_sidecar("api", json!({}));
    let second = world.bus.apply_until("proxy.n1.api", &spec, "ready").await;
    assert_eq!(second["warnings"][0]["reason"], "PortConflict");
    assert_has(&second["warnings"][0]["message"], "127.0.0.1:19000");
    world.bus.status_where(KEY, |status| status["warnings"] == second["warnings"]).await;

    spec["admin_bind"] = "127.0.0.1:19001".into();
    assert_eq!(world.bus.apply_until("proxy.n1.api", &spec, "ready").await["warnings"], json!([]));
    world.bus.status_where(KEY, |status| status["warnings"] == json!([])).await;
}

#[tokio::test]
async fn no_listener_may_take_the_port_of_another_proxy_or_of_the_agent() {
    let world = World::with_consul().await;
    let http = world.consul.address.to_string();
    let _runner = world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_ADDR", &http).up().await;
    let mut api = with_sidecar("api", json!({"port": 21500}));
    (api["services"][0]["port"], api["admin_bind"]) = (9000.into(), "127.0.0.1:19001".into());
    world.bus.apply_until("proxy.n1.api", &api, "ready").await;
    let upstream = |port: u16| json!({"upstreams": [{"destination_name": "api", "local_bind_port": port}]});
    let exposed = json!([{"path": "/up", "local_path_port": 8080, "listener_port": 21500}]);
    let (theirs, agents) = ("port 21500, as `api-sidecar-proxy` does", "as the Consul agent does");
    for (port, proxy, words) in [
        (21501, json!({"config": {"bind_port": 21500}}), theirs),
        (21501, json!({"config": {"envoy_prometheus_bind_addr": "0.0.0.0:21500"}}), theirs),
        (21501, json!({"expose": {"paths": exposed}}), theirs),
        (21501, upstream(21500), theirs),
        (21501, upstream(world.consul.address.port()), agents),
        (world.agent.grpc_address().port(), json!({}), agents),
    ] {
        let spec = with_sidecar("web", json!({"port": port, "proxy": proxy, "check": {"ttl": "1h"}}));
        let status = verdict(&world, KEY, &spec).await;
        assert_eq!(status["reason"], "PortConflict", "{spec}");
        assert_has(&status["message"], words);
        world.bus.delete_and_wait(KEY).await;
        let service = spec["services"][0].to_string();
        assert_has(run(world.hook("once - -timeout 0s"), service.as_bytes()).await.exits(1).err, words);
        assert_has(
            world.cli(&["doctor", "--proxy-id", "web-sidecar-proxy", "--http-addr", &http], "").await.exits(1).out,
            words,
        );
        world.consul.put("agent/service/deregister/web", &json!({})).await;
    }

    // Whether the application binds loopback is not known.
    let mut spec = with_sidecar("web", json!({"port": 21501, "proxy": upstream(9000)}));
    assert_has(&world.bus.apply_until(KEY, &spec, "ready").await["warnings"][0]["message"], "`api` has that port too");
    // An Envoy in a network of its own meets none of them.
    spec["services"][0]["connect"]["sidecar_service"]["proxy"] = upstream(21500);
    spec["xds_address"] = "192.0.2.1:8502".into();
    spec["probe_address"] = world.agent.grpc_address().to_string().into();
    assert_eq!(world.bus.apply_until(KEY, &spec, "ready").await["warnings"], json!([]));
}

#[tokio::test]
async fn of_two_ingress_gateways_with_a_listener_on_one_port_the_second_waits() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    let mut statuses = Vec::new();
    for (name, port) in [("east", 8441), ("west", 8442)] {
        let listeners = json!([{"Port": 8080, "Protocol": "tcp", "Services": [{"Name": format!("{name}-shop")}]}]);
        world.consul.put("config", &json!({"Kind": "ingress-gateway", "Name": name, "Listeners": listeners})).await;
        let gateway = json!({"kind": "ingress-gateway", "name": name, "port": port});
        let spec = json!({"services": [gateway], "ready_bind": format!("127.0.0.1:{port}")});
        statuses.push(verdict(&world, &format!("proxy.n1.{name}"), &spec).await);
    }
    assert_eq!([&statuses[0]["state"], &statuses[1]["reason"]], ["ready", "PortConflict"]);
    assert_has(&statuses[1]["message"], "port 8080, as the proxy `east` does");
    world.bus.delete_and_wait("proxy.n1.east").await;
    world.bus.reaches("proxy.n1.west", statuses[1]["generation"].as_u64().unwrap(), "ready").await;
}

#[tokio::test]
async fn once_says_when_its_token_cannot_see_whether_a_named_port_is_free() {
    let world = World::with_acls().await;
    let service = with_sidecar("web", json!({"port": 21500}))["services"][0].to_string();
    for (more, is_warned) in [("", true), (r#"service_prefix "" { policy = "read" }"#, false)] {
        world.token("web", &format!("{} {more}", crate::bootstrap::rules("web"))).await;
        let said = run(world.hook("once - -token-file secrets/web"), service.as_bytes()).await.exits(0).err;
        assert_eq!(said.contains("it cannot be shown that port 21500 is free"), is_warned, "{said}");
    }
}
