//! Entries in any order, and changes that Consul refuses in every order.

use std::collections::BTreeMap;

use fastrand::Rng;
use pillion_tests::entry_sets::{self, EntrySet};
use pillion_tests::{ConsulApi, FakeEnterprise, Service, World, assert_has, setting, until};
use serde_json::{Value, json};

use super::*;

async fn world_for_kills() -> World {
    let mut world = World::new().await;
    world.allow_many_kills();
    world.start_consul().await;
    world
}

/// Sends the messages that turn one set into another, in a random order.
async fn send_changes(world: &World, rng: &mut Rng, old: &EntrySet, new: &EntrySet, sent: &mut BTreeMap<String, u64>) {
    let gone = old
        .iter()
        .filter(|(name, _)| !new.contains_key(*name))
        .map(|(_, entry)| (key(entry), json!({"deleted": true})));
    let changed = new.iter().filter(|(name, entry)| old.get(*name) != Some(entry));
    let mut messages =
        Vec::from_iter(gone.chain(changed.map(|(_, entry)| (key(entry), json!({"spec": {"entry": entry}})))));
    rng.shuffle(&mut messages);
    for (key, message) in messages {
        sent.insert(key.clone(), world.bus.send(&key, &message).await);
    }
}

async fn are_all_settled(world: &World, sent: &BTreeMap<String, u64>) -> Result<(), Vec<String>> {
    let mut unsettled = Vec::new();
    for (key, generation) in sent {
        let status = world.bus.status(key).await.unwrap_or_default();
        if status["generation"] != *generation || !(status["state"] == "ready" || status["state"] == "deleted") {
            unsettled.push(format!("{key}: {}", status["message"]));
        }
    }
    if unsettled.is_empty() { Ok(()) } else { Err(unsettled) }
}

/// `reference` is another Consul, which is given each set by hand. `judges_routes` says that Consul writes conditions.
async fn any_set_becomes_any_other(
    world: &World,
    mut writer: Service,
    consul: &ConsulApi,
    reference: &ConsulApi,
    has_all_kinds: bool,
    judges_routes: bool,
) {
    writer = writer.up().await;
    let (mut old, mut sent, mut kills) = (EntrySet::new(), BTreeMap::new(), 0);
    for seed in 0..setting("PILLION_TEST_SEEDS", 9) {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let mut new = if seed % 3 == 1 {
            entry_sets::with_protocols_swapped(&old)
        } else {
            entry_sets::random(&mut rng, has_all_kinds)
        };
        new.retain(|name, _| judges_routes || !(name.contains("-route.") || name.starts_with("api-gateway")));
        // A writer that gets the messages one by one acts on the sets in between too, which may allow more.
        let knows_all_messages = seed % 3 != 2;
        if knows_all_messages {
            writer.kill();
        }
        send_changes(world, &mut rng, &old, &new, &mut sent).await;
        for round in 0.. {
            assert!(round < 100, "{:?}", are_all_settled(world, &sent).await);
            writer.kill();
            if knows_all_messages {
                assert_eq!(entry_sets::leaks(&old, &stored(consul).await, &new), [""; 0]);
            }
            world.bus.expire_leases().await;
            writer.start_doomed(rng.u32(1..=30));
            let has_ended = async || {
                if writer.has_ended() { Ok(false) } else { are_all_settled(world, &sent).await.map(|()| true) }
            };
            if pillion_tests::eventually("its death, or every status", has_ended).await
                && stored(consul).await.keys().eq(new.keys())
            {
                break;
            }
            kills += 1;
        }
        writer.kill();
        world.bus.expire_leases().await;
        writer.start();
        clear(reference).await;
        by_hand(reference, reqwest::Method::PUT, &new).await;
        let expected = stored(reference).await;
        writer.ready().await;
        writer.passes(3 * new.len() as u8).await;
        assert_eq!(stored(consul).await, expected);
        let before = writer.metric("pillion_steps_total").await;
        writer.passes(2 * new.len() as u8).await;
        assert_eq!(writer.metric("pillion_steps_total").await, before, "it goes on writing");
        old = new;
    }
    assert!(kills > 10 && writer.log().contains("a staged change"), "{kills} kills");
}

#[tokio::test]
async fn any_set_becomes_any_other_in_any_order_and_with_kills() {
    let (world, reference) = futures::join!(world_for_kills(), World::with_consul());
    let is_new = !world.consul_is_older([1, 16, 0]);
    any_set_becomes_any_other(&world, writer(&world), &world.consul, &reference.consul, is_new, is_new).await;
}

#[tokio::test]
async fn on_the_fake_any_set_with_the_newer_kinds_becomes_any_other() {
    let (world, consul, reference) = futures::join!(World::new(), FakeEnterprise::start(), FakeEnterprise::start());
    let writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address);
    any_set_becomes_any_other(&world, writer, &consul.api, &reference.api, true, false).await;
}

fn router(service: &str, to: &str) -> Value {
    json!({"Kind": "service-router", "Name": service, "Routes": [{"Match": {"HTTP": {"PathPrefix": "/a"}}, "Destination": {"Service": to}}]})
}

fn gateway(protocol: &str) -> Value {
    json!({"Kind": "ingress-gateway", "Name": "edge", "Listeners": [{"Port": 80, "Protocol": protocol, "Services": [{"Name": "api"}]}]})
}

fn under_a_router_and_a_gateway(protocol: &str) -> Value {
    json!([gateway(protocol), router("api", "admin"), defaults("api", protocol), defaults("admin", protocol)])
}

async fn protocol_of_api(world: &World) -> Value {
    world.consul.get("discovery-chain/api").await["Chain"]["Protocol"].take()
}

#[tokio::test]
async fn an_ingress_takes_part_in_a_change_of_protocol_with_no_manage_protocols_and_diff_foresees_it() {
    let (world, writer) = start().await;
    let shown = cli(&world, "diff -f -", under_a_router_and_a_gateway("http")).await.exits(1).out;
    assert!(shown.contains("create service-router \"api\"") && !shown.contains("would stall"), "{shown}");
    cli(&world, "apply -f - --wait", under_a_router_and_a_gateway("http")).await.exits(0);

    let shown = cli(&world, "diff -f -", under_a_router_and_a_gateway("grpc")).await.exits(1).out;
    assert!(shown.contains("- Listeners[0].Services[0].Name") && !shown.contains("would stall"), "{shown}");
    cli(&world, "apply -f - --wait", under_a_router_and_a_gateway("grpc")).await.exits(0);
    assert_eq!((protocol_of_api(&world).await, stored(&world.consul).await.len()), (json!("grpc"), 4));
    assert_eq!(writer.log().matches("take services off").count(), 1);
    cli(&world, "diff -f -", under_a_router_and_a_gateway("grpc")).await.exits(0);

    cli(&world, "delete -f - --wait --yes", under_a_router_and_a_gateway("grpc")).await.exits(0);
    assert_eq!(stored(&world.consul).await, EntrySet::new());
}

#[tokio::test]
async fn the_proxy_defaults_can_change_under_a_router() {
    let (world, _writer) = start().await;
    let global = |config: Value| json!({"Kind": "proxy-defaults", "Name": "global", "Config": config});
    for config in [json!({"protocol": "http"}), json!({"protocol": "http", "a": 1}), json!({"protocol": "grpc"})] {
        cli(&world, "apply -f - --wait", json!([global(config.clone()), router("api", "admin")])).await.exits(0);
        assert_eq!(world.consul.get("config/proxy-defaults/global").await["Config"], config);
    }
}

#[tokio::test]
async fn what_waits_names_what_it_waits_for() {
    let (world, _writer) = start().await;
    let heard = world.bus.listen().await;
    let status = apply_until(&world, &router("api", "api"), "ProtocolMismatch").await;
    assert_eq!(status["state"], "reconciling");
    for words in ["`api` would be tcp, and the service-router `api` needs http", "advanced routing"] {
        assert_has(&status["message"], words);
    }

    // Defaults that are declared and cannot be written are named, by the router and by an ingress.
    let mut refused = defaults("api", "http");
    refused["Colour"] = "red".into();
    apply_until(&world, &refused, "ConsulRefused").await;
    world.bus.apply("ingress.dc1.edge", &json!({"entry": gateway("http")})).await;
    for waiting in ["entry.dc1.service-router.api", "ingress.dc1.edge"] {
        let status = world.bus.status_where(waiting, |status| status["reason"] == "EntryPending").await;
        assert_has(&status["message"], "until the entry `service-defaults.api` has written the service-defaults `api`");
    }
    apply_until(&world, &defaults("api", "http"), "ready").await;
    world.bus.status_where("ingress.dc1.edge", |status| status["state"] == "ready").await;
    assert_eq!(heard.count(|status| status["kind"] == "ingress" && status["reason"] == "ProtocolMismatch"), 0);

    let status = world.bus.reaches(&key(&refused), world.bus.delete(&key(&refused)).await, "stalled").await;
    assert_has(&status["message"], "the service-router `api`");
    assert_eq!(protocol_of_api(&world).await, "http");
}

#[tokio::test]
async fn a_staged_change_is_stored_first_and_survives_a_kill_at_each_step() {
    let world = world_for_kills().await;
    let mut writer = writer(&world).up().await;
    cli(&world, "apply -f - --wait", under_a_router_and_a_gateway("http")).await.exits(0);
    let mut was_caught_aside = false;
    for (failpoint, protocol) in (1..).zip(["grpc", "http"].into_iter().cycle()) {
        writer.stop().await;
        cli(&world, "apply -f -", under_a_router_and_a_gateway(protocol)).await.exits(0);
        writer.start_doomed(failpoint);
        let is_done = async || {
            stored(&world.consul)
                .await
                .get("ingress-gateway.edge")
                .is_some_and(|edge| edge["Listeners"][0]["Protocol"] == protocol)
        };
        until("its death, or the end", async || writer.has_ended() || is_done().await).await;
        let has_finished = is_done().await;
        writer.kill();
        if !stored(&world.consul).await.contains_key("service-router.api") {
            was_caught_aside = true;
            let row = "$JS.API.DIRECT.GET.KV_pillion_state.$KV.pillion_state.entry.dc1.=change";
            assert!(!world.bus.0.request(row, "".into()).await.unwrap().payload.is_empty(), "no change is stored");
        }
        world.bus.expire_leases().await;
        writer.start();
        cli(&world, "apply -f - --wait", under_a_router_and_a_gateway(protocol)).await.exits(0);
        until("the end", async || is_done().await).await;
        assert_eq!((protocol_of_api(&world).await, stored(&world.consul).await.len()), (json!(protocol), 4));
        if has_finished {
            break;
        }
    }
    assert!(was_caught_aside);
}

#[tokio::test]
async fn an_entry_that_no_resource_declares_is_named_and_never_set_aside() {
    let (world, _writer) = start().await;
    let both = |protocol| json!([defaults("api", protocol), defaults("admin", protocol)]);
    cli(&world, "apply -f - --wait", both("http")).await.exits(0);
    world.consul.put("config", &router("api", "admin")).await;
    let before = stored(&world.consul).await;
    let run = cli(&world, "apply -f - --wait", both("grpc")).await.exits(1);
    assert_has(run.out + &run.err, "the service-router `api` is set aside, and no resource declares");
    assert_eq!(stored(&world.consul).await, before);

    cli(&world, "apply -f - --adopt --wait", router("api", "admin")).await.exits(0);
    until("the change", async || protocol_of_api(&world).await == "grpc").await;
}
