use pillion_tests::subjects::Resolver;
use pillion_tests::{World, assert_has};
use serde_json::json;

pillion_tests::fault_suites!(Resolver);

const KEY: &str = "image.pi4.envoy";

#[tokio::test]
async fn it_answers_with_the_newest_envoy_that_consul_lists() {
    let world = World::with_consul().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    let agent = world.consul.get("agent/self").await;
    let newest = agent["xDS"]["SupportedProxies"]["envoy"][0].as_str().unwrap();

    let status = world.bus.apply_until(KEY, &json!({"verify": "off"}), "ready").await;
    let wanted = json!({"image": format!("docker.io/envoyproxy/envoy:v{newest}"), "version": newest,
        "consul_version": agent["Config"]["Version"], "source": "default", "verified": false, "skipped": []});
    assert_eq!(status["result"], wanted);

    let pinned =
        world.bus.apply_until(KEY, &json!({"verify": "off", "image": "envoyproxy/envoy:v1.2.3"}), "ready").await;
    assert_eq!(
        [&pinned["result"]["image"], &pinned["result"]["source"]],
        ["docker.io/envoyproxy/envoy:v1.2.3", "spec"]
    );
    assert_has(&pinned["warnings"][0]["message"], newest);
}

#[tokio::test]
async fn a_consul_with_grpc_off_gets_no_fallback_and_heals_once_it_is_on() {
    let mut world = World::new().await;
    let port = std::mem::replace(&mut world.agent.config["ports"]["grpc"], json!(-1));
    world.agent.start().await.unwrap();
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    let generation = world.bus.apply(KEY, &json!({"verify": "off"})).await;
    let status = world.bus.reaches(KEY, generation, "stalled").await;
    assert_eq!([&status["reason"], &status["result"]], [&json!("GrpcDisabled"), &json!({})]);

    world.agent.config["ports"]["grpc"] = port;
    world.agent.start().await.unwrap();
    world.bus.reaches(KEY, generation, "ready").await;
}

#[tokio::test]
async fn a_platform_is_never_guessed() {
    let world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    let status = world.bus.apply_until(KEY, &json!({"versions": ["1.30.1"]}), "NodeUnknown").await;
    assert_eq!(status["result"], json!({}));
}
