//! What `run` says at `/readyz` and in its metrics.

use std::net::TcpListener;

use pillion_local::Process;
use pillion_tests::{World, assert_has, run, until_answered};
use serde_json::json;

use super::Pair;

#[tokio::test]
async fn it_names_what_it_waits_for_and_what_envoy_rejects_and_recovers_from_both() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let _api = pair.api.run(&world, &pair.mesh).await;
    let squatter = TcpListener::bind(pair.upstream.address()).unwrap();
    std::fs::remove_file(world.path("secrets/client")).unwrap();
    let command = pair.client.command(&world, &pair.mesh, "client.json");
    let _client = Process::start("run-client", command, world.directory()).unwrap();
    assert_has(pair.client.until_readyz_says("SecretMissing").await, "hint: Create the file");
    assert_eq!(pair.client.metric("pillion_xds_connected").await, 0);

    world.service_identity("client").await;
    let page = pair.client.until_readyz_says("ConfigRejected: Envoy rejects its listeners").await;
    assert_has(page, "Address already in use");
    let names = ["pillion_xds_connected", "pillion_xds_accepted", r#"pillion_not_ready{reason="ConfigRejected"}"#];
    assert_eq!(futures::future::join_all(names.map(|name| pair.client.metric(name))).await, [1, 0, 1]);

    drop(squatter);
    pair.client.until_readyz_says("ok").await;
    assert_eq!(until_answered(pair.upstream.number, None).await, "hello");
    assert_eq!(futures::future::join_all(names.map(|name| pair.client.metric(name))).await, [1, 1, 0]);
}

#[tokio::test]
async fn a_token_that_loses_a_right_is_named_and_so_is_one_that_cannot_be_checked() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let own = r#"service_prefix "client" { policy = "write" }"#;
    let reads = r#"service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }"#;
    let token = world.token("client", &format!("{own} {reads}")).await;
    run(pair.api.configure(&world, &pair.mesh, world.hook("once api.json")), b"").await.exits(0);
    let api = pair.api.start(&world, pair.api.command(&world, &pair.mesh, "-sidecar-for api")).await;
    let client = pair.client.run(&world, &pair.mesh).await;
    assert!(api.log().contains("RegisteredElsewhere") && !client.log().contains("RegisteredElsewhere"));

    let policy = format!("acl/policy/{}", token["Policies"][0]["ID"].as_str().unwrap());
    world.consul.put(&policy, &json!({"Name": "weaker", "Rules": own})).await;
    assert_has(pair.client.until_readyz_says("TokenDenied").await, r#"service "api" { policy = "read" }"#);
    world.service_identity("client").await;
    pair.client.until_readyz_says("ok").await;
    pair.assert_intentions_decide(&world).await;
}
