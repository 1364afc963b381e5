//! Entries of other kinds that need a gateway's defaults, or block its change.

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
    consul.put("config", &json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "grpc"}})).await;
    let router = json!({"Kind": "service-router", "Name": "c", "Routes": [{"Match": {"HTTP": {"PathPrefix": "/a"}}}]});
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
    for (entry, protocol, words) in
        [(intentions_of("api"), "tcp", "the intention from `till`"), (route_to("api"), "grpc", "the http-route `shop`")]
    {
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
