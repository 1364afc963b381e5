//! One entry's life: ownership, repair, rivals, secrets and permissions.

use pillion_tests::subjects::Entry;
use pillion_tests::{Authority, FakeEnterprise, FakeHttp, World, assert_has, until};
use serde_json::json;

use super::*;

pillion_tests::fault_suites!(Entry);

const API: &str = "entry.dc1.service-defaults.api";

#[tokio::test]
async fn an_entry_is_adopted_repaired_and_orphaned() {
    let (world, writer) = start().await;
    let protocol = async || world.consul.get("config/service-defaults/api").await["Protocol"].take();
    world.consul.put("config", &defaults("api", "grpc")).await;
    apply_until(&world, &defaults("api", "http"), "NotOwned").await;
    world.bus.delete_and_wait(API).await;
    assert_eq!(protocol().await, "grpc");

    let status = world.bus.apply_until(API, &json!({"entry": defaults("api", "HTTP"), "adopt": true}), "ready").await;
    assert_eq!(
        status["result"],
        json!({"modify_index": world.consul.get("config/service-defaults/api").await["ModifyIndex"]})
    );
    world.consul.put("config", &defaults("api", "tcp")).await;
    until("the repair", async || protocol().await == "http").await;

    world.bus.reaches(API, world.bus.send(API, &json!({"deleted": true, "orphan": true})).await, "deleted").await;
    writer.ready().await;
    let left = world.consul.get("config/service-defaults/api").await;
    assert!(left["Protocol"] == "http" && !left.to_string().contains("pillion"), "{left}");
}

#[tokio::test]
async fn an_entry_and_an_ingress_cannot_fight_and_one_inherits_from_the_other_with_no_gap() {
    let (world, writer) = start().await;
    let gateway = |port: u16| json!({"Kind": "ingress-gateway", "Name": "edge", "Listeners": [{"Port": port, "Services": [{"Name": "db"}]}]});
    let (ingress, entry) = ("ingress.dc1.edge", "entry.dc1.edge");
    world.bus.apply_until(ingress, &json!({"entry": gateway(1), "adopt": true}), "ready").await;
    let made = world.consul.get("config/ingress-gateway/edge").await;
    let status = world.bus.apply_until(entry, &json!({"entry": gateway(2), "adopt": true}), "Conflict").await;
    assert_has(&status["message"], "belongs to the ingress `edge`");
    writer.more_passes().await;
    assert_eq!(writes(&world), 1);

    // The same goes for a resource that is renamed.
    for (old, new, port) in [(ingress, entry, 2), (entry, "entry.dc1.border", 3)] {
        let generation = world.bus.apply(new, &json!({"entry": gateway(port)})).await;
        world.bus.reaches(new, generation, "Conflict").await;
        world.bus.delete_and_wait(old).await;
        world.bus.reaches(new, generation, "ready").await;
        let now = world.consul.get("config/ingress-gateway/edge").await;
        assert_eq!([&now["CreateIndex"], &now["Listeners"][0]["Port"]], [&made["CreateIndex"], &json!(port)]);
    }
}

#[tokio::test]
async fn resources_that_swap_their_entries_never_stall_and_no_entry_is_ever_absent() {
    let (world, _writer) = start().await;
    let resource = |(name, service)| json!({"kind": "entry", "scope": "dc1", "name": name, "spec": {"entry": defaults(service, "http")}});
    for services in [["p", "q", "x"], ["q", "p", "x"], ["x", "r", "q"]] {
        let all = Value::from_iter(["one", "two", "three"].into_iter().zip(services).map(resource));
        cli(&world, "apply -f - --wait", all).await.exits(0);
    }
    assert_eq!(world.to_consul.count("DELETE /v1/"), 1);
    assert_eq!(world.consul.get("config/service-defaults").await.as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn an_entry_outranks_manage_protocols_and_they_hand_the_defaults_to_each_other() {
    let (world, writer) = start().await;
    let managing = |protocol| json!({"manage_protocols": true, "entry": {"listeners": [{"port": 80, "protocol": protocol, "services": [{"name": "api"}]}]}});
    world.bus.apply_until("ingress.dc1.edge", &managing("http"), "ready").await;
    apply_until(&world, &defaults("api", "http"), "ready").await;
    let status = world.bus.apply_until("ingress.dc1.edge", &managing("grpc"), "ProtocolMismatch").await;
    assert_has(&status["message"], "`api` would be http");
    writer.more_passes().await;
    assert_eq!(world.consul.get("config/service-defaults/api").await["Protocol"], "http");

    world.bus.delete_and_wait(API).await;
    world.bus.status_where("ingress.dc1.edge", |status| status["state"] == "ready").await;
    assert_eq!(world.consul.get("config/service-defaults/api").await["Protocol"], "grpc");
    world.bus.delete_and_wait("ingress.dc1.edge").await;
    assert_eq!(stored(&world.consul).await, EntrySet::new());
}

#[tokio::test]
async fn a_kind_that_pillion_does_not_know_is_consuls_to_judge() {
    let (world, _writer) = start().await;
    let entry = json!({"Kind": "service-defualts", "Name": "api"});
    assert_has(cli(&world, "validate -f -", &entry).await.exits(0).err, "did you mean `service-defaults`?");
    assert_has(&apply_until(&world, &entry, "Unsupported").await["message"], "service-defualts");
    world.bus.delete_and_wait(&key(&entry)).await;

    let (world, consul) = (World::new().await, FakeEnterprise::start().await);
    let _writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address).up().await;
    let entry = json!({"Kind": "rate-limit", "Name": "global", "Config": {"read_rate": 0}});
    apply_until(&world, &entry, "ready").await;
    assert_eq!(consul.entry("rate-limit", "default/default/global")["Config"], entry["Config"]);
    world.bus.delete_and_wait(&key(&entry)).await;
    assert_eq!(consul.names("rate-limit"), [""; 0]);
}

#[tokio::test]
async fn on_a_fake_what_consul_makes_of_our_own_write_is_no_drift_and_a_later_edit_is() {
    let (world, kept) = (World::new().await, std::sync::Arc::new(parking_lot::Mutex::new(Value::Null)));
    let entry = kept.clone();
    let consul = FakeHttp::start(move |request, _| {
        let mut entry = entry.lock();
        let (status, body) = match request.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("PUT") => {
                let index = entry["ModifyIndex"].as_u64().unwrap_or(1) + 1;
                *entry = serde_json::from_str(&body.replace("as sent", "as stored")).unwrap();
                (entry["CreateIndex"], entry["ModifyIndex"]) = (2.into(), index.into());
                (200, "true".into())
            }
            _ if request.contains("new-kind/") && entry.is_null() => (404, "Config entry not found".into()),
            _ if request.contains("new-kind/") => (200, entry.to_string()),
            _ if request.contains("new-kind") && !entry.is_null() => (200, json!([*entry]).to_string()),
            _ => (200, "[]".into()),
        };
        (status, format!("X-Consul-Index: {}", entry["ModifyIndex"].as_u64().unwrap_or(1)), body)
    })
    .await;
    let mut writer = writer(&world).with("CONSUL_HTTP_ADDR", &consul.address).up().await;
    let status = apply_until(&world, &json!({"Kind": "new-kind", "Name": "a", "Field": "as sent"}), "ready").await;
    writer.stop().await;
    writer.start();
    writer.ready().await;
    writer.more_passes().await;
    assert_eq!((&status["warnings"], &kept.lock()["ModifyIndex"].clone()), (&json!([]), &json!(3)));

    kept.lock()["Field"] = "edited".into();
    until("the repair", async || kept.lock()["Field"] == "as stored").await;
}

#[tokio::test]
async fn snake_case_and_loose_values_work_and_settle() {
    let (world, writer) = start().await;
    if lacks_api_gateways(&world) {
        return;
    }
    let service = json!({"name": "api", "request_headers": {"set": {"x-b": true}},
        "passive_health_check": {"interval": "0ms", "enforcing_consecutive_5xx": "0"}});
    let entry = json!({"defaults": {"max_connections": 100}, "listeners": [{"port": 80, "protocol": "http", "services": [service]}]});
    apply_until(&world, &defaults("api", "http"), "ready").await;
    let status = world.bus.apply_until("ingress.dc1.edge", &json!({"entry": entry}), "ready").await;
    writer.passes(12).await;
    assert_eq!((writes(&world), &status["warnings"]), (2, &json!([])));
    assert_eq!(world.consul.get("config/ingress-gateway/edge").await["Defaults"]["MaxConnections"], 100);
}

async fn a_private_key_stays_off_the_bus_and_out_of_sight(world: &World, consul: &ConsulApi, writer: &Service) {
    let (ca, key) = (Authority::new(&world.path("ca.pem")), "entry.dc1.inline-certificate.front");
    let issue = || {
        ca.issue(&world.path("secrets/front"), "front.test", 2100);
        ["pem", "key"].map(|ending| std::fs::read_to_string(world.path(&format!("secrets/front.{ending}"))).unwrap())
    };
    let spec = json!({"entry": {"Kind": "inline-certificate", "Name": "front"}, "secrets": {"certificate": "front.pem", "private_key": "front.key"}});
    let file = json!({"kind": "entry", "scope": "dc1", "name": "inline-certificate.front", "spec": spec});
    world.bus.apply_until(key, &spec, "SecretMissing").await;
    let (mut said, mut secrets) = (String::new(), Vec::new());
    for _ in 0..2 {
        let [_, private_key] = issue();
        said += &cli(world, "diff -f -", &file).await.out;
        let stored_key = async || consul.get("config/inline-certificate/front").await["PrivateKey"].take();
        until("the key", async || stored_key().await == private_key.trim()).await;
        secrets.push(private_key.lines().nth(1).unwrap().to_owned());
    }
    world.bus.status_where(key, |status| status["state"] == "ready" && status["warnings"] == json!([])).await;

    let [certificate, private_key] = issue();
    secrets.push(private_key.lines().nth(1).unwrap().to_owned());
    let inline =
        json!({"Kind": "inline-certificate", "Name": "other", "Certificate": certificate, "PrivateKey": private_key});
    consul.put("config", &inline).await;
    let refused = cli(world, "apply -f -", &inline).await.exits(2).err;
    assert_has(&refused, "PrivateKey: a private key must not cross the bus");
    let exported =
        cli(world, &format!("export --from consul -o json --http-addr {}", consul.address), "").await.exits(0);
    assert_eq!(exported.json()[0]["spec"]["secrets"], json!({"Certificate": "front.pem", "PrivateKey": "front.key"}));
    assert_eq!(exported.json()[1]["spec"]["secrets"], json!({"PrivateKey": "other-key"}));
    world.write("secrets/other-key", private_key.replace('\n', "\r\n"));
    let shown = cli(world, "diff -f -", &exported.out).await.exits(1).out;
    assert_has(&shown, "~ PrivateKey: \"<secret>\" -> \"<secret>\"");

    let on_the_bus =
        std::process::Command::new("grep").args(["-rqF", "PRIVATE KEY"]).arg(world.nats.store()).status().unwrap();
    assert_eq!(on_the_bus.code(), Some(1));
    let all = [said, refused, exported.out, exported.err, shown, writer.log()].concat();
    assert!(secrets.iter().all(|secret| !all.contains(secret)));
}

#[tokio::test]
async fn a_private_key_comes_from_a_file_and_is_never_shown() {
    let (world, writer) = start().await;
    if !lacks_api_gateways(&world) {
        a_private_key_stays_off_the_bus_and_out_of_sight(&world, &world.consul, &writer).await;
    }
}

#[tokio::test]
async fn on_the_fake_a_private_key_comes_from_a_file_and_is_never_shown() {
    let (world, consul) = (World::new().await, FakeEnterprise::start().await);
    let writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address).up().await;
    a_private_key_stays_off_the_bus_and_out_of_sight(&world, &consul.api, &writer).await;
}

#[tokio::test]
async fn a_secret_that_consul_quotes_is_not_in_the_status() {
    let (world, writer) = start().await;
    world.write("secrets/hush", "Correct-Horse-Battery");
    let spec = json!({"entry": {"Kind": "service-resolver", "Name": "api"}, "secrets": {"DefaultSubset": "hush"}});
    let status = world.bus.apply_until("entry.dc1.a", &spec, "ConsulRefused").await;
    assert_has(&status["message"], "quote the secret `hush`");
    assert!(!format!("{status}{}", writer.log()).to_lowercase().contains("horse"));
}

#[tokio::test]
async fn the_printed_policy_is_enough_for_every_kind_and_is_narrow_on_a_new_consul() {
    let world = World::with_acls().await;
    let plain = cli(&world, "permissions ingress --datacenter dc1 -o consul", "").await.exits(0).out;
    assert!(plain.contains(r#"mesh = "write""#) && !plain.contains("operator"), "{plain}");

    let [major, minor, _] = world.agent.version().unwrap();
    let line = format!("permissions ingress --datacenter dc1 --entries --consul-version {major}.{minor} -o consul");
    world.token("writer", &cli(&world, &line, "").await.exits(0).out).await;
    let _writer = writer(&world).with("CONSUL_HTTP_TOKEN_FILE", world.path("secrets/writer").display()).up().await;
    for seed in 0..4 {
        let set = pillion_tests::entry_sets::random(&mut fastrand::Rng::with_seed(seed), minor >= 16);
        cli(&world, "apply -f - --wait --prune -l repo=a --max-prune 99", Value::from_iter(set.values().cloned()))
            .await
            .exits(0);
        assert!(stored(&world.consul).await.keys().eq(set.keys()));
    }
}

#[tokio::test]
async fn every_kind_is_exported_and_adopted_with_nothing_but_marks_added() {
    let (world, writer) = start().await;
    for seed in 0..3 {
        let set =
            pillion_tests::entry_sets::random(&mut fastrand::Rng::with_seed(seed), !world.consul_is_older([1, 16, 0]));
        by_hand(&world.consul, reqwest::Method::PUT, &set).await;
        let before = stored(&world.consul).await;
        let exported =
            cli(&world, &format!("export --from consul --http-addr {}", world.consul.address), "").await.exits(0).out;
        cli(&world, "apply -f - --wait", &exported).await.exits(0);
        assert_eq!(stored(&world.consul).await, before);
        cli(&world, "diff -f -", &exported).await.exits(0);
        cli(&world, "delete -f - --wait --yes", &exported).await.exits(0);
        assert_eq!(stored(&world.consul).await, EntrySet::new());
    }
    assert!(!writer.log().contains("a staged change"));
}

#[tokio::test]
async fn a_spec_takes_back_a_deletion_that_another_entry_blocks() {
    let (world, _writer) = start().await;
    apply_until(&world, &defaults("api", "http"), "ready").await;
    apply_until(&world, &json!({"Kind": "service-router", "Name": "api"}), "ready").await;
    world.bus.reaches(API, world.bus.delete(API).await, "ProtocolMismatch").await;
    apply_until(&world, &defaults("api", "http2"), "ready").await;
    assert_eq!(world.consul.get("config/service-defaults/api").await["Protocol"], "http2");
}
