//! NATS accounts that have limits.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use pillion_local::provision::{Dependency, NATS_NEWEST, NATS_OLDEST};
use pillion_tests::{Cluster, World, assert_has, eventually};
use serde_json::{Value, json};

use crate::gitops::cli;

const STREAMS: [&str; 4] = ["PILLION_DESIRED", "KV_pillion_status", "KV_pillion_state", "KV_pillion_leases"];

/// Starts NATS anew, with one account that has these limits.
async fn limit(world: &mut World, limits: &str) {
    let account = format!("jetstream {{ {limits} }}, users = [{{ user: shop, password: unused }}]");
    world.nats.config = format!("no_auth_user: shop\naccounts {{ SHOP {{ {account} }} }}");
    world.empty_nats().await;
}

async fn make_stream(world: &World, name: &str, max_bytes: u64) {
    let (subject, config) = (format!("$JS.API.STREAM.CREATE.{name}"), json!({"name": name, "max_bytes": max_bytes}));
    assert_eq!(world.bus.request(&subject, config.to_string().as_bytes()).await.unwrap()["error"], Value::Null);
}

async fn streams_fit_the_account(nats: &Dependency) {
    let mut world = World::on(nats).await;
    limit(&mut world, "max_streams: 2, max_consumers: 100").await;
    let refused = cli(&world, "setup", "").await.exits(1);
    assert_has(refused.err, "maximum number of streams");
    assert_has(refused.out, "allows 2 streams, 100 consumers on a stream (enough for about 22 nodes)");

    limit(
        &mut world,
        "max_bytes_required: true, max_consumers: 100, max_mem: 0, max_file: 100MB, disk_max_stream_bytes: 50MB",
    )
    .await;
    make_stream(&world, "ORDERS", 50 << 20).await;
    let made = cli(&world, "setup", "").await.exits(0).out;
    assert_has(&made, "PILLION_DESIRED may hold 12.5 MiB");
    assert_has(&made, "KV_pillion_history may hold 10.0 MiB");
    assert_eq!(cli(&world, "setup", "").await.exits(0).out.matches("unchanged").count(), 5);

    // A service that finds no streams fits them too.
    limit(&mut world, "max_bytes_required: true, max_consumers: 2000, disk_max_stream_bytes: 1MB").await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.bus.apply_until("image.n1.a", &json!({"verify": "off", "versions": ["1.30.1"]}), "ready").await;
    for name in STREAMS {
        let config = world.bus.stream(name).await["config"].take();
        assert_eq!([&config["max_bytes"], &config["max_consumers"]], [1 << 20, 2000]);
    }
}

#[tokio::test]
async fn streams_fit_the_accounts_limits_and_setup_says_what_those_allow() {
    futures::join!(streams_fit_the_account(&NATS_OLDEST), streams_fit_the_account(&NATS_NEWEST));
}

#[tokio::test]
async fn an_admin_that_may_not_read_the_limits_still_sets_up_and_is_told() {
    let mut world = World::new().await;
    world.restrict().await;
    world.regrant(|subject| subject != "$JS.API.INFO").await;
    assert_has(world.cli_as("admin", "setup").await.exits(0).err, "limits are unknown");
}

/// Only an account that an operator has signed can have tiers.
fn jwt(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    claims["version"] = 2.into();
    let body = json!({"iss": issuer.public_key(), "sub": subject.public_key(), "nats": claims});
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), body];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

/// Gives the configuration of a server with one such account, and writes `user.creds` for it.
fn with_tiers(world: &World, tiers: Value) -> String {
    let (operator, user) = (KeyPair::new_operator(), KeyPair::new_user());
    let (system, account) = (KeyPair::new_account(), KeyPair::new_account());
    let of_user = jwt(&account, &user, json!({"type": "user", "subs": -1, "data": -1, "payload": -1}));
    let block = |what, text| format!("-----BEGIN {what}-----\n{text}\n------END {what}------\n");
    world.write("user.creds", block("NATS USER JWT", of_user) + &block("USER NKEY SEED", user.seed().unwrap()));
    let preloaded = [(&system, json!({})), (&account, tiers)].map(|(key, tiers)| {
        let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "tiered_limits": tiers});
        format!("{}: {}", key.public_key(), jwt(&operator, key, json!({"type": "account", "limits": limits})))
    });
    format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{\n{}\n}}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        system.public_key(),
        preloaded.join("\n")
    )
}

#[tokio::test]
async fn in_a_cluster_the_streams_take_the_tier_that_the_account_has() {
    let world = World::new().await;
    let tier = json!({"disk_storage": 100 << 20, "streams": 10, "consumer": 20, "max_bytes_required": true});
    let cluster = Cluster::start_with(world.directory(), &with_tiers(&world, json!({"R1": tier}))).await;
    let login = format!("--creds user.creds --nats {}", cluster.urls());
    // A cluster that has just formed may need a moment.
    let said = eventually("the cluster", async || {
        let setup = cli(&world, &format!("setup {login}"), "").await;
        if setup.code == Some(0) { Ok(setup.out) } else { Err(setup) }
    })
    .await;
    assert_has(&said, "tier R1 allows 10 streams, 100.0 MiB of storage, 20 consumers");
    assert_has(&said, "PILLION_DESIRED may hold 25.0 MiB");
    assert_eq!(cli(&world, &format!("setup {login}"), "").await.exits(0).out.matches("unchanged").count(), 5);
}
