//! The files in `deploy/` that need none of pillion's images.

use std::collections::BTreeSet;

use pillion_local::provision::{ENVOY, NOMAD, PROMTOOL};
use pillion_local::{Port, command};
use pillion_stack::docker::{docker, import};
use pillion_tests::subjects::{Csi, Form};
use pillion_tests::{
    FakeAds, NomadAgent, NomadVersion, Subject, World, assert_has, http, pillion, program, run, skip_unless, until,
};
use serde_json::{Value, json};

use crate::repository;

#[tokio::test]
async fn nomad_validates_the_jobs() {
    if skip_unless(NOMAD.find().is_ok(), "Nomad, or micromamba") {
        return;
    }
    let world = World::new().await;
    let mut server = NomadAgent::new(NomadVersion::Old, &world, "server").await;
    (server.config["client"]["enabled"], server.config["acl"]["enabled"]) = (false.into(), false.into());
    let (url, agent) = (format!("http://{}", server.address()), server.launch());
    let leader = async || http(reqwest::Method::GET, &format!("{url}/v1/status/leader"), "", String::new()).await;
    agent.wait_until(async || leader().await.is_ok_and(|(_, leader)| leader.contains("127."))).await.unwrap();

    for (job, sizes, [first, second]) in [
        ("cluster", [3, 4], ["csi_plugin=disk", "node_class=chosen"]),
        ("node", [2, 3], ["csi_plugin=disk", "node_name=chosen"]),
        ("audit", [1, 1], ["node_pool=all", "registry_logins=/etc/chosen.json"]),
        ("bridge", [1, 1], ["pin=true", r#"only=["node.class=chosen"]"#]),
    ] {
        for (variables, groups) in [&[][..], &["-var", first, "-var", second]].into_iter().zip(sizes) {
            let nomad = async |verb: &[&str]| {
                let mut nomad = command(program(&NOMAD));
                nomad.arg("job").args(verb).args(variables).arg(repository(&format!("deploy/nomad/{job}.nomad.hcl")));
                nomad.env("NOMAD_ADDR", &url);
                run(nomad, b"").await.exits(0)
            };
            assert_eq!(nomad(&["validate"]).await.out.trim(), "Job validation successful");
            let parsed = nomad(&["run", "-output"]).await.json();
            assert_eq!(parsed["Job"]["TaskGroups"].as_array().unwrap().len(), groups);
            assert_eq!(parsed.to_string().contains("chosen"), !variables.is_empty());
        }
    }
}

#[tokio::test]
async fn promtool_passes_the_rules_and_the_dashboards_queries() {
    let world = World::new().await;
    let dashboard: Value = serde_json::from_str(&read("grafana/dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> =
        targets.zip(0..).map(|(target, n)| json!({"record": format!("panel{n}"), "expr": target["expr"]})).collect();
    world.write("panels.json", json!({"groups": [{"name": "panels", "rules": rules}]}).to_string());
    for (verb, file) in [
        ("check", repository("deploy/prometheus/alerts.yaml")),
        ("test", repository("deploy/prometheus/alerts.test.yaml")),
        ("check", world.path("panels.json")),
    ] {
        let mut promtool = command(program(&PROMTOOL));
        promtool.args([verb, "rules"]).arg(file);
        assert_has(run(promtool, b"").await.exits(0).out, "SUCCESS");
    }
}

fn read(file: &str) -> String {
    std::fs::read_to_string(repository("deploy").join(file)).unwrap()
}

#[tokio::test]
async fn every_metric_in_the_rules_and_the_dashboard_is_served() {
    let mut world = World::new().await;
    let csi = Csi::start(&mut world).await;
    world.bus.apply_until(Csi::KEY, &Csi::spec(Form::First), "ready").await;
    // One that nothing serves, and one that gets a warning from being fought over.
    world.bus.apply("image.nowhere.envoy", &json!({})).await;
    world.agent.start().await.unwrap();
    let defaults = |protocol| json!({"Kind": "service-defaults", "Name": "web", "Protocol": protocol});
    let mut others = Vec::new();
    for name in ["ingress", "node", "monitor"] {
        others.push(world.service(name, &[name]).up().await);
    }
    world.bus.apply_until("entry.dc1.web", &json!({"entry": defaults("http")}), "ready").await;
    let is_repaired = async || world.consul.get("config/service-defaults/web").await["Protocol"] == "http";
    while world.bus.status("entry.dc1.web").await.unwrap()["warnings"][0]["reason"] != "Contested" {
        world.consul.put("config", &defaults("tcp")).await;
        pillion_tests::until("the repair", is_repaired).await;
        world.bus.status_where("entry.dc1.web", |status| status["state"] == "ready").await;
    }
    others.push(world.service("nomad", &["nomad", "--nomad-addr", "127.0.0.1:1"]));
    others.last_mut().unwrap().start();
    let text = read("prometheus/alerts.yaml") + &read("grafana/dashboard.json");
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let mut missing: BTreeSet<_> = words.filter(|word| word.starts_with("pillion_")).collect();
    assert!(missing.len() > 10);
    let file = world.path("audit.prom");
    world.cli(&["audit", "--nomad-addr", "127.0.0.1:1", "--metrics-file", file.to_str().unwrap()], "").await.exits(1);
    let written = std::fs::read_to_string(file).unwrap();
    assert_has(&written, "pillion_audit_unchecked{check=\"jobs\"} 1\n");
    missing.retain(|name| !written.contains(&format!("\n{name}")));
    pillion_tests::eventually("every metric", async || {
        for service in csi.services.iter().chain(&others) {
            let (_, served) = service.get("/metrics").await.unwrap_or_default();
            missing.retain(|name| !served.lines().any(|line| line.split(['{', ' ']).next() == Some(name)));
        }
        if missing.is_empty() { Ok(()) } else { Err(missing.clone()) }
    })
    .await;
}

/// Removes the container of this name.
pub(crate) struct Container(pub(crate) String);

impl Drop for Container {
    fn drop(&mut self) {
        let _ = std::process::Command::new("docker").args(["rm", "--force", &self.0]).output();
    }
}

#[tokio::test]
async fn the_sidecar_recipe_starts_envoy_from_two_statuses() {
    if skip_unless(docker(&["info"]).await.is_ok() && command("jq").arg("-V").output().is_ok(), "Docker and jq") {
        return;
    }
    import("pillion-test-envoy:v1.36.0", "envoy", || ENVOY.find()).await.unwrap();
    let world = World::with_acls().await;
    let token =
        world.token("web", r#"service_prefix "" { policy = "write" } agent_prefix "" { policy = "read" }"#).await;
    let _services =
        futures::join!(world.service("resolver", &["resolver"]).up(), world.service("bootstrap", &["bootstrap"]).up());
    let (ads, admin) =
        (FakeAds::start(&world.path("ads.sock"), None).await, [(); 2].map(|()| Port::reserve().unwrap()));
    let name = format!("web{}", admin[0].number);
    let (key, _container) = (format!("proxy.n1.{name}"), Container(format!("{name}-sidecar")));
    let proxy = |id: &str, admin: &Port| {
        let service = json!({"name": id, "port": 80, "connect": {"sidecar_service": {"check": {"ttl": "1h"}}}});
        json!({"services": [service], "token": "web", "xds": "v3", "xds_address": ads.address, "admin_bind": admin.address()})
    };
    std::fs::create_dir(world.path("bin")).unwrap();
    std::os::unix::fs::symlink(pillion().get_program(), world.path("bin/pillion")).unwrap();
    let recipe = async || {
        let mut recipe = std::process::Command::new(repository("deploy/sidecar"));
        recipe.args(["n1", "envoy", &name, "--network", "host", "--pull", "never"]).env("NATS_URL", world.nats.url());
        recipe.env("PATH", format!("{}:{}", world.path("bin").display(), std::env::var("PATH").unwrap()));
        run(recipe, b"").await
    };

    let image = json!({"platform": "linux/amd64", "versions": ["1.36.0"], "verify": "off", "image": "pillion-test-envoy:v${NOMAD_envoy_version}"});
    world.bus.apply_until("image.n1.envoy", &image, "ready").await;
    world.bus.apply_until(&key, &json!({"services": "web"}), "rejected").await;
    assert_has(recipe().await.exits(1).err, "is rejected: spec.services");
    for (id, admin) in ["first", "second"].into_iter().zip(&admin) {
        world.bus.apply_until(&key, &proxy(id, admin), "ready").await;
        assert_has(recipe().await.exits(0).out, "started");
        let id = format!("{id}-sidecar-proxy");
        until("Envoy's stream", async || ads.token_of_envoy(&id).is_some()).await;
        assert_eq!(ads.token_of_envoy(&id).as_deref(), token["SecretID"].as_str());
        assert_has(recipe().await.exits(0).out, "is up to date");
    }
    let mut missing = image.clone();
    missing["versions"] = json!(["1.35.0"]);
    world.bus.apply_until("image.n1.envoy", &missing, "ready").await;
    assert_has(recipe().await.err, "No such image");
    let inspected = docker(&["inspect", &format!("{name}-sidecar")]).await.unwrap();
    assert_has(&inspected, r#""Running": true"#);
    assert!(!inspected.contains(token["SecretID"].as_str().unwrap()));
}
