//! Sidecars, gateways and native tasks.

use std::collections::BTreeSet;

use futures::StreamExt;
use pillion_tests::{FakeAds, Mesh, PATIENCE, Service, World, assert_has, eventually, until};
use serde_json::{Value, json};

use super::images::{self, REAL_ENVOY, WITH_CONSUL};
use super::site::{Services, Site, is_lacking, output};
use super::{mapped, task};
use crate::repository;

#[tokio::test]
async fn in_the_example_a_request_crosses_mtls_until_an_intention_denies_it() {
    if is_lacking() {
        return;
    }
    let world = World::with_acls().await;
    let mesh = Mesh::on(&world).await;
    let site = Site::new(&world, "dev").await;
    images::build(REAL_ENVOY).await;
    let reader = world.token("reader", r#"agent_prefix "" { policy = "read" }"#).await;
    let (_services, _resolver) = futures::join!(
        site.start_with(&world, |service| service.with("CONSUL_GRPC_ADDR", mesh.grpc_address())),
        world.service("resolver", &["resolver"]).with("CONSUL_HTTP_TOKEN", reader["SecretID"].as_str().unwrap()).up()
    );
    world.bus.apply_until("node.dev.agent", &json!({"meta": {"connect.sidecar_image": REAL_ENVOY}}), "ready").await;
    world.consul.allow("visitor", "menu").await;

    let example = pillion_files::File::open(&repository("examples/mesh/groups.yaml")).unwrap();
    let mut groups = Vec::from_iter(example.items().map(|item| item.value.clone()));
    let mut tokens = Vec::new();
    for group in &mut groups {
        group["spec"]["tasks"][0]["config"]["image"] = images::TOOLS.into();
        group["spec"]["shutdown_delay"] = "0s".into();
        let service = &mut group["spec"]["services"][0];
        tokens.push(world.service_identity(service["name"].as_str().unwrap()).await);
        service["token"] = service["name"].clone();
        service["connect"]["sidecar_task"] = json!({"resources": {"memory": 96}});
    }
    let file = json!(groups).to_string();
    world.cli(&["apply", "-f", "-", "--wait"], &file).await.exits(0);
    site.until_it_says(&world, "visitor", "client", "soup").await;

    let menu = world.bus.status("workload.dev.menu").await.unwrap();
    let sidecar = format!("pillion-{}-connect-proxy-menu", menu["result"]["id"].as_str().unwrap());
    assert_eq!(
        output(&format!("docker inspect --format {{{{.HostConfig.Memory}}}} {sidecar}")).trim(),
        (96 << 20).to_string()
    );
    assert!(
        !super::fetch(&mapped(&menu, "connect-proxy-menu")).await.is_ok_and(|page| page == "soup"),
        "it answers without TLS"
    );

    // Both tokens are replaced and revoked, which no request and no Envoy notices.
    let page_count = async || site.logs(&world, "visitor", "client").await.out.matches("soup").count();
    let (said, envoy) =
        (site.logs(&world, "visitor", "client").await.out, output(&format!("docker ps -qf name={sidecar}")));
    for (name, old) in ["menu", "visitor"].into_iter().zip(&tokens) {
        world.rotate(name, old).await;
    }
    until("more pages", async || page_count().await >= said.matches("soup").count() + 3).await;
    assert!(!site.logs(&world, "visitor", "client").await.out[said.len()..].contains("refused"));
    assert_eq!(output(&format!("docker ps -qf name={sidecar}")), envoy);

    world.consul.deny("visitor", "menu").await;
    site.until_it_says(&world, "visitor", "client", "refused").await;
    world.consul.allow("visitor", "menu").await;
    site.until_it_says(&world, "visitor", "client", "soup").await;

    assert!(!world.cli(&["export"], "").await.exits(0).out.contains("kind: proxy"));
    world.cli(&["delete", "-f", "-", "--wait"], &file).await.exits(0);
}

#[tokio::test]
async fn a_real_envoy_reaches_the_xds_server_as_a_sidecar_and_as_a_gateway() {
    if is_lacking() {
        return;
    }
    let world = World::with_acls().await;
    let mut site = Site::new(&world, "n1").await;
    site.state.push("so/deep/that/the/path/of/a/socket/in/it/is/far/over/what/the/kernel/takes");
    images::build(REAL_ENVOY).await;
    let rules = r#"service_prefix "" { policy = "write" }"#;
    let token = world.token("mesh", rules).await["SecretID"].take();
    // The fake server shows which token each Envoy comes with.
    let ads = FakeAds::start(&world.path("ads.sock"), None).await;
    let (services, _resolver) = futures::join!(
        site.start_with(&world, |service| service.with("CONSUL_GRPC_ADDR", ads.address)),
        world.service("resolver", &["resolver"]).up()
    );

    let group = |mode: &str, mut connect: Value, tasks: Value| {
        connect["sidecar_task"] = json!({"config": {"image": REAL_ENVOY}});
        let service = json!({"name": "web", "port": "web", "token": "mesh", "connect": connect});
        json!({"network": {"mode": mode, "ports": {"web": {}}}, "services": [service], "tasks": tasks, "shutdown_delay": "0s"})
    };
    let gateway = json!({"gateway": {"ingress": {}}});
    let mut statuses = Vec::new();
    for (name, spec, suffix) in [
        (
            "sidecar",
            group("bridge", json!({"sidecar_service": {}}), json!([task("app", "exec", "date +%s%N; exec sleep 1h")])),
            "-sidecar-proxy",
        ),
        ("bridged", group("bridge", gateway.clone(), json!([])), ""),
        ("on-host", group("host", gateway, json!([])), ""),
    ] {
        let status = world.bus.apply_until(&format!("workload.n1.{name}"), &spec, "ready").await;
        let proxy = format!("_pillion-{}-web{suffix}", status["result"]["id"].as_str().unwrap());
        until(name, async || ads.token_of_envoy(&proxy).as_deref() == token.as_str()).await;
        statuses.push(status);
    }
    let socket = site.state.join("workload/groups/sidecar/tasks/connect-proxy-web/secrets/xds.sock");
    assert!(socket.exists() && socket.as_os_str().len() > 130);
    assert_eq!(site.state.join("workload/groups/sidecar/sockets").read_dir().unwrap().count(), 0);
    let admin = format!("http://127.0.0.2:{}/server_info", statuses[2]["result"]["ports"]["web"]["port"]);
    assert_has(
        pillion_tests::http(reqwest::Method::GET, &admin, "", String::new()).await.unwrap().1,
        r#""concurrency": 1"#,
    );

    // A new token restarts nothing.
    let inspect = || {
        output(&format!("docker inspect pillion-{}-connect-proxy-web", statuses[0]["result"]["id"].as_str().unwrap()))
    };
    let (before, app) = (inspect(), site.logs(&world, "sidecar", "app").await.exits(0).out);
    let newer = world.token("mesh", &format!("{rules}\n")).await["SecretID"].take();
    until("the new token at the xDS server", async || ads.has_envoy_with(newer.as_str().unwrap())).await;
    assert!(inspect().contains(r#""Running": true"#) && inspect()[..80] == before[..80]);
    assert_eq!(site.logs(&world, "sidecar", "app").await.out, app);
    assert!(![before, services.runner.log()].iter().any(|text| text.contains(token.as_str().unwrap())));

    // A part's failure is the workload's, with its reason and its hint.
    std::fs::remove_file(world.path("secrets/mesh")).unwrap();
    let stalled = world.bus.status_where("workload.n1.sidecar", |status| status["reason"] == "SecretMissing").await;
    assert_has(&stalled["message"], "its proxy: the secret `mesh` cannot be read");
    assert_has(&stalled["hint"], "--secrets-dir");
    assert_has(inspect(), r#""Running": true"#);
    world.write("secrets/mesh", newer.as_str().unwrap());
    world.cli(&["delete", "workload", "n1", "--all", "-y", "--wait"], "").await.exits(0);
}

/// The services of a node, and a resolver, on a mesh that has no ACLs.
async fn start_in_a_mesh(world: &World, site: &Site, mesh: &Mesh) -> (Services, Service) {
    images::build(REAL_ENVOY).await;
    futures::join!(
        site.start_with(world, |service| service.with("CONSUL_GRPC_ADDR", mesh.grpc_address())),
        world.service("resolver", &["resolver"]).up()
    )
}

fn group_with_sidecar(mut service: Value, tasks: Value) -> Value {
    service["connect"]["sidecar_task"] = json!({"config": {"image": REAL_ENVOY}});
    json!({"network": {"mode": "bridge", "ports": {"metrics": {}}}, "services": [service], "tasks": tasks, "shutdown_delay": "0s"})
}

#[tokio::test]
async fn a_change_that_restarts_every_envoy_takes_one_at_a_time_and_is_counted() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let (mesh, site) = (Mesh::on(&world).await, Site::new(&world, "n1").await);
    let _services = start_in_a_mesh(&world, &site, &mesh).await;
    let spec = group_with_sidecar(
        json!({"name": "web", "port": 80, "connect": {"sidecar_service": {}}}),
        json!([task("app", "exec", "exec sleep 1h")]),
    );
    let keys = ["workload.n1.a", "workload.n1.b", "workload.n1.c"];
    futures::future::join_all(keys.map(|key| world.bus.apply_until(key, &spec, "ready"))).await;

    let mut announced = world.bus.0.subscribe("pillion.status.proxy.>").await.unwrap();
    world.bus.apply_until("node.n1.agent", &json!({"meta": {"connect.log_level": "warn"}}), "ready").await;
    let (mut away, mut back) = (BTreeSet::new(), BTreeSet::new());
    while back.len() < keys.len() {
        let message = tokio::time::timeout(PATIENCE, announced.next()).await.unwrap().unwrap();
        let status: Value = serde_json::from_slice(&message.payload).unwrap();
        if status["result"]["accepted"] != true {
            away.insert(message.subject);
        } else if away.remove(&message.subject) {
            back.insert(message.subject);
        }
        assert!(away.len() <= 1, "{away:?} are away at once");
    }
    for key in keys {
        let is_counted = |status: &Value| status["result"]["tasks"]["connect-proxy-web"]["restarts"] == 1;
        let status = world.bus.status_where(key, |status| status["state"] == "ready" && is_counted(status)).await;
        assert_eq!(status["result"]["tasks"]["app"]["restarts"], 0);
    }
    world.cli(&["delete", "workload", "n1", "--all", "-y", "--wait"], "").await.exits(0);
}

#[tokio::test]
async fn exposed_paths_and_checks_reach_a_task_on_loopback_and_an_upstream_keeps_its_config() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let (mesh, site) = (Mesh::on(&world).await, Site::new(&world, "n1").await);
    let _services = start_in_a_mesh(&world, &site, &mesh).await;
    let upstream = json!({"destination_name": "db", "local_bind_port": 5432, "config": {"connect_timeout_ms": 1234}});
    let path = json!({"path": "/metrics", "local_path_port": 8080, "listener_port": "metrics"});
    let proxy = json!({"upstreams": [upstream], "expose": {"paths": [path]}});
    let check =
        json!({"name": "health", "type": "http", "path": "/health", "interval": "1s", "timeout": "1s", "expose": true});
    let service =
        json!({"name": "web", "port": 8080, "checks": [check], "connect": {"sidecar_service": {"proxy": proxy}}});
    let app = "echo 1 > /local/health; echo 2 > /local/metrics; echo 3 > /local/index.html; exec busybox httpd -f -p 127.0.0.1:8080 -h /local";
    let spec = group_with_sidecar(service, json!([task("app", "docker", app)]));
    let status = world.bus.apply_until("workload.n1.web", &spec, "ready").await;

    let get = async |path| {
        let url = format!("http://{}{path}", mapped(&status, "metrics"));
        pillion_tests::http(reqwest::Method::GET, &url, "", String::new()).await.ok()
    };
    until("the exposed path", async || get("/metrics").await == Some((200, "2\n".into()))).await;
    assert_eq!(get("/").await.unwrap().0, 404);
    let id = format!("_pillion-{}-web", status["result"]["id"].as_str().unwrap());
    until("the check to pass", async || {
        world.consul.get("agent/checks").await[format!("{id}.0")]["Status"] == "passing"
    })
    .await;
    let registered = world.consul.get(&format!("agent/service/{id}-sidecar-proxy")).await;
    assert_eq!(registered["Proxy"]["Upstreams"][0]["Config"]["connect_timeout_ms"], 1234);
    world.bus.delete_and_wait("workload.n1.web").await;
}

#[tokio::test]
async fn a_native_task_fetches_its_leaf_through_the_socket_or_in_the_hosts_network() {
    if is_lacking() {
        return;
    }
    let mut world = World::new().await;
    let (_ca, https) = world.serve_https();
    world.agent.config["verify_incoming_https"] = true.into();
    world.start_with_acls().await;
    let token = world.token("api", r#"service "api" { policy = "write" }"#).await["SecretID"].take();
    images::build(WITH_CONSUL).await;
    let site = Site::new(&world, "n1").await;
    let _services = site
        .start_with(&world, |service| {
            let files = [
                ("CONSUL_CACERT", "ca.pem"),
                ("CONSUL_CLIENT_CERT", "client.pem"),
                ("CONSUL_CLIENT_KEY", "client.key"),
            ];
            let service = service.with("CONSUL_HTTP_ADDR", format!("https://{}", https.address()));
            files
                .into_iter()
                .fold(service, |service, (variable, file)| service.with(variable, world.path(file).display()))
        })
        .await;
    // Consul's own proxy is such a task. It logs the identity in the leaf that it has fetched.
    let script = |consul: &str| {
        format!("echo $CONSUL_HTTP_ADDR $CONSUL_HTTP_SSL_VERIFY; exec {consul} connect proxy -service api")
    };
    let mut boxed = task("app", "docker", "");
    boxed["config"] = json!({"image": WITH_CONSUL, "entrypoint": ["sh", "-c", script("consul")]});
    let mut bare = task("app", "exec", &script(world.agent.program.to_str().unwrap()));
    bare["env"] = json!({"CONSUL_HTTP_SSL_VERIFY": "1"});
    for (mode, task, variables) in [
        ("bridge", boxed, "unix:///alloc/tmp/consul_http.sock true".into()),
        ("host", bare, format!("{} 1", https.address())),
    ] {
        // A newer Consul refuses a native service that has no port.
        let service = json!({"name": "api", "port": "api", "token": "api", "connect": {"native": true}});
        let spec = json!({"network": {"mode": mode, "ports": {"api": {}}}, "services": [service], "tasks": [task]});
        let status = world.bus.apply_until(&format!("workload.n1.{mode}"), &spec, "ready").await;
        site.until_it_says(&world, mode, "app", "/dc/dc1/svc/api").await;
        assert_has(site.logs(&world, mode, "app").await.out, &format!("{variables}\n"));
        assert!(
            !output(&format!("docker inspect pillion-{}-app", status["result"]["id"].as_str().unwrap()))
                .contains(token.as_str().unwrap())
        );
        eventually("a native service", async || {
            world.consul.get("health/connect/api").await[0].as_object().map(drop).ok_or("none")
        })
        .await;
        world.bus.delete_and_wait(&format!("workload.n1.{mode}")).await;
    }
}
