//! Each way to log in to NATS, over TLS.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use pillion_tests::{Authority, Run, World, assert_has, pillion, run};
use serde_json::{Value, json};

/// With a server that has this configuration and `server.pem`. The world's own client is locked out.
pub(crate) async fn secured(tls: &str, config: &str) -> World {
    let mut world = World::new().await;
    let ca = Authority::new(&world.path("nats-ca.pem"));
    ca.issue(&world.path("server"), "127.0.0.1", 2100);
    ca.issue(&world.path("client"), "client.test", 2100);
    Authority::new(&world.path("other.pem"));
    let [cert, key, ca] = ["server.pem", "server.key", "nats-ca.pem"].map(|name| json!(world.path(name)));
    let tls = format!("tls {{\ncert_file: {cert}\nkey_file: {key}\nca_file: {ca}\ntimeout: 30\n{tls}\n}}");
    world.nats.config = format!("{tls}\n{config}");
    world.nats.start().await.unwrap();
    world
}

async fn setup(world: &World, flags: &str) -> Run {
    let mut command = pillion();
    command.arg("setup").args(flags.split(' ')).env("NATS_URL", world.nats.url()).current_dir(world.directory());
    run(command, b"").await
}

/// The right file gets the command and a service in. The wrong one is named as the cause, and is not shown.
async fn only_the_right_one_gets_in(world: &World, user: &str, flag: &str, variable: &str, [right, wrong]: [&str; 2]) {
    world.write("right", right);
    world.write("wrong", wrong);
    let said = setup(world, &format!("--tlsca nats-ca.pem {user}{flag} wrong")).await.exits(1).err;
    assert_has(&said, "check --creds, --nkey, or --user");
    assert!(wrong.split_whitespace().all(|word| word.len() < 12 || !said.contains(word)), "{said}");
    setup(world, &format!("--tlsca nats-ca.pem {user}{flag} right")).await.exits(0);

    let mut service = world.service("resolver", &["resolver"]).with("NATS_CA", world.path("nats-ca.pem").display());
    service = service.with(variable, world.path("right").display()).with("PILLION_LOG_LEVEL", "debug");
    if !user.is_empty() {
        service = service.with("NATS_USER", "me");
    }
    let log = service.up().await.log();
    assert!(right.split_whitespace().all(|word| word.len() < 12 || !log.contains(word)), "{log}");
}

#[tokio::test]
async fn a_password_in_a_file() {
    let world = secured("", "authorization { user: me, password: \"open, sesame-seed-cake\", timeout: 30 }").await;
    let files = ["\u{feff}open, sesame-seed-cake\r\n", "not-that-password"];
    only_the_right_one_gets_in(&world, "--user me ", "--password-file", "NATS_PASSWORD_FILE", files).await;
}

#[tokio::test]
async fn an_nkey() {
    let [right, wrong] = [(); 2].map(|()| KeyPair::new_user());
    let world =
        secured("", &format!("authorization {{ timeout: 30, users = [{{nkey: {}}}] }}", right.public_key())).await;
    let files = [format!("{}\n{}\n", right.seed().unwrap(), right.public_key()), wrong.seed().unwrap()];
    only_the_right_one_gets_in(&world, "", "--nkey", "NATS_NKEY", [&files[0], &files[1]]).await;
    world.write("public", right.public_key());
    assert_has(setup(&world, "--nkey public").await.err, "holds no user's NKey seed");
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, mut nats: Value) -> String {
    nats["version"] = 2.into();
    let claims = json!({"jti": "x", "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats});
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[tokio::test]
async fn a_credentials_file() {
    let (operator, [system, account, unknown]) = (KeyPair::new_operator(), [(); 3].map(|()| KeyPair::new_account()));
    let unlimited = |names: &str| Value::from_iter(names.split(' ').map(|name| (name.to_owned(), json!(-1))));
    let preload = |account: &KeyPair, limits: &str| {
        let claims = json!({"type": "account", "limits": unlimited(limits)});
        format!("{}: \"{}\"", account.public_key(), jwt(&operator, account, claims))
    };
    let config = format!(
        "operator: \"{}\"\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{\n{}\n{}\n}}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        system.public_key(),
        preload(&system, "subs data payload conn imports exports"),
        preload(&account, "subs data payload conn imports exports mem_storage disk_storage streams consumer"),
    );
    let files = [&account, &unknown].map(|account| {
        let (user, mut claims) = (KeyPair::new_user(), unlimited("subs data payload"));
        claims["type"] = "user".into();
        let block = |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
        block("NATS USER JWT", jwt(account, &user, claims)) + &block("USER NKEY SEED", user.seed().unwrap())
    });
    only_the_right_one_gets_in(&secured("", &config).await, "", "--creds", "NATS_CREDS", [&files[0], &files[1]]).await;
}

#[tokio::test]
async fn a_client_certificate_and_the_servers_ca() {
    let world = secured("verify: true", "").await;
    let mine = "--tlscert client.pem --tlskey client.key";
    assert_has(setup(&world, &format!("--tlsca other.pem {mine}")).await.exits(1).err, "check --tlsca");
    assert_has(setup(&world, "--tlsca nats-ca.pem").await.exits(1).err, "--tlscert");
    setup(&world, &format!("--tlsca nats-ca.pem {mine}")).await.exits(0);
}
