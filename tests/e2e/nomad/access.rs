//! What the audit says when it cannot see.

use pillion_tests::{Authority, Fault, NomadAgent, Registry, World, assert_has};
use serde_json::json;

use super::*;

async fn what_could_not_be_checked_is_listed_with_the_permission_that_it_takes(version: NomadVersion) {
    let world = World::with_acls().await;
    if lacks_gateways(version, &world) {
        return;
    }
    let registry = Registry::start(&world).await;
    let [first, _] = newest_envoys(&world).await;
    push_good(&registry, &format!("{ENVOY}:v{first}")).await;
    let mut nomad = agent_with_images(version, &world, &registry, "pc").await;
    nomad.start().await;
    nomad.post("namespace/shop", &json!({"Name": "shop"})).await;
    let mut job = gateway("edge", "edge", 0, &listener(5432, "tcp", "db"), None);
    job["Namespace"] = "shop".into();
    nomad.submit(&job).await;
    let audit = async |token: &str, consul_token: &str, arguments| {
        let mut command = audit_command(&world, &nomad, &registry, token, arguments);
        command.env("CONSUL_HTTP_TOKEN", consul_token);
        let ended = run(command, b"").await;
        assert!(token.is_empty() || !format!("{ended:?}").contains(token));
        ended
    };
    let gaps = async |token: &str, consul_token: &str, arguments| {
        let mut report = audit(token, consul_token, arguments).await.exits(1).json();
        assert_eq!(report["findings"], json!([]), "what is hidden is not missing");
        report["unchecked"].take()
    };
    let (whole, of_consul) = (nomad.token_for(&world, "audit").await, &world.consul.token);
    audit(&whole, of_consul, "").await.exits(0);

    // The entry's job is in a namespace that this token cannot even list.
    let narrow = nomad.token(r#"namespace "default" { capabilities = ["list-jobs"] }"#).await;
    let unchecked = gaps(&narrow, of_consul, "-o json").await;
    for (subject, words) in [
        ("all nodes", r#"Nomad's token lacks node:read | Add to the token's policy: `node { policy = "read" }`"#),
        ("namespace default", r#"`namespace "default" { capabilities = ["read-job"] }`"#),
        ("other namespaces", "so some may be hidden"),
        ("entry edge", "so some may be hidden"),
    ] {
        assert_has(words_on(&unchecked, subject), words);
    }
    assert_has(
        audit(&narrow, of_consul, "--allow-unchecked").await.exits(0).out,
        "unchecked  pause-images   all nodes",
    );
    assert_eq!(
        outline(&gaps(&whole, of_consul, "-o json --namespace default").await),
        lines("ingress Unsupported entry edge")
    );
    assert_has(gaps(&whole, of_consul, "-o json --namespace shpo").await, "there is no such namespace");
    assert_has(gaps("", of_consul, "-o json").await, "Nomad wants a token with node:read, and none was given");
    for unknown in ["2f2e2d2c-2b2a-4928-8726-252423222120", "not-a-uuid"] {
        assert_has(gaps(unknown, of_consul, "-o json").await, "Nomad does not know the token");
    }

    let unchecked = gaps(&whole, "", "-o json").await;
    assert_has(words_on(&unchecked, "node pc"), "Consul wants a token with agent:read");
    assert_has(words_on(&unchecked, "other entries"), r#"`service_prefix "" { policy = "read" }`"#);

    registry.proxy.set(Fault::Cut);
    let expected = "envoy-images RegistryUnreachable node pc\npause-images RegistryUnreachable node pc";
    assert_eq!(outline(&gaps(&whole, of_consul, "-o json").await), lines(expected));
    registry.proxy.set(Fault::None);
    let mut job = gateway("vague", "vague", 0, &listener(5432, "tcp", "db"), Some("own:v1.9.0"));
    job["Constraints"] = json!([{"LTarget": "${attr.cpu.arch}", "Operand": "regexp", "RTarget": "64"}]);
    nomad.submit(&job).await;
    assert_eq!(outline(&gaps(&whole, of_consul, "-o json").await), lines("envoy-images Unsupported job default/vague"));
    nomad.proxy.set(Fault::Cut);
    audit(&whole, of_consul, "--allow-unchecked").await.exits(1);
    let unchecked = outline(&gaps(&whole, of_consul, "-o json").await);
    assert_eq!(unchecked.iter().filter(|line| line.ends_with("NomadUnreachable Nomad")).count(), 9, "{unchecked:?}");
}

async fn nomads_own_variables_set_up_tls_and_each_mistake_is_named(version: NomadVersion) {
    let world = World::with_consul().await;
    let ca = Authority::new(&world.path("ca.pem"));
    Authority::new(&world.path("other.pem"));
    ca.issue(&world.path("server"), "server.global.nomad", 2100);
    ca.issue(&world.path("cli"), "cli.global.nomad", 2100);
    let mut nomad = NomadAgent::new(version, &world, "server").await;
    (nomad.config["client"]["enabled"], nomad.config["acl"]["enabled"]) = (false.into(), false.into());
    nomad.config["tls"] = json!({
        "http": true, "verify_https_client": true,
        "ca_file": world.path("ca.pem"), "cert_file": world.path("server.pem"), "key_file": world.path("server.key"),
    });
    nomad.launch();
    let (https, http) = (format!("https://{}", nomad.address()), format!("http://{}", nomad.address()));
    let audit = async |changes: &[(&str, &str)]| {
        let mut command = pillion();
        command.arg("audit").current_dir(world.directory()).env("CONSUL_HTTP_ADDR", &world.to_consul.address);
        command
            .env("NOMAD_ADDR", &https)
            .env("NOMAD_CACERT", "ca.pem")
            .env("NOMAD_TLS_SERVER_NAME", "server.global.nomad");
        command.env("NOMAD_CLIENT_CERT", "cli.pem").env("NOMAD_CLIENT_KEY", "cli.key").envs(changes.iter().copied());
        run(command, b"").await
    };
    until_clean(async || audit(&[]).await).await;
    audit(&[("NOMAD_CACERT", ""), ("NOMAD_SKIP_VERIFY", "1")]).await.exits(0);
    ca.issue_expiring(&world.path("ending"), "cli.global.nomad");
    let ending = audit(&[("NOMAD_CLIENT_CERT", "ending.pem"), ("NOMAD_CLIENT_KEY", "ending.key")]).await.exits(1);
    assert_has(ending.out, "CertificateExpiring: ");
    let consul = format!("http://{}", world.consul.address);
    for (changes, cause, fix) in [
        (&[("NOMAD_CACERT", "other.pem")][..], "CertificateUntrusted: Nomad's certificate", "`NOMAD_CACERT`"),
        (&[("NOMAD_TLS_SERVER_NAME", "")], "it names server.global.nomad", "`NOMAD_TLS_SERVER_NAME`"),
        (&[("NOMAD_CLIENT_CERT", ""), ("NOMAD_CLIENT_KEY", "")], "ClientCertificateRequired", "`NOMAD_CLIENT_CERT`"),
        (&[("NOMAD_ADDR", &http)], "speaks HTTPS", &https),
        (&[("NOMAD_ADDR", &consul)], "is not Nomad's HTTP API", "4646"),
        (&[("NOMAD_REGION", "mars")], "no path to the region", "`NOMAD_REGION`"),
    ] {
        let said = audit(changes).await.exits(1).out;
        assert_has(&said, cause);
        assert_has(&said, fix);
    }
    let refused = audit(&[("NOMAD_ADDR", "https://me:hunter2@127.0.0.1:1")]).await.exits(2);
    assert!(refused.err.contains("NOMAD_HTTP_AUTH") && !refused.err.contains("hunter2"));
}

on_both_nomads!(
    what_could_not_be_checked_is_listed_with_the_permission_that_it_takes,
    nomads_own_variables_set_up_tls_and_each_mistake_is_named,
);
