use pillion_local::Port;
use pillion_local::provision::CONSUL_OLD;
use pillion_tests::subjects::{Form, Ingress};
use pillion_tests::suites::converged;
use pillion_tests::{Fault, Subject, World, assert_has, skip_unless, until};
use serde_json::{Value, json};

pillion_tests::fault_suites!(Ingress);

const KEY: &str = Ingress::KEY;

pub(crate) fn by_hand(name: &str) -> Value {
    json!({"Kind": "ingress-gateway", "Name": name, "Listeners": [{"Port": 1, "Services": [{"Name": "theirs"}]}]})
}

#[tokio::test]
async fn an_entry_is_updated_in_place_with_fields_passed_through() {
    let (world, _ingress, before) = converged::<Ingress>().await;
    let spec = json!({"entry": {"name": "web", "tls": {"enabled": true}, "meta": {"team": "shop"},
        "listeners": [{"port": 8080, "protocol": "HTTP", "services": [{"name": "*"}]}]}});
    let after = world.bus.apply_until(KEY, &spec, "ready").await;
    let entry = world.consul.get("config/ingress-gateway/web").await;
    assert_eq!(
        [&entry["CreateIndex"], &entry["ModifyIndex"]],
        [&before["result"]["modify_index"], &after["result"]["modify_index"]]
    );
    assert_eq!(
        json!([entry["TLS"]["Enabled"], entry["Meta"]["team"], entry["Listeners"][0]["Protocol"]]),
        json!([true, "shop", "http"])
    );
}

#[tokio::test]
async fn an_entry_that_appears_between_read_and_write_is_not_overwritten() {
    let mut world = World::new().await;
    let _ingress = Ingress::start(&mut world).await;
    world.to_consul.set(Fault::Hold("PUT /v1/config"));
    let generation = world.bus.apply(KEY, &Ingress::spec(Form::First)).await;
    until("the write", async || world.to_consul.strikes() > 0).await;
    world.consul.put("config", &by_hand("web")).await;
    let theirs = world.consul.get("config/ingress-gateway/web").await;
    world.to_consul.set(Fault::None);

    assert_eq!(world.bus.reaches(KEY, generation, "stalled").await["reason"], "NotOwned");
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(world.consul.get("config/ingress-gateway/web").await, theirs);

    let mut adopting = Ingress::spec(Form::First);
    adopting["adopt"] = true.into();
    world.bus.apply_until(KEY, &adopting, "ready").await;
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(world.consul.gateway_names().await, [""; 0]);
}

#[tokio::test]
async fn what_consul_refuses_stalls_in_its_words_and_heals() {
    let mut world = World::new().await;
    let _ingress = Ingress::start(&mut world).await;
    let unknown = json!({"entry": {"Colour": "red"}});
    assert_has(&world.bus.apply_until(KEY, &unknown, "ConsulRefused").await["message"], "Colour");

    let spec = json!({"entry": {"listeners": [{"port": 80, "protocol": "http", "services": [{"name": "menu"}]}]}});
    let generation = world.bus.apply(KEY, &spec).await;
    let status = world.bus.reaches(KEY, generation, "stalled").await;
    assert_eq!(status["reason"], "ProtocolMismatch");
    for words in ["\"menu\"", "port 80", "\"tcp\"", "\"http\""] {
        assert_has(status["message"].as_str().unwrap(), words);
    }
    world.consul.put("config", &json!({"Kind": "service-defaults", "Name": "menu", "Protocol": "http"})).await;
    world.bus.reaches(KEY, generation, "ready").await;
}

#[tokio::test]
async fn with_the_bus_and_the_writer_both_lost_only_a_tombstone_deletes() {
    let (mut world, mut ingress, _) = converged::<Ingress>().await;
    world.consul.put("config", &by_hand("other")).await;
    ingress.services()[0].kill();
    world.empty_nats().await;
    ingress.services()[0].start();
    world.bus.apply_until("ingress.dc1.new", &json!({"entry": {}}), "ready").await;
    ingress.services()[0].more_passes().await;
    assert_eq!(world.consul.gateway_names().await, ["new", "other", "web"]);

    world.bus.delete_and_wait(KEY).await;
    assert_eq!(world.consul.gateway_names().await, ["new", "other"]);
}

#[tokio::test]
async fn wildcards_and_bare_services_are_accepted_a_bare_host_is_fine_and_bad_ports_are_rejected() {
    let (world, _ingress, _) = converged::<Ingress>().await;
    let listener = |port: u32, service: Value| json!({"port": port, "protocol": "http", "services": [service]});
    let listeners = [
        listener(80, json!({"name": "*"})),
        listener(81, json!({"name": "menu"})),
        listener(8080, json!({"name": "shop", "hosts": ["shop.test"]})),
    ];
    let status = world
        .bus
        .apply_until(KEY, &json!({"entry": {"listeners": listeners}, "manage_protocols": true}), "ready")
        .await;
    assert_eq!(status["warnings"], json!([]));
    for port in [0, 70000] {
        let spec = json!({"entry": {"listeners": [listener(port, json!({"name": "*"}))]}});
        assert_has(&world.bus.apply_until(KEY, &spec, "rejected").await["message"], "65535");
    }
}

#[tokio::test]
async fn another_installations_entry_and_a_name_in_another_case_are_not_ours() {
    let (world, _ingress, _) = converged::<Ingress>().await;
    assert_has(&world.bus.apply_until("ingress.dc1.WEB", &json!({"entry": {}}), "Conflict").await["message"], "edge");
    let mut theirs = by_hand("Shop");
    theirs["Meta"] = json!({"pillion-owner": "staging", "pillion-resource": "shop"});
    world.consul.put("config", &theirs).await;
    assert_has(
        &world.bus.apply_until("ingress.dc1.shop", &json!({"entry": {}}), "NotOwned").await["message"],
        "`staging`",
    );
    world.bus.apply_until("ingress.dc1.shop", &json!({"entry": {}, "adopt": true}), "ready").await;
    assert_eq!(world.consul.gateway_names().await, ["shop", "web"]);
}

#[tokio::test]
async fn a_token_that_can_write_but_not_read_is_named_and_deletes_nothing() {
    let world = World::with_acls().await;
    let rules = |read: &str| format!(r#"operator = "write" service_prefix "" {{ policy = "{read}" }}"#);
    let policy = world.token("writer", &rules("read")).await["Policies"][0].take();
    let ingress = world.service("ingress", &["ingress", "--datacenter", "dc1"]);
    let ingress = ingress.with("CONSUL_HTTP_TOKEN_FILE", world.path("secrets/writer").display()).up().await;
    let ready = world.bus.apply_until(KEY, &Ingress::spec(Form::First), "ready").await;

    let allow = async |read: &str| {
        world
            .consul
            .put(
                &format!("acl/policy/{}", policy["ID"].as_str().unwrap()),
                &json!({"Name": policy["Name"], "Rules": rules(read)}),
            )
            .await;
        // Any write ends the blocking queries, which then list nothing.
        world.consul.put("config", &by_hand(read)).await;
    };
    allow("deny").await;
    let denied = world.bus.status_where(KEY, |status| status["reason"] == "TokenDenied").await;
    assert_has(&denied["message"], "service:read on `web`");
    let generation = world.bus.delete(KEY).await;
    world.bus.reaches(KEY, generation, "TokenDenied").await;
    ingress.more_passes().await;
    assert_eq!(world.consul.get("config/ingress-gateway/web").await["ModifyIndex"], ready["result"]["modify_index"]);
    assert_eq!(world.to_consul.count("PUT /v1/") + world.to_consul.count("DELETE /v1/"), 1);
    allow("read").await;
    world.bus.reaches(KEY, generation, "deleted").await;
}

#[tokio::test]
async fn no_leader_is_reconciling_and_an_old_consul_is_named() {
    let mut world = World::new().await;
    let mut agent = world.client_agent();
    agent.start_alone().await.unwrap();
    let ingress = world.service("ingress", &["ingress", "--datacenter", "dc1"]);
    let _ingress = ingress.with("CONSUL_HTTP_ADDR", agent.address()).up().await;
    assert_eq!(world.bus.apply_until(KEY, &Ingress::spec(Form::First), "ConsulNoLeader").await["state"], "reconciling");
    let Ok(old) = CONSUL_OLD.find() else { return assert!(skip_unless(false, "micromamba, for Consul 1.7.3")) };
    world.agent.program = old;
    world.agent.start().await.unwrap();
    let status = world.bus.status_where(KEY, |status| status["reason"] == "Unsupported").await;
    assert_has(&status["hint"], "1.8.4");
}

#[tokio::test]
async fn every_read_of_an_entry_is_consistent() {
    let world = World::with_consul().await;
    let mut ingress = world.service("ingress", &["ingress"]).up().await;
    world.bus.apply_until(KEY, &Ingress::spec(Form::First), "ready").await;
    world.bus.delete_and_wait(KEY).await;
    ingress.stop().await;
    let counts = || ["GET /v1/config/", "&consistent="].map(|text| world.to_consul.count(text));
    until("as many of each", async || matches!(counts(), [reads, consistent] if reads > 0 && reads == consistent))
        .await;
}

#[tokio::test]
async fn a_writer_in_a_secondary_datacenter_writes_each_spec_once() {
    let (mut primary, mut secondary) = futures::join!(World::new(), World::new());
    let wan = [(); 2].map(|()| Port::reserve().unwrap());
    for (world, name, port) in [(&mut primary, "dc1", &wan[0]), (&mut secondary, "dc2", &wan[1])] {
        (world.agent.config["datacenter"], world.agent.config["primary_datacenter"]) = (name.into(), "dc1".into());
        world.agent.config["ports"]["serf_wan"] = port.number.into();
        world.agent.start().await.unwrap();
    }
    secondary.consul.put(&format!("agent/join/{}?wan=1", wan[0].address()), &Value::Null).await;
    until("the federation", async || secondary.consul.get("catalog/datacenters").await.as_array().unwrap().len() == 2)
        .await;
    let ingress = secondary.service("ingress", &["ingress"]).up().await;
    for port in 1..=10 {
        let spec = json!({"entry": {"listeners": [{"port": port, "services": [{"name": "web"}]}]}});
        secondary.bus.apply_until(KEY, &spec, "ready").await;
    }
    ingress.more_passes().await;
    assert_eq!(primary.consul.get("config/ingress-gateway/edge").await["Listeners"][0]["Port"], 10);
    assert_eq!(secondary.to_consul.count("PUT /v1/"), 10);
}
