//! `manage_protocols`.

use pillion_tests::{Service, World, assert_has, failpoints, until};
use serde_json::{Value, json};

const EDGE: &str = "ingress.dc1.edge";
const OTHER: &str = "ingress.dc1.other";
const RULES: &str = r#"operator = "write" service_prefix "" { policy = "write" }"#;

/// `cache` behind this protocol, beside `db`, which no change concerns.
fn spec(protocol: &str) -> Value {
    let listeners = json!([{"port": 80, "protocol": protocol, "services": [{"name": "cache"}]}, {"port": 5432, "services": [{"name": "db"}]}]);
    json!({"entry": {"listeners": listeners}, "manage_protocols": true})
}

fn theirs(name: &str, protocol: &str) -> Value {
    json!({"Kind": "ingress-gateway", "Name": name, "Listeners": [{"Port": 1, "Protocol": protocol, "Services": [{"Name": "cache"}]}]})
}

async fn start(has_acls: bool) -> (World, Service) {
    start_with(has_acls, false).await
}

async fn start_with(has_acls: bool, is_killed_often: bool) -> (World, Service) {
    let mut world = World::new().await;
    if is_killed_often {
        world.allow_many_kills();
    }
    if has_acls {
        world.start_with_acls().await
    } else {
        world.start_consul().await
    }
    let mut writer = world.service("ingress", &["ingress", "--datacenter", "dc1", "--writes-per-second", "0"]);
    if has_acls {
        world.token("writer", RULES).await;
        writer = writer.with("CONSUL_HTTP_TOKEN_FILE", world.path("secrets/writer").display());
    }
    (world, writer.up().await)
}

/// The first word of each step that the writer has logged since its log was `from` bytes long.
fn steps(writer: &Service, from: &mut usize) -> String {
    let log = writer.log();
    let new = &log[std::mem::replace(from, log.len())..];
    let words = new
        .lines()
        .filter(|line| line.contains("INFO") && line.contains('`'))
        .filter_map(|line| line.split("}: ").nth(1)?.split(' ').next());
    words.collect::<Vec<_>>().join(" ")
}

async fn state(world: &World, gateway: &str) -> Value {
    let listeners = world.consul.get(&format!("config/ingress-gateway/{gateway}")).await["Listeners"].take();
    let routes = listeners
        .as_array()
        .into_iter()
        .flatten()
        .map(|listener| json!([listener["Services"][0]["Name"], listener["Protocol"]]));
    json!([world.consul.get("discovery-chain/cache").await["Chain"]["Protocol"], routes.collect::<Value>()])
}

fn settled(protocol: &str) -> Value {
    json!([protocol, [["cache", protocol], ["db", "tcp"]]])
}

#[tokio::test]
async fn defaults_come_first_and_go_last_and_a_service_leaves_only_when_it_must() {
    let ((world, writer), mut read) = (start(false).await, 0);
    for (protocol, expected) in
        [("tcp", "write"), ("http", "have set write"), ("grpc", "take write write"), ("tcp", "take write write")]
    {
        world.bus.apply_until(EDGE, &spec(protocol), "ready").await;
        assert_eq!((steps(&writer, &mut read).as_str(), state(&world, "edge").await), (expected, settled(protocol)));
    }
    world.bus.delete_and_wait(EDGE).await;
    let log = writer.log();
    assert!(log.find("delete the entry `edge`").unwrap() < log.find("delete the defaults of `cache`").unwrap());
    assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
}

async fn converges_when_killed_at_each_step(has_acls: bool, changes: impl Iterator<Item = (&str, &str)>) {
    let (world, mut writer) = start_with(has_acls, true).await;
    for (from, to) in changes {
        for (kills, failpoint) in failpoints(if has_acls { 5 } else { 3 }).enumerate() {
            world.bus.apply_until(EDGE, &spec(from), "ready").await;
            writer.stop().await;
            let generation = world.bus.apply(EDGE, &spec(to)).await;
            writer.start_doomed(failpoint);
            let was_killed = tokio::select! {
                biased;
                () = until("its death", async || writer.has_ended()) => true,
                _ = world.bus.reaches(EDGE, generation, "ready") => false,
            };
            assert!(state(&world, "edge").await[1].as_array().unwrap().contains(&json!(["db", "tcp"])));
            writer.kill();
            world.bus.expire_leases().await;
            writer.start();
            world.bus.reaches(EDGE, generation, "ready").await;
            assert_eq!(state(&world, "edge").await, settled(to), "{from} to {to}, killed at {failpoint}");
            writer.ready().await;
            if !was_killed {
                assert!(kills >= 2 && failpoint > 6, "only {kills} kills, before failpoint {failpoint}");
                break;
            }
        }
    }
}

fn changes(with_tcp: bool) -> impl Iterator<Item = (&'static str, &'static str)> {
    let all = ["tcp", "http", "http2", "grpc"];
    all.into_iter()
        .flat_map(move |from| all.map(|to| (from, to)))
        .filter(move |(from, to)| from != to && [*from, *to].contains(&"tcp") == with_tcp)
}

#[tokio::test]
async fn every_change_to_and_from_tcp_converges_when_killed_at_each_step() {
    futures::join!(
        converges_when_killed_at_each_step(false, changes(true)),
        converges_when_killed_at_each_step(true, changes(true))
    );
}

#[tokio::test]
async fn every_change_among_the_others_converges_when_killed_at_each_step() {
    futures::join!(
        converges_when_killed_at_each_step(false, changes(false)),
        converges_when_killed_at_each_step(true, changes(false))
    );
}

#[tokio::test]
async fn defaults_that_were_there_keep_their_fields_and_are_never_deleted() {
    let (world, _writer) = start(true).await;
    let defaults = json!({"Kind": "service-defaults", "Name": "cache", "MeshGateway": {"Mode": "local"}, "Meta": {"team": "shop"}});
    world.consul.put("config", &defaults).await;
    world
        .consul
        .put("config", &json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "grpc"}}))
        .await;
    world.bus.apply_until(EDGE, &spec("http"), "ready").await;
    assert_eq!(world.consul.get("config/service-defaults/db").await["Protocol"], "tcp");
    world.bus.delete_and_wait(EDGE).await;
    let left = world.consul.get("config/service-defaults").await;
    assert_eq!(
        json!([left[0]["MeshGateway"], left[0]["Meta"], left[0]["Protocol"], left[1]]),
        json!([defaults["MeshGateway"], defaults["Meta"], "http", null])
    );
}

#[tokio::test]
async fn what_blocks_a_change_is_named_and_the_service_stays_on() {
    let (world, writer) = start(true).await;
    world.bus.apply_until(EDGE, &spec("http"), "ready").await;
    let stays = async |spec: &Value, reason: &str, words: &str| {
        assert_has(&world.bus.apply_until(EDGE, spec, reason).await["message"], words);
        writer.more_passes().await;
        assert_eq!((state(&world, "edge").await, writer.log().contains("take services off")), (settled("http"), false));
    };
    let mut refused = spec("grpc");
    refused["entry"]["Colour"] = "red".into();
    stays(&refused, "ConsulRefused", "Colour").await;

    world
        .consul
        .put(
            "config",
            &json!({"Kind": "service-router", "Name": "cache", "Routes": [{"Match": {"HTTP": {"PathPrefix": "/a"}}}]}),
        )
        .await;
    stays(&spec("tcp"), "ProtocolMismatch", "the service-router `cache` needs http").await;
    world.consul.put("config", &theirs("by-hand", "http")).await;
    world.consul.delete("config/service-router/cache").await;
    stays(&spec("tcp"), "ProtocolMismatch", "the gateway `by-hand` has it behind http").await;

    world.token("writer", r#"operator = "write" service_prefix "" { policy = "read" }"#).await;
    world.consul.delete("config/ingress-gateway/by-hand").await;
    stays(&spec("tcp"), "TokenDenied", "service:write on `cache`").await;
    world.token("writer", &format!("{RULES} ")).await;
    world.bus.status_where(EDGE, |status| status["state"] == "ready").await;
    assert_eq!(state(&world, "edge").await, settled("tcp"));
}

#[tokio::test]
async fn a_blocker_that_no_read_shows_costs_the_service_one_moment_and_no_more() {
    let (world, writer) = start(true).await;
    world.token("writer", &format!(r#"{RULES} service "hidden" {{ policy = "deny" }}"#)).await;
    world.bus.apply_until(EDGE, &spec("http"), "ready").await;
    world.consul.put("config", &theirs("hidden", "http")).await;
    assert_has(&world.bus.apply_until(EDGE, &spec("tcp"), "stalled").await["message"], "cannot read");
    writer.more_passes().await;
    assert_eq!(state(&world, "edge").await, settled("http"));
    assert_eq!(writer.log().matches("take services off").count(), 1);

    // Nor are the defaults that it needs deleted.
    world.bus.delete_and_wait(EDGE).await;
    assert_eq!(world.consul.get("config/service-defaults/cache").await["Protocol"], "http");
}

#[tokio::test]
async fn gateways_that_share_a_service_stall_while_they_disagree_and_then_change_together() {
    let (world, writer) = start(false).await;
    for key in [EDGE, OTHER] {
        world.bus.apply_until(key, &spec("http"), "ready").await;
    }
    let writes = world.to_consul.count("PUT /v1/");
    let generation = world.bus.apply(EDGE, &spec("tcp")).await;
    for (key, words) in [(EDGE, "the ingress `other` wants http"), (OTHER, "the ingress `edge` wants tcp")] {
        assert_has(&world.bus.status_where(key, |status| status["state"] == "stalled").await["message"], words);
    }
    writer.more_passes().await;
    assert_eq!(world.to_consul.count("PUT /v1/"), writes);

    world.bus.apply_until(OTHER, &spec("tcp"), "ready").await;
    world.bus.reaches(EDGE, generation, "ready").await;
    assert_eq!([state(&world, "edge").await, state(&world, "other").await], [settled("tcp"), settled("tcp")]);
    assert_eq!(writer.log().matches("take services off").count(), 2);

    // The defaults go with their last user, whoever made them.
    world.bus.delete_and_wait(EDGE).await;
    assert!(world.consul.get("config/service-defaults/cache").await.is_object());
    world.bus.apply_until(OTHER, &json!({"entry": {}, "manage_protocols": true}), "ready").await;
    assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
}

#[tokio::test]
async fn a_rename_and_a_change_of_protocol_go_through_together() {
    let (world, _writer) = start(false).await;
    world.bus.apply_until(EDGE, &spec("http"), "ready").await;
    let mut renamed = spec("grpc");
    renamed["entry"]["name"] = "border".into();
    world.bus.apply_until(EDGE, &renamed, "ready").await;
    assert_eq!(
        (state(&world, "border").await, world.consul.gateway_names().await),
        (settled("grpc"), vec!["border".into()])
    );
}

fn routing(protocol: &str, services: &[&str]) -> Value {
    let listener =
        |(at, name): (usize, &&str)| json!({"port": 80 + at, "protocol": protocol, "services": [{"name": name}]});
    json!({"entry": {"listeners": services.iter().enumerate().map(listener).collect::<Value>()}, "manage_protocols": true})
}

#[tokio::test]
async fn in_a_chain_of_gateways_none_lets_go_until_the_furthest_can() {
    let (world, writer) = start(false).await;
    let chain = [("ingress.dc1.a", &["s1"][..]), ("ingress.dc1.b", &["s1", "s2"]), ("ingress.dc1.c", &["s2"])];
    for (key, services) in chain {
        world.bus.apply_until(key, &routing("http", services), "ready").await;
    }
    let mut refused = routing("grpc", &["s2"]);
    refused["entry"]["bogus"] = 1.into();
    world.bus.apply(chain[2].0, &refused).await;
    let mut generations = Vec::new();
    for (key, services) in &chain[..2] {
        generations.push(world.bus.apply(key, &routing("grpc", services)).await);
    }
    world.bus.reaches(chain[0].0, generations[0], "stalled").await;
    writer.passes(12).await;
    assert!(!writer.log().contains("take services off"));

    world.bus.apply_until(chain[2].0, &routing("grpc", &["s2"]), "ready").await;
    for ((key, _), generation) in chain.into_iter().zip(generations) {
        world.bus.reaches(key, generation, "ready").await;
    }
}

#[tokio::test]
async fn defaults_stay_for_a_wildcard_listener_and_diff_judges_files_together() {
    let (world, _writer) = start(false).await;
    let file = |name: &str, spec: Value| json!({"kind": "ingress", "scope": "dc1", "name": name, "spec": spec});
    let both = |protocol| json!([file("edge", spec(protocol)), file("other", spec(protocol))]).to_string();
    world.cli(&["apply", "-f", "-", "--wait"], &both("http")).await.exits(0);
    let shown = world.cli(&["diff", "-f", "-"], &both("grpc")).await.exits(1).out;
    assert!(shown.contains("update service-defaults") && !shown.contains("would stall"), "{shown}");
    let unknown = file("new", json!({"entry": {"bogus": 1}})).to_string();
    assert_has(world.cli(&["diff", "-f", "-"], &unknown).await.exits(1).out, "would stall with ConsulRefused");

    world.bus.delete_and_wait(OTHER).await;
    world.bus.apply_until(EDGE, &routing("http", &["*"]), "ready").await;
    assert_eq!(world.consul.get("config/service-defaults/cache").await["Protocol"], "http");

    let loose = r#"{"KIND": "ingress-gateway", "name": "z", "Listeners": {"PORT": 80, "Protocol": "http", "Services": {"Name": "a", "Hosts": "a.b"}}}"#;
    let read = world.cli(&["validate", "-f", "-", "-o", "json"], loose).await.exits(0).json();
    assert_eq!(read[0]["spec"]["entry"]["Listeners"][0]["Services"], json!([{"Name": "a", "Hosts": ["a.b"]}]));
}
