//! A change of protocol that Consul blocks halfway.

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
