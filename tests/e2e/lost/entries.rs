//! Ingress entries that must be neither lost nor reverted.

use std::path::PathBuf;

use pillion_tests::{ConsulApi, FakeEnterprise, Service, World, assert_has, eventually, skipped, until};
use serde_json::{Value, json};

use crate::entries::{start, writer};

const EDGE: &str = "ingress.dc1.edge";
const OTHER: &str = "ingress.dc1.other";
const RULES: &str = r#"operator = "write" service_prefix "" { policy = "write" }"#;
const NONE: [&str; 0] = [];

async fn restart(world: &World, writer: &mut Service) {
    writer.kill();
    world.bus.expire_leases().await;
    writer.start();
    writer.ready().await;
}

fn on_port(port: u16) -> Value {
    json!({"entry": {"listeners": [{"port": port, "services": [{"name": "db"}]}]}})
}

fn named(name: &str, mut spec: Value) -> Value {
    spec["entry"]["name"] = name.into();
    spec
}

/// One listener, whose services' protocols are managed.
fn managing(protocol: &str, services: &[&str]) -> Value {
    let services = Value::from_iter(services.iter().map(|name| json!({"name": name})));
    json!({"entry": {"listeners": [{"port": 80, "protocol": protocol, "services": services}]}, "manage_protocols": true})
}

async fn port(consul: &ConsulApi, gateway: &str) -> Value {
    consul.get(&format!("config/ingress-gateway/{gateway}")).await["Listeners"][0]["Port"].clone()
}

/// `SERVICE:PROTOCOL` for each service on the gateway, sorted.
async fn routes(consul: &ConsulApi, gateway: &str) -> Vec<String> {
    let entry = consul.get(&format!("config/ingress-gateway/{gateway}")).await;
    let mut routes = Vec::new();
    for listener in entry["Listeners"].as_array().into_iter().flatten() {
        for service in listener["Services"].as_array().unwrap() {
            routes.push(format!("{}:{}", service["Name"].as_str().unwrap(), listener["Protocol"].as_str().unwrap()));
        }
    }
    routes.sort();
    routes
}

async fn until_routes(consul: &ConsulApi, gateway: &str, expected: &[&str]) {
    eventually(&format!("{expected:?} on {gateway}"), async || {
        let routes = routes(consul, gateway).await;
        if routes == expected { Ok(()) } else { Err(routes) }
    })
    .await;
}

fn writes(world: &World) -> usize {
    world.to_consul.count("PUT /v1/") + world.to_consul.count("DELETE /v1/")
}

async fn assert_consul_is_empty(world: &World) {
    assert_eq!(world.consul.gateway_names().await, NONE);
    assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
}

async fn put_row(world: &World, key: &str, bytes: &[u8]) {
    assert!(world.bus.request(&format!("$KV.pillion_state.{key}"), bytes).await.unwrap()["seq"].is_u64());
}

/// Leaves in NATS and Consul what the first release did for `spec`. With no `entry`, it had written none.
async fn as_the_first_release(world: &World, name: &str, spec: &Value, held: &[&str], entry: Option<Value>) -> u64 {
    let row = |value: Value| rmp_serde::to_vec_named(&json!({"format": 1, "value": value})).unwrap();
    let key = format!("ingress.dc1.{name}");
    let generation = world.bus.apply(&key, spec).await;
    put_row(world, &key, &row(json!({"generation": generation, "fate": "live", "spec": spec, "held": held}))).await;
    if let Some(mut entry) = entry {
        entry["Kind"] = "ingress-gateway".into();
        entry["Meta"] = json!({"pillion-owner": "pillion", "pillion-resource": name});
        world.consul.put("config", &entry).await;
        let own = entry["Name"].as_str().unwrap();
        let index = world.consul.get(&format!("config/ingress-gateway/{own}")).await["CreateIndex"].take();
        let owned = json!([{"name": own.to_lowercase(), "create_index": index}]);
        put_row(world, &format!("entry.dc1.{name}"), &row(owned)).await;
    }
    generation
}

fn stored(name: &str, protocol: &str, service: &str) -> Option<Value> {
    Some(json!({"Name": name, "Listeners": [{"Port": 80, "Protocol": protocol, "Services": [{"Name": service}]}]}))
}

mod names {
    use super::*;

    #[tokio::test]
    async fn a_character_that_cannot_be_seen_is_refused_and_spelt_out() {
        let (world, _writer) = start().await;
        for (name, shown) in [("a\u{a0}b", r"a\u{a0}b"), ("a\u{200b}", r"a\u{200b}"), ("\u{e000}", r"\u{e000}")] {
            for spec in [named(name, on_port(80)), managing("http", &[name])] {
                assert_has(world.bus.apply_until(EDGE, &spec, "rejected").await["message"].as_str().unwrap(), shown);
            }
        }
        let status = world.bus.apply_until(EDGE, &managing("http", &["Namespace=x"]), "rejected").await;
        assert_has(&status["message"], "rename it");
    }

    #[tokio::test]
    async fn any_other_is_managed_to_the_end() {
        let (world, _writer) = start().await;
        for name in ["İzmir", "ΟΔΟΣ", "\u{212a}elvin", " a%2Fb?c#d\\e+ ", "店/✅"] {
            let spec = named(name, managing("http", &[name]));
            world.bus.apply_until(EDGE, &spec, "ready").await;
            world.bus.apply_until(EDGE, &named("plain", on_port(80)), "ready").await;
            assert_eq!(world.consul.gateway_names().await, ["plain"]);
            world.bus.apply_until(EDGE, &spec, "ready").await;
            world.bus.delete_and_wait(EDGE).await;
            assert_consul_is_empty(&world).await;
        }
    }

    #[tokio::test]
    async fn one_that_is_newer_than_consuls_unicode_can_be_corrected_or_deleted() {
        let (world, _writer) = start().await;
        // From Unicode 17.
        let name = "a\u{1faea}";
        for spec in [named(name, on_port(80)), managing("http", &[name])] {
            assert_has(&world.bus.apply_until(EDGE, &spec, "ConsulRefused").await["hint"], "Change the name");
            world.bus.apply_until(EDGE, &on_port(80), "ready").await;
            world.bus.apply_until(EDGE, &spec, "ConsulRefused").await;
            world.bus.delete_and_wait(EDGE).await;
            assert_consul_is_empty(&world).await;
        }
    }

    #[tokio::test]
    async fn those_that_wedged_the_first_release_can_be_corrected_and_deleted() {
        let (world, mut writer) = start().await;
        writer.stop().await;
        as_the_first_release(&world, "edge", &named("a\u{a0}b", on_port(80)), &["a\u{a0}b"], None).await;
        let spec = managing("http", &["a\u{200b}"]);
        as_the_first_release(&world, "other", &spec, &["other", "other//a\u{200b}"], None).await;
        let defaults = json!({"Kind": "service-defaults", "Name": "İzmir", "Protocol": "http", "Meta": {"pillion-owner": "pillion"}});
        world.consul.put("config", &defaults).await;
        let (spec, held) = (named("İzmir", managing("http", &["İzmir"])), ["i\u{307}zmir", "city//i\u{307}zmir"]);
        as_the_first_release(&world, "city", &spec, &held, stored("İzmir", "http", "İzmir")).await;
        as_the_first_release(&world, "road", &named("ΟΔΟΣ", on_port(80)), &["οδος"], stored("ΟΔΟΣ", "tcp", "db")).await;

        let sent = [
            (EDGE, world.bus.apply(EDGE, &on_port(80)).await, "ready"),
            (OTHER, world.bus.delete(OTHER).await, "deleted"),
            ("ingress.dc1.city", world.bus.delete("ingress.dc1.city").await, "deleted"),
            ("ingress.dc1.road", world.bus.apply("ingress.dc1.road", &on_port(80)).await, "ready"),
        ];
        writer.start();
        for (key, generation, state) in sent {
            world.bus.reaches(key, generation, state).await;
        }
        assert_eq!(world.consul.gateway_names().await, ["edge", "road"]);
        assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
    }

    #[tokio::test]
    async fn a_stored_spec_that_is_now_refused_stalls_leaves_its_entry_and_can_be_deleted() {
        let (world, mut writer) = start().await;
        writer.stop().await;
        let spec = json!({"entry": {"listeners": [{"port": 80, "services": [{"name": "a\u{a0}b"}]}]}});
        let generation =
            as_the_first_release(&world, "edge", &spec, &["edge"], stored("edge", "tcp", "a\u{a0}b")).await;
        writer.start();
        assert_has(&world.bus.reaches(EDGE, generation, "SpecOutdated").await["message"], "cannot be seen");
        writer.more_passes().await;
        assert_eq!((writes(&world), port(&world.consul, "edge").await), (0, json!(80)));
        world.bus.delete_and_wait(EDGE).await;
        assert_consul_is_empty(&world).await;
    }
}

mod a_blocked_change {
    use super::*;

    /// A gateway that the writer cannot read has `cache` behind http.
    async fn blocked(keys: &[&str], services: &[&str]) -> (World, Service) {
        let mut world = World::new().await;
        world.allow_many_kills();
        world.start_with_acls().await;
        world.token("writer", &format!(r#"{RULES} service "hidden" {{ policy = "deny" }}"#)).await;
        let writer = writer(&world).with("CONSUL_HTTP_TOKEN_FILE", world.path("secrets/writer").display()).up().await;
        for key in keys {
            world.bus.apply_until(key, &managing("http", services), "ready").await;
        }
        let mut hidden = stored("hidden", "http", "cache").unwrap();
        hidden["Kind"] = "ingress-gateway".into();
        world.consul.put("config", &hidden).await;
        (world, writer)
    }

    /// Kills the writer one step later each time, until that leaves `edge` with no service.
    async fn kill_while_off(world: &World, writer: &mut Service, spec: &Value) -> u64 {
        writer.stop().await;
        let generation = world.bus.apply(EDGE, spec).await;
        // Once the change is stored, the second failpoint follows its first write.
        for failpoint in (1..).flat_map(|later| [later, 2]) {
            writer.start_doomed(failpoint);
            until("its death", async || writer.has_ended()).await;
            world.bus.expire_leases().await;
            if routes(&world.consul, "edge").await.is_empty() {
                break;
            }
        }
        generation
    }

    #[tokio::test]
    async fn is_undone_by_a_writer_that_was_killed_with_the_service_off() {
        for spec in [managing("tcp", &["cache"]), named("border", managing("tcp", &["cache"]))] {
            let (world, mut writer) = blocked(&[EDGE], &["cache"]).await;
            let generation = kill_while_off(&world, &mut writer, &spec).await;
            writer.start();
            assert_has(&world.bus.reaches(EDGE, generation, "stalled").await["message"], "cannot read");
            assert_eq!(routes(&world.consul, "edge").await, ["cache:http"]);

            world.consul.delete("config/ingress-gateway/hidden").await;
            world.bus.apply_until(EDGE, &spec, "ready").await;
            let [name] = &world.consul.gateway_names().await[..] else { panic!("an old entry is left") };
            assert_eq!(routes(&world.consul, name).await, ["cache:tcp"]);
        }
    }

    #[tokio::test]
    async fn is_undone_before_a_refused_spec_stalls_and_before_an_orphan_is_let_go() {
        let (world, mut writer) = blocked(&[EDGE], &["cache"]).await;
        let mut refused = managing("tcp", &["cache"]);
        refused["entry"]["Colour"] = "red".into();
        for (message, word) in
            [(json!({"spec": refused}), "ConsulRefused"), (json!({"deleted": true, "orphan": true}), "deleted")]
        {
            kill_while_off(&world, &mut writer, &managing("tcp", &["cache"])).await;
            let generation = world.bus.send(EDGE, &message).await;
            writer.start();
            world.bus.reaches(EDGE, generation, word).await;
            assert_eq!(routes(&world.consul, "edge").await, ["cache:http"]);
        }
    }

    #[tokio::test]
    async fn is_undone_on_every_gateway_that_took_part() {
        let (world, mut writer) = blocked(&[EDGE, OTHER], &["cache"]).await;
        world.bus.apply_until(OTHER, &managing("tcp", &["cache"]), "stalled").await;
        let generation = kill_while_off(&world, &mut writer, &managing("tcp", &["cache"])).await;
        writer.start();
        world.bus.reaches(EDGE, generation, "stalled").await;
        for gateway in ["edge", "other"] {
            until_routes(&world.consul, gateway, &["cache:http"]).await;
        }
    }

    #[tokio::test]
    async fn is_undone_for_the_other_services_of_its_listener_too() {
        let (world, _writer) = blocked(&[EDGE], &["api", "cache"]).await;
        let mut spec = managing("grpc", &["api"]);
        let second = json!({"port": 81, "protocol": "grpc", "services": [{"name": "cache"}]});
        spec["entry"]["listeners"].as_array_mut().unwrap().push(second);
        world.bus.apply_until(EDGE, &spec, "stalled").await;
        assert_eq!(routes(&world.consul, "edge").await, ["api:http", "cache:http"]);
    }
}

mod other_kinds {
    use super::*;

    /// `None` if the test is skipped.
    async fn new_consul() -> Option<(World, Service)> {
        let mut world = World::new().await;
        if world.consul_is_older([1, 15, 0]) {
            skipped("Consul 1.15 or newer, for API gateways and HTTP intentions");
            return None;
        }
        world.start_with_acls().await;
        world.token("writer", RULES).await;
        let writer = writer(&world).with("CONSUL_HTTP_TOKEN_FILE", world.path("secrets/writer").display()).up().await;
        Some((world, writer))
    }

    async fn fake() -> (World, FakeEnterprise, Service) {
        let (world, consul) = (World::new().await, FakeEnterprise::start().await);
        let writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address).up().await;
        (world, consul, writer)
    }

    fn route_to(service: &str) -> Value {
        json!({"Kind": "http-route", "Name": "shop", "Parents": [{"Name": "front"}], "Rules": [{"Services": [{"Name": service}]}]})
    }

    fn intentions_of(service: &str) -> Value {
        let permissions = json!([{"Action": "allow", "HTTP": {"PathPrefix": "/"}}]);
        json!({"Kind": "service-intentions", "Name": service, "Sources": [{"Name": "till", "Permissions": permissions}]})
    }

    async fn defaults(consul: &ConsulApi) -> Vec<String> {
        let all = consul.get("config/service-defaults").await;
        all.as_array().unwrap().iter().map(|entry| entry["Name"].as_str().unwrap().to_owned()).collect()
    }

    async fn defaults_stay_for_those_that_need_them(world: &World, consul: &ConsulApi) {
        world.bus.apply_until(EDGE, &managing("http", &["a", "b", "c", "d", "unused"]), "ready").await;
        // Under this, Consul itself would let the defaults of `b` and `c` go.
        consul
            .put("config", &json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "grpc"}}))
            .await;
        let router =
            json!({"Kind": "service-router", "Name": "c", "Routes": [{"Match": {"HTTP": {"PathPrefix": "/a"}}}]});
        let terminating = json!({"Kind": "terminating-gateway", "Name": "out", "Services": [{"Name": "d"}]});
        for entry in [route_to("a"), intentions_of("b"), router, terminating] {
            consul.put("config", &entry).await;
        }
        world.bus.delete_and_wait(EDGE).await;
        assert_eq!(defaults(consul).await, ["a", "b", "c", "d"]);
    }

    #[tokio::test]
    async fn defaults_stay_while_needed_or_if_that_cannot_be_read() {
        let Some((world, _writer)) = new_consul().await else { return };
        defaults_stay_for_those_that_need_them(&world, &world.consul).await;

        world.token("writer", &format!(r#"{RULES} service "out" {{ policy = "deny" }}"#)).await;
        world.bus.apply_until(EDGE, &managing("http", &["e"]), "ready").await;
        world.bus.delete_and_wait(EDGE).await;
        assert_eq!(defaults(&world.consul).await, ["a", "b", "c", "d", "e"]);
    }

    #[tokio::test]
    async fn on_the_fake_defaults_stay_while_needed_or_if_that_cannot_be_read() {
        let (world, consul, _writer) = fake().await;
        defaults_stay_for_those_that_need_them(&world, &consul.api).await;

        world.bus.apply_until(EDGE, &managing("http", &["e"]), "ready").await;
        consul.refuse("GET /v1/config/http-route", 403, "Permission denied");
        world.bus.delete_and_wait(EDGE).await;
        assert_eq!(defaults(&consul.api).await, ["a", "b", "c", "d", "e"]);
    }

    async fn obstacles_are_named_and_nothing_is_taken_off(world: &World, consul: &ConsulApi, writer: &Service) {
        world.bus.apply_until(EDGE, &managing("http", &["api"]), "ready").await;
        for (entry, protocol, words) in [
            (intentions_of("api"), "tcp", "the intention from `till`"),
            (route_to("api"), "grpc", "the http-route `shop`"),
        ] {
            consul.put("config", &entry).await;
            let status = world.bus.apply_until(EDGE, &managing(protocol, &["api"]), "ProtocolMismatch").await;
            assert_has(&status["message"], words);
            assert!(!writer.log().contains("take services off"));
            assert_eq!(routes(consul, "edge").await, ["api:http"]);
        }
        // HTTP intentions work with grpc.
        consul.delete("config/http-route/shop").await;
        until_routes(consul, "edge", &["api:grpc"]).await;
    }

    #[tokio::test]
    async fn an_intention_or_a_route_that_blocks_a_change_is_named() {
        let Some((world, writer)) = new_consul().await else { return };
        obstacles_are_named_and_nothing_is_taken_off(&world, &world.consul, &writer).await;

        world.token("writer", &format!(r#"{RULES} service "api" {{ policy = "write" intentions = "deny" }}"#)).await;
        let status = world.bus.apply_until(EDGE, &managing("tcp", &["api"]), "TokenDenied").await;
        assert_has(&status["message"], "intention:read on `api`");
        assert_eq!(routes(&world.consul, "edge").await, ["api:grpc"]);
    }

    #[tokio::test]
    async fn on_the_fake_an_intention_or_a_route_that_blocks_a_change_is_named() {
        let (world, consul, writer) = fake().await;
        obstacles_are_named_and_nothing_is_taken_off(&world, &consul.api, &writer).await;

        // An obstacle that no read has shown is reported in Consul's words alone.
        consul.refuse("GET /v1/config/service-intentions", 404, "Config entry not found");
        let status = world.bus.apply_until(EDGE, &managing("tcp", &["api"]), "ConsulRefused").await;
        assert_has(&status["message"], "L7 intentions");
        assert!(!status.to_string().contains("gateway"), "{status}");
        assert_eq!(routes(&consul.api, "edge").await, ["api:grpc"]);
    }

    #[tokio::test]
    async fn on_the_fake_a_token_of_another_namespace_moves_the_entry() {
        let (world, consul) = (World::new().await, FakeEnterprise::start().await);
        world.write("token", "in-shop");
        let writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address);
        let _writer = writer.with("CONSUL_HTTP_TOKEN_FILE", world.path("token").display()).up().await;
        world.bus.apply_until(EDGE, &on_port(80), "ready").await;
        world.write("token", "in-bank");
        until("the move", async || consul.names("ingress-gateway") == ["default/bank/edge"]).await;
    }
}

mod installations {
    use super::*;

    #[tokio::test]
    async fn of_one_name_do_not_overwrite_each_other_without_adopt() {
        let ((first, mut first_writer), second) = (start().await, World::new().await);
        let second_writer = writer(&second).with("CONSUL_HTTP_ADDR", first.consul.address).up().await;
        let generation = first.bus.apply_until(EDGE, &on_port(1), "ready").await["generation"].as_u64().unwrap();
        assert_has(&second.bus.apply_until(EDGE, &on_port(2), "NotOwned").await["message"], "another installation");
        second.bus.delete_and_wait(EDGE).await;
        assert_eq!((port(&first.consul, "edge").await, writes(&first)), (json!(1), 1));

        let mut adopting = on_port(2);
        adopting["adopt"] = true.into();
        second.bus.apply_until(EDGE, &adopting, "ready").await;
        first.bus.reaches(EDGE, generation, "NotOwned").await;
        first_writer.more_passes().await;
        assert_eq!((port(&first.consul, "edge").await, writes(&first)), (json!(2), 1));

        // Neither takes the other's entries for ones that NATS has lost.
        second.bus.apply_until(OTHER, &on_port(3), "ready").await;
        restart(&first, &mut first_writer).await;
        first_writer.more_passes().await;
        assert!(first.bus.status(OTHER).await.is_err() && !second_writer.log().contains("Rewound"));
    }

    #[tokio::test]
    async fn a_restore_into_an_empty_nats_needs_adopt_only_for_other_content() {
        let (mut world, mut writer) = start().await;
        for key in [EDGE, OTHER] {
            world.bus.apply_until(key, &on_port(1), "ready").await;
        }
        writer.kill();
        world.empty_nats().await;
        writer.start();
        world.bus.apply_until(EDGE, &on_port(1), "ready").await;
        world.bus.apply_until(OTHER, &on_port(2), "NotOwned").await;
        assert_eq!(writes(&world), 2);
        restart(&world, &mut writer).await;
        world.bus.apply_until(EDGE, &on_port(2), "ready").await;
    }

    #[tokio::test]
    async fn entries_of_the_first_release_stay_with_the_one_that_has_their_record() {
        let (first, mut first_writer) = start().await;
        first_writer.stop().await;
        let mut generations = Vec::new();
        for name in ["edge", "other"] {
            generations
                .push(as_the_first_release(&first, name, &on_port(80), &[name], stored(name, "tcp", "db")).await);
        }
        first_writer.start();
        for (key, generation) in [EDGE, OTHER].into_iter().zip(generations) {
            first.bus.reaches(key, generation, "ready").await;
        }
        first_writer.more_passes().await;
        assert_eq!(writes(&first), 0);

        let second = World::new().await;
        let _second_writer = writer(&second).with("CONSUL_HTTP_ADDR", first.consul.address).up().await;
        second.bus.apply_until(EDGE, &on_port(2), "NotOwned").await;
        second.bus.delete_and_wait(EDGE).await;
        first.bus.apply_until(EDGE, &on_port(1), "ready").await;

        // The status still shows that the entry is this installation's.
        first_writer.stop().await;
        for row in ["other", "=undo.other", "=undo.edge"] {
            put_row(&first, &format!("entry.dc1.{row}"), b"\x82\xa6form").await;
        }
        let generation = first.bus.apply(OTHER, &on_port(1)).await;
        first_writer.start();
        first.bus.reaches(OTHER, generation, "ready").await;
        first.bus.delete_and_wait(EDGE).await;
        assert_eq!(
            (first.consul.gateway_names().await, port(&first.consul, "other").await),
            (vec!["other".into()], json!(1))
        );
    }
}

mod a_rewind {
    use super::*;

    const LOST: [&str; 7] = ["changed", "deleted", "full", "made", "orphaned", "renamed", "revived"];

    fn key(name: &str) -> String {
        format!("ingress.dc1.{name}")
    }

    /// It leaves no key in `Meta` for a third mark.
    fn full(port: u16) -> Value {
        let mut spec = on_port(port);
        spec["entry"]["meta"] = Value::from_iter((0..62).map(|number| (format!("k{number}"), "v")));
        spec
    }

    /// Gives a copy of NATS that lacks the last message of each of [`LOST`].
    async fn change_after_a_copy(world: &mut World) -> PathBuf {
        for name in ["changed", "deleted", "orphaned", "renamed", "revived", "same"] {
            world.bus.apply_until(&key(name), &on_port(1), "ready").await;
        }
        world.bus.apply_until(&key("full"), &full(1), "ready").await;
        world.bus.delete_and_wait(&key("revived")).await;
        let copy = world.copy_nats().await;
        for name in ["changed", "made", "revived"] {
            world.bus.apply_until(&key(name), &on_port(2), "ready").await;
        }
        world.bus.apply_until(&key("full"), &full(2), "ready").await;
        world.bus.apply_until(&key("renamed"), &named("new-name", on_port(2)), "ready").await;
        world.bus.delete_and_wait(&key("deleted")).await;
        let orphaned = world.bus.send(&key("orphaned"), &json!({"deleted": true, "orphan": true})).await;
        world.bus.reaches(&key("orphaned"), orphaned, "deleted").await;
        copy
    }

    async fn nothing_is_undone(world: &World, writer: &Service, writes_before: usize) {
        for name in LOST {
            world.bus.status_where(&key(name), |status| status["reason"] == "Rewound").await;
        }
        writer.passes(20).await;
        assert_eq!(writes(world), writes_before);
        assert_eq!(world.bus.status(&key("same")).await.unwrap()["state"], "ready");
    }

    async fn new_messages_are_acted_on(world: &World) {
        // Drift is still repaired where nothing was lost.
        world.consul.delete("config/ingress-gateway/same").await;
        until("the repair", async || port(&world.consul, "same").await == 1).await;
        for name in ["changed", "deleted"] {
            world.bus.apply_until(&key(name), &on_port(3), "ready").await;
            assert_eq!(port(&world.consul, name).await, 3);
        }
        let before = writes(world);
        world.bus.apply_until(&key("full"), &full(2), "ready").await;
        assert_eq!(writes(world), before);
        for name in ["made", "orphaned", "renamed", "revived"] {
            world.bus.delete_and_wait(&key(name)).await;
        }
    }

    #[tokio::test]
    async fn under_a_running_writer_undoes_nothing() {
        let (mut world, mut writer) = start().await;
        let copy = change_after_a_copy(&mut world).await;
        let before = writes(&world);
        world.rewind_nats(&copy).await;
        nothing_is_undone(&world, &writer, before).await;
        restart(&world, &mut writer).await;
        nothing_is_undone(&world, &writer, before).await;
        new_messages_are_acted_on(&world).await;
        assert_eq!(world.consul.gateway_names().await, ["changed", "deleted", "full", "orphaned", "same"]);
    }

    #[tokio::test]
    async fn under_a_stopped_writer_undoes_nothing() {
        let (mut world, mut writer) = start().await;
        let copy = change_after_a_copy(&mut world).await;
        writer.stop().await;
        let before = writes(&world);
        world.rewind_nats(&copy).await;
        for _ in 0..2 {
            restart(&world, &mut writer).await;
            nothing_is_undone(&world, &writer, before).await;
        }
        new_messages_are_acted_on(&world).await;
        assert_eq!(world.consul.gateway_names().await, ["changed", "deleted", "full", "orphaned", "same"]);
    }

    #[tokio::test]
    async fn does_not_hide_messages_that_were_sent_before_the_writer_came_back() {
        let (mut world, mut writer) = start().await;
        let copy = change_after_a_copy(&mut world).await;
        writer.kill();
        world.rewind_nats(&copy).await;
        let mut sent = Vec::new();
        for name in ["changed", "full", "made"] {
            sent.push((name, world.bus.apply(&key(name), &on_port(3)).await, "ready"));
        }
        for name in ["renamed", "revived"] {
            sent.push((name, world.bus.delete(&key(name)).await, "deleted"));
        }
        restart(&world, &mut writer).await;
        for (name, generation, state) in sent {
            world.bus.reaches(&key(name), generation, state).await;
        }
        world.bus.status_where(&key("deleted"), |status| status["reason"] == "Rewound").await;
        assert_eq!(world.consul.gateway_names().await, ["changed", "full", "made", "orphaned", "same"]);
        assert_eq!(port(&world.consul, "changed").await, 3);
    }

    #[tokio::test]
    async fn leaks_no_defaults_that_a_lost_message_made() {
        let (mut world, mut writer) = start().await;
        world.bus.apply_until(EDGE, &managing("http", &["a"]), "ready").await;
        let copy = world.copy_nats().await;
        world.bus.apply_until(EDGE, &managing("http", &["a", "b"]), "ready").await;
        writer.kill();
        world.rewind_nats(&copy).await;
        restart(&world, &mut writer).await;
        world.bus.status_where(EDGE, |status| status["reason"] == "Rewound").await;
        world.bus.delete_and_wait(EDGE).await;
        assert_consul_is_empty(&world).await;
    }

    #[tokio::test]
    async fn to_a_tombstone_does_not_delete_what_was_made_since() {
        let (mut world, mut writer) = start().await;
        world.bus.apply_until(EDGE, &on_port(1), "ready").await;
        writer.stop().await;
        let tombstone = world.bus.delete(EDGE).await;
        let copy = world.copy_nats().await;
        writer.start();
        world.bus.reaches(EDGE, tombstone, "deleted").await;
        world.bus.apply_until(EDGE, &on_port(2), "ready").await;
        writer.stop().await;
        world.rewind_nats(&copy).await;
        writer.start();
        world.bus.reaches(EDGE, tombstone, "Rewound").await;
        assert_eq!(port(&world.consul, "edge").await, 2);
    }
}
