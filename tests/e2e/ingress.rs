use pillion_tests::subjects::{Form, Ingress};
use pillion_tests::suites::converged;
use pillion_tests::{Fault, Subject, World, assert_has, until};
use serde_json::{Value, json};

pillion_tests::fault_suites!(Ingress);

const KEY: &str = Ingress::KEY;

fn by_hand(name: &str) -> Value {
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
    assert_has(&status["message"], "menu");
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
