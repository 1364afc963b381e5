//! No secret that was not meant for Envoy reaches its file.

use pillion_tests::{FakeAds, World, assert_has, path_in, run};
use serde_json::json;

use super::{KEY, token_in, verdict, with_sidecar};
use crate::bootstrap::{file, rules};

#[tokio::test]
async fn the_services_own_token_goes_into_a_bootstrap_only_with_share_token() {
    let world = World::with_acls().await;
    let runner =
        |arguments: &[&str]| world.service("bootstrap", arguments).with("CONSUL_HTTP_TOKEN", &world.consul.token);
    let private = runner(&["bootstrap"]).up().await;
    world.bus.apply_until("proxy.n1.plain", &json!({"services": [{"name": "plain"}]}), "ready").await;
    let stalled = verdict(&world, KEY, &with_sidecar("web", json!({}))).await;
    assert_eq!([&stalled["state"], &stalled["reason"]], ["stalled", "TokenMissing"]);
    assert_has(&stalled["hint"], "`token`");
    assert_has(&stalled["hint"], "`--share-token`");
    assert!(!world.path("proxies/web").exists());

    drop(private);
    let _sharing = runner(&["bootstrap", "--share-token"]).up().await;
    let ready = world.bus.reaches(KEY, stalled["generation"].as_u64().unwrap(), "ready").await;
    assert_eq!(token_in(&file(&ready)), world.consul.token);
}

#[tokio::test]
async fn with_acls_off_the_services_own_token_is_left_out() {
    let world = World::with_consul().await;
    let _runner = world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_TOKEN", "for-later").up().await;
    assert_eq!(token_in(&file(&world.bus.apply_until(KEY, &with_sidecar("web", json!({})), "ready").await)), "");
}

#[tokio::test]
async fn acls_that_are_turned_on_under_a_running_service_are_noticed() {
    let mut world = World::with_consul().await;
    let own = world.path("own");
    world.write("own", "0f0e0d0c-0b0a-4908-8706-050403020100");
    let _runner = world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_TOKEN_FILE", own.display()).up().await;
    let ready = world.bus.apply_until(KEY, &with_sidecar("web", json!({})), "ready").await;
    world.start_with_acls().await;
    assert_eq!(std::fs::read_to_string(own).unwrap(), world.consul.token);
    world.bus.reaches(KEY, ready["generation"].as_u64().unwrap(), "TokenMissing").await;
}

#[tokio::test]
async fn a_token_in_a_file_gives_way_to_the_runs_own_and_goes_only_to_the_proxy_that_it_stands_beside() {
    let world = World::with_acls().await;
    let least = world.token("least", &rules("web")).await["SecretID"].take();
    let boss = format!("token = \"{}\"", world.consul.token);
    let web =
        |line: &str| format!("service {{\nname = \"web\"\nport = 80\n{line}\nconnect {{ sidecar_service {{}} }}\n}}\n");
    world.write("web.hcl", web(&boss));
    let by_flag = world.once("web.hcl -token-file secrets/least").await.exits(0);
    assert_eq!(token_in(&by_flag.json()), least);
    assert_has(&by_flag.err, "the `token` in the definition is not used");
    let mut by_variable = world.hook("once web.hcl");
    by_variable.env("CONSUL_HTTP_TOKEN", least.as_str().unwrap());
    assert_eq!(token_in(&run(by_variable, b"").await.exits(0).json()), least);
    assert_eq!(token_in(&world.once("web.hcl").await.exits(0).json()), world.consul.token);

    for text in
        [web(&format!("check {{ ttl = \"1h\", {boss} }}")), web("") + &format!("service {{ name = \"db\", {boss} }}")]
    {
        world.write("web.hcl", text);
        let refused = world.once("web.hcl").await.exits(1);
        assert_has(&refused.err, "TokenMissing");
        assert!(!(refused.out + &refused.err).contains(&world.consul.token));
    }
}

#[tokio::test]
async fn only_certificates_are_taken_from_a_ca_file_and_a_client_key_only_if_the_port_asks_for_one() {
    let mut world = World::new().await;
    let _tls = world.serve_https();
    world.agent.start().await.unwrap();
    let read = |name: &str| std::fs::read_to_string(world.path(name)).unwrap();
    let (ca, other_key, certificate, key) = (read("ca.pem"), read("agent.key"), read("client.pem"), read("client.key"));
    world.write("bundle.pem", format!("passphrase: hush\n{other_key}{ca}"));
    world.write("both.pem", format!("{certificate}{key}{other_key}"));
    std::fs::create_dir(world.path("cas")).unwrap();
    world.write("cas/bundle.pem", read("bundle.pem"));
    let holds = |text: &str, pem: &str| text.contains(pem.lines().nth(1).unwrap());

    let ads = FakeAds::start(&world.path("ads.sock"), Some(world.directory())).await;
    let strict = format!("-grpc-addr https://{}", ads.address);
    world.write("web.json", with_sidecar("web", json!({}))["services"][0].to_string());
    for (flags, needs_key) in [
        ("-ca-file bundle.pem".into(), false),
        ("-ca-path cas".into(), false),
        (format!("-ca-file bundle.pem {strict}"), true),
    ] {
        let text =
            world.once(&format!("web.json -client-cert both.pem -client-key both.pem {flags}")).await.exits(0).out;
        assert_eq!([&ca, &other_key, &key].map(|pem| holds(&text, pem)), [true, false, needs_key], "{flags}");
        assert!(!text.contains("hush"));
    }

    world.consul.put("agent/service/deregister/web", &json!({})).await;
    let _runner =
        world.service("bootstrap", &["bootstrap"]).with("CONSUL_CACERT", world.path("bundle.pem").display()).up().await;
    let status = world.bus.apply_until(KEY, &with_sidecar("web", json!({})), "ready").await;
    assert!(!std::fs::read_to_string(path_in(&status)).unwrap().contains("PRIVATE KEY"));
}

/// As `openssl req -x509` makes one.
#[tokio::test]
async fn a_self_signed_certificate_is_trusted_if_it_is_the_one_given_as_the_ca() {
    let mut world = World::new().await;
    let _https = world.serve_https();
    world.write("agent.key", pillion_tests::Authority::new(&world.path("agent.pem")).key_pem());
    world.agent.start().await.unwrap();
    world.write("web.json", with_sidecar("web", json!({}))["services"][0].to_string());
    let flags = format!("web.json -timeout 0s -grpc-addr https://{}", world.agent.grpc_address());
    world.once(&format!("{flags} -grpc-ca-file agent.pem")).await.exits(0);
    assert_has(world.once(&format!("{flags} -grpc-ca-file ca.pem")).await.exits(1).err, "CertificateUntrusted");
}
