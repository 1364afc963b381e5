//! `pillion credentials`, with a server that lists its users and with one that has an operator.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use pillion_local::Signal;
use pillion_tests::{Run, World, assert_has, until};
use serde_json::{Value, json};

async fn cli(world: &World, line: &str) -> Run {
    world.cli(&Vec::from_iter(line.split_whitespace()), "").await
}

/// Makes a user, and checks that its secret is in its file alone.
async fn make(world: &World, file: &str, arguments: &str) {
    let run = cli(world, &format!("credentials {arguments} --file {file}")).await.exits(0);
    assert_eq!(fs::metadata(world.path(file)).unwrap().permissions().mode() & 0o777, 0o600);
    let text = fs::read_to_string(world.path(file)).unwrap();
    let seed = text.lines().find(|line| line.starts_with("SU")).unwrap();
    assert!(!(run.out + &run.err + &fs::read_to_string(world.path("users.json")).unwrap_or_default()).contains(seed));
}

/// The node's user serves its own node, and may not publish.
async fn assert_the_node_joins(world: &World, flag: &str, variable: &str) {
    let _agent = world.service("node", &["node"]).with(variable, world.path("n1.key").display()).up().await;
    until("the node", async || cli(world, &format!("get node n1 agent {flag} admin.key")).await.code == Some(0)).await;
    assert_eq!(world.violations(), [""; 0]);
    world.write("image.json", json!({"kind": "image", "scope": "n1", "name": "a", "spec": {}}).to_string());
    assert_has(cli(world, &format!("apply --force -f image.json {flag} n1.key")).await.exits(1).err, "denied");
}

#[tokio::test]
async fn a_node_joins_a_server_that_lists_its_users() {
    let mut world = World::new().await;
    make(&world, "admin.key", "admin --users users.json").await;
    world.nats.config = "authorization { include users.json }".into();
    world.nats.start().await.unwrap();
    cli(&world, "setup --nkey admin.key").await.exits(0);

    make(&world, "n1.key", "bootstrap --node n1 --users users.json").await;
    let seed = fs::read(world.path("n1.key")).unwrap();
    make(&world, "n1.key", "node bootstrap --node n1 --users users.json").await;
    let list: Value = serde_json::from_slice(&fs::read(world.path("users.json")).unwrap()).unwrap();
    assert_eq!((list["users"].as_array().unwrap().len(), fs::read(world.path("n1.key")).unwrap()), (2, seed));
    let printed = cli(&world, "permissions node bootstrap --node n1 -o json").await.exits(0).json();
    assert_eq!(list["users"][1]["permissions"], printed["nats"]);
    world.nats.process.as_mut().unwrap().signal(Signal::HUP);
    assert_the_node_joins(&world, "--nkey", "NATS_NKEY").await;

    // Neither flag overwrites a file that holds something else.
    assert_has(cli(&world, "credentials admin --file users.json").await.exits(2).err, "name a new file");
    assert_has(cli(&world, "credentials admin --file new.key --users n1.key").await.exits(2).err, "is not JSON");
    assert_has(cli(&world, "credentials audit --file audit.key").await.exits(2).err, "needs no NATS user");
}

fn signed(issuer: &KeyPair, subject: &KeyPair, nats: Value) -> String {
    let claims = json!({"jti": "1", "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats});
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
    let text = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(text.as_bytes()).unwrap()))
}

#[tokio::test]
async fn a_node_joins_a_server_with_an_operator_and_no_reload() {
    let mut world = World::new().await;
    let (operator, [system, account, signer]) = (KeyPair::new_operator(), [(); 3].map(|()| KeyPair::new_account()));
    let unlimited = ["subs", "data", "payload", "conn", "mem_storage", "disk_storage", "streams", "consumer"];
    let limits = Value::from_iter(unlimited.map(|limit| (limit, -1)));
    let ours = json!({"type": "account", "version": 2, "limits": limits, "signing_keys": [signer.public_key()]});
    let accounts = json!({
        system.public_key(): signed(&operator, &system, json!({"type": "account", "version": 2})),
        account.public_key(): signed(&operator, &account, ours),
    });
    let own = signed(&operator, &operator, json!({"type": "operator", "version": 2}));
    world.nats.config = format!(
        "operator: {own}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload: {accounts:#}",
        system.public_key()
    );
    world.nats.start().await.unwrap();
    world.write("account.nk", account.seed().unwrap());
    world.write("signer.nk", signer.seed().unwrap());

    make(&world, "admin.key", "admin --signing-key account.nk").await;
    cli(&world, "setup --creds admin.key").await.exits(0);
    make(&world, "n1.key", &format!("node --node n1 --signing-key signer.nk --account {}", account.public_key())).await;
    assert_the_node_joins(&world, "--creds", "NATS_CREDS").await;

    let mistaken = cli(&world, &format!("credentials admin --file x --signing-key {}", account.seed().unwrap())).await;
    assert!(!mistaken.exits(2).err.contains(&account.seed().unwrap()));
}
