//! `run` takes up new tokens, certificates and logins under steady requests, and Envoy never sees one.

use std::fs;
use std::path::PathBuf;

use pillion_local::Process;
use pillion_tests::{
    Authority, FakeTlsPort, JwtIssuer, Sidecar, Traffic, World, assert_has, children_of, eventually, run, until,
};
use serde_json::{Value, json};

use super::{Pair, rotations, secret};

async fn until_reconnected<T>(sidecar: &Sidecar, change: impl Future<Output = T>) -> T {
    let before = sidecar.metric("pillion_xds_streams_total").await;
    let changed = change.await;
    until("a new stream", async || sidecar.metric("pillion_xds_streams_total").await > before).await;
    sidecar.until_readyz_says("ok").await;
    changed
}

fn envoy_of(run: &Process) -> u32 {
    let [envoy] = children_of(run.id())[..] else { panic!("`run` does not have one child") };
    envoy
}

fn of_process(id: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{id}/{file}")).unwrap()).into()
}

fn bootstrap_of(envoy: u32) -> PathBuf {
    of_process(envoy, "cmdline").split('\0').skip_while(|word| *word != "--config-path").nth(1).unwrap().into()
}

async fn assert_envoy_has_no(world: &World, sidecar: &Sidecar, run: &Process, secret: &str) {
    let envoy = envoy_of(run);
    let mut places = vec![fs::read_to_string(bootstrap_of(envoy)).unwrap(), run.log()];
    places.extend(["cmdline", "environ"].map(|file| of_process(envoy, file)));
    // Consul 1.8 itself puts the token into the listener, for the intention check.
    let dump =
        if world.consul_is_older([1, 9, 0]) { "/config_dump?mask=bootstrap" } else { "/config_dump?include_eds" };
    assert_has(sidecar.admin_page(dump).await, "xds.sock");
    for page in [dump, "/server_info", "/clusters", "/listeners", "/runtime", "/stats", "/certs"] {
        places.push(sidecar.admin_page(page).await);
    }
    assert_eq!(places.iter().position(|text| text.contains(secret)), None);
}

#[tokio::test]
async fn tokens_that_are_replaced_and_revoked_at_once_fail_no_request_and_restart_no_envoy() {
    let world = World::with_acls().await;
    let mut pair = Pair::on(&world).await;
    let runs = [pair.api.run(&world, &pair.mesh).await, pair.client.run(&world, &pair.mesh).await];
    let (envoys, traffic) = (runs.each_ref().map(envoy_of), Traffic::to(pair.upstream.number).await);
    for _ in 0..rotations() {
        let rotated = [(&pair.api, &pair.tokens[0]), (&pair.client, &pair.tokens[1])]
            .map(|(sidecar, old)| until_reconnected(sidecar, world.rotate(sidecar.name, old)));
        pair.tokens = futures::future::join_all(rotated).await.try_into().unwrap();
    }
    traffic.assert_none_failed().await;
    pair.assert_intentions_decide(&world).await;
    assert_eq!(runs.each_ref().map(envoy_of), envoys);
    assert_envoy_has_no(&world, &pair.api, &runs[0], secret(&pair.tokens[0])).await;

    // The old token may also go first.
    world.revoke(&pair.tokens[0]).await;
    pair.api.until_readyz_says("TokenNotFound").await;
    until_reconnected(&pair.api, world.service_identity("api")).await;
    pair.assert_intentions_decide(&world).await;
}

#[tokio::test]
async fn a_token_in_a_variable_does_not_reach_envoys_environment() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let (mut command, token) = (pair.api.command(&world, &pair.mesh, "api.json"), secret(&pair.tokens[0]));
    command.env_remove("CONSUL_HTTP_TOKEN_FILE").env("CONSUL_HTTP_TOKEN", token);
    command.env("CONSUL_TOKEN", token).env("ZONE", "north");
    let run = pair.api.start(&world, command).await;
    assert_envoy_has_no(&world, &pair.api, &run, token).await;
    assert_has(of_process(envoy_of(&run), "environ"), "ZONE=north");
}

#[tokio::test]
async fn a_new_token_that_will_not_do_leaves_the_old_one_in_use() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let (api, _client) = (pair.api.run(&world, &pair.mesh).await, pair.client.run(&world, &pair.mesh).await);
    let traffic = Traffic::to(pair.upstream.number).await;
    world.token("api", r#"service "api" { policy = "read" }"#).await;
    until("the failure", async || pair.api.metric("pillion_refresh_failing").await == 1).await;
    until("its line", async || api.log().contains("the token lacks service:write")).await;
    traffic.assert_none_failed().await;
    pair.api.until_readyz_says("ok").await;
    pair.assert_intentions_decide(&world).await;
    assert_eq!(pair.api.metric("pillion_xds_streams_total").await, 1);
}

/// Defines the proxy as a service of its own. When Consul 1.16 reloads a `sidecar_service` that has a check of its
/// own, it adds the default ones, which take the proxy out of the mesh until they first pass.
fn define_apart(sidecar: &mut Sidecar) {
    let mut proxy = sidecar.service["connect"].take()["sidecar_service"].take();
    (proxy["kind"], proxy["name"]) = ("connect-proxy".into(), format!("{}-sidecar-proxy", sidecar.name).into());
    proxy["proxy"]["destination_service_name"] = sidecar.name.into();
    proxy["proxy"]["local_service_port"] = sidecar.service["port"].clone();
    proxy["address"] = "127.0.0.1".into();
    sidecar.service = proxy;
}

#[tokio::test]
async fn a_new_ca_for_the_agent_and_the_client_and_a_restart_of_consul_restart_no_envoy() {
    let mut world = World::new().await;
    world.keep_consuls_data();
    let issue = |world: &World| {
        let ca = Authority::new(&world.path("ca.pem"));
        ca.issue(&world.path("agent"), "127.0.0.1", 2100);
        ca.issue(&world.path("client"), "client.test", 2100);
    };
    let has_own_tls = !world.consul_is_older([1, 14, 0]);
    let _https = has_own_tls.then(|| world.serve_https());
    if has_own_tls {
        world.agent.config["tls"]["grpc"] = json!({"verify_incoming": true});
    }
    issue(&world);
    world.start_with_acls().await;
    let mut pair = Pair::on(&world).await;
    [&mut pair.api, &mut pair.client].into_iter().for_each(define_apart);
    let fake = FakeTlsPort::start(world.directory(), pair.mesh.grpc_address()).await;
    let address = if has_own_tls { pair.mesh.grpc_address() } else { fake.address };
    let mut runs = Vec::new();
    for sidecar in [&pair.api, &pair.client] {
        let flags = "-grpc-ca-file ca.pem -client-cert client.pem -client-key client.key";
        let arguments = format!("{}.json -grpc-addr https://{address} {flags}", sidecar.name);
        runs.push(sidecar.start(&world, sidecar.command(&world, &pair.mesh, &arguments)).await);
    }
    let (envoys, traffic) = (Vec::from_iter(runs.iter().map(envoy_of)), Traffic::to(pair.upstream.number).await);

    let renew = async {
        issue(&world);
        if has_own_tls {
            world.consul.put("agent/reload", &json!({})).await;
        }
    };
    until_reconnected(&pair.client, until_reconnected(&pair.api, renew)).await;
    traffic.assert_none_failed().await;
    pair.assert_intentions_decide(&world).await;
    let key = fs::read_to_string(world.path("client.key")).unwrap();
    assert_envoy_has_no(&world, &pair.api, &runs[0], key.lines().nth(1).unwrap()).await;

    let traffic = Traffic::to(pair.upstream.number).await;
    // The agent stores a check's state only once it is reported, and else starts again with it critical.
    world.consul.put("agent/check/pass/service:api-sidecar-proxy", &json!({})).await;
    let restart = async {
        world.agent.process = None;
        until("the loss", async || pair.api.metric("pillion_xds_connected").await == 0).await;
        world.start_with_acls().await;
    };
    until_reconnected(&pair.client, until_reconnected(&pair.api, restart)).await;
    // Consul 1.8 is asked about each new connection, so none is let in while it is down.
    if !world.consul_is_older([1, 9, 0]) {
        traffic.assert_none_failed().await;
    }
    pair.assert_intentions_decide(&world).await;
    assert_eq!(Vec::from_iter(runs.iter().map(envoy_of)), envoys);
}

async fn logins(world: &World) -> Vec<Value> {
    let all = world.consul.get("acl/tokens?authmethod=pods").await;
    all.as_array().into_iter().flatten().map(|token| token["AccessorID"].clone()).collect()
}

async fn until_another_login(world: &World, last: &[Value]) -> Vec<Value> {
    eventually("one new login", async || {
        let now = logins(world).await;
        if now.len() == 1 && now != last { Ok(now) } else { Err(now) }
    })
    .await
}

const LOGIN: &str = "api.json --auth-method pods --bearer-token-file jwt --token-sink-file sink";

#[tokio::test]
async fn a_login_is_replaced_before_it_expires_and_when_it_is_revoked_and_ends_with_the_process() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    world.write("jwt", JwtIssuer::trusted_by(&world.consul).await.sign("api", 3600));
    // Consul allows no shorter life.
    let mut method = world.consul.get("acl/auth-method/pods").await;
    method["MaxTokenTTL"] = "1m".into();
    world.consul.put("acl/auth-method/pods", &method).await;
    let mut api = pair.api.start(&world, pair.api.command(&world, &pair.mesh, LOGIN)).await;
    let _client = pair.client.run(&world, &pair.mesh).await;
    let (envoy, first, traffic) = (envoy_of(&api), logins(&world).await, Traffic::to(pair.upstream.number).await);

    let second = until_reconnected(&pair.api, until_another_login(&world, &first)).await;
    traffic.assert_none_failed().await;
    pair.assert_intentions_decide(&world).await;
    assert!(!api.log().contains("WARN"), "{}", api.log());

    world.revoke(&json!({"AccessorID": second[0]})).await;
    until_reconnected(&pair.api, until_another_login(&world, &second)).await;
    pair.assert_intentions_decide(&world).await;
    assert_eq!(envoy_of(&api), envoy);

    assert_eq!(api.stop().await.unwrap().code(), Some(0));
    assert!(logins(&world).await.is_empty() && !world.path("sink").exists());
}

#[tokio::test]
async fn only_a_login_of_its_own_is_ended_and_one_that_a_kill_has_left_counts_as_such() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    world.write("jwt", JwtIssuer::trusted_by(&world.consul).await.sign("api", 3600));
    drop(pair.api.start(&world, pair.api.command(&world, &pair.mesh, LOGIN)).await);
    let left = logins(&world).await;
    let mut api = pair.api.start(&world, pair.api.command(&world, &pair.mesh, LOGIN)).await;
    until_another_login(&world, &left).await;
    assert_eq!(api.stop().await.unwrap().code(), Some(0));

    run(world.consul_command("login -method pods -bearer-token-file jwt -token-sink-file sink"), b"").await.exits(0);
    let mut api = pair.api.start(&world, pair.api.command(&world, &pair.mesh, "api.json --token-sink-file sink")).await;
    assert_eq!(api.stop().await.unwrap().code(), Some(0));
    assert!(logins(&world).await.len() == 1 && world.path("sink").exists());
}

#[tokio::test]
async fn a_bootstrap_that_another_program_rewrites_is_followed() {
    let world = World::with_acls().await;
    let mut pair = Pair::on(&world).await;
    let write = async |pair: &Pair| {
        let once = pair.api.configure(&world, &pair.mesh, world.hook("once api.json"));
        let text = run(once, b"").await.exits(0).out;
        // As Nomad does, this empties the file before it writes.
        fs::write(world.path("theirs.json"), "").unwrap();
        fs::write(world.path("theirs.json"), text).unwrap();
    };
    write(&pair).await;
    let mut api = pair.api.start(&world, pair.api.command(&world, &pair.mesh, "--bootstrap theirs.json")).await;
    let _client = pair.client.run(&world, &pair.mesh).await;
    let (envoy, traffic) = (envoy_of(&api), Traffic::to(pair.upstream.number).await);
    for _ in 0..rotations() {
        let old = std::mem::replace(&mut pair.tokens[0], world.service_identity("api").await);
        let rotate = async {
            write(&pair).await;
            world.revoke(&old).await;
        };
        until_reconnected(&pair.api, rotate).await;
    }
    // Neither another service's token nor a missing file ends the stream.
    let wrong = fs::read_to_string(world.path("theirs.json")).unwrap();
    world.write("theirs.json", wrong.replace(secret(&pair.tokens[0]), secret(&pair.tokens[1])));
    until("the refusal", async || api.log().contains("stay so: TokenDenied")).await;
    fs::remove_file(world.path("theirs.json")).unwrap();
    until("the loss", async || api.log().contains("No such file")).await;
    traffic.assert_none_failed().await;
    pair.assert_intentions_decide(&world).await;
    assert_eq!(envoy_of(&api), envoy);
    assert_envoy_has_no(&world, &pair.api, &api, secret(&pair.tokens[0])).await;

    assert_eq!(api.stop().await.unwrap().code(), Some(0));
    assert!(world.consul.service_ids().await.contains(&"api-sidecar-proxy".into()));
}
