//! `once` and `deregister`, as an init container and its stop hook run them.

use std::os::unix::fs::MetadataExt;

use pillion_local::{Process, Signal, command};
use pillion_tests::{JwtIssuer, World, assert_has, run, until};
use serde_json::json;

const SERVICE: &str = r#"
service {
  name = "web"
  port = 80
  enable_tag_override = true
  meta { team_name = "shop" }
  check { id = "alive", ttl = "1h", success_before_passing = 2 }
  check { name = "twin", alias_service = "web" }
  connect { sidecar_service { proxy {
    upstreams { destination_name = "db", local_bind_port = 5432 }
    config { envoy_stats_flush_interval = "7s" }
  } } }
}"#;

#[tokio::test]
async fn every_form_of_a_definition_registers_what_consuls_own_command_does() {
    let world = World::with_consul().await;
    let service = json!({
        "name": "web", "port": 80, "enable_tag_override": true, "meta": {"team_name": "shop"},
        "checks": [{"id": "alive", "ttl": "1h", "success_before_passing": 2}, {"name": "twin", "alias_service": "web"}],
        "connect": {"sidecar_service": {"proxy": {
            "upstreams": [{"destination_name": "db", "local_bind_port": 5432}], "config": {"envoy_stats_flush_interval": "7s"},
        }}},
    });
    let take = async || {
        let checks: Vec<_> = world.consul.get("agent/checks").await.as_object().unwrap().keys().cloned().collect();
        let mut services = world.consul.get("agent/services").await;
        // A newer Consul gives the sidecar a virtual address a moment after it is registered.
        services["web-sidecar-proxy"].as_object_mut().unwrap().remove("TaggedAddresses");
        world.consul.put("agent/service/deregister/web", &json!({})).await;
        (services, checks)
    };
    world.write("consul.json", json!({"service": service}).to_string());
    run(world.consul_command("services register consul.json"), b"").await.exits(0);
    let bootstrap = run(world.consul_bootstrap("-sidecar-for web"), b"").await.exits(0).json();
    let registered = take().await;

    world.write("service.hcl", SERVICE);
    world.write("windows.hcl", format!("\u{feff}{}", SERVICE.replace('\n', "\r\n")));
    world.write("list.json", json!({"services": [service]}).to_string());
    let mut blocks = service.clone();
    blocks["connect"] = json!([{"sidecar_service": [service["connect"]["sidecar_service"]]}]);
    world.write("blocks.json", json!({"service": [blocks]}).to_string());
    world.write("api.json", service.to_string());
    let resource = json!({"kind": "proxy", "scope": "n1", "name": "web", "spec": {"services": [service]}});
    world.write("resource.yaml", format!("kind: image\nscope: n1\nname: web\nspec: {{}}\n---\n{resource}\n"));
    for file in
        ["consul.json", "service.hcl", "windows.hcl", "list.json", "blocks.json", "api.json", "resource.yaml", "-"]
    {
        let ran = run(world.hook(&format!("once {file}")), SERVICE.as_bytes()).await.exits(0);
        assert_eq!((&ran.json(), ran.err.as_str(), &take().await), (&bootstrap, "", &registered), "{file}");
    }
}

#[tokio::test]
async fn an_init_container_and_its_stop_hook_need_no_shell_and_can_be_repeated() {
    let world = World::with_acls().await;
    world.write("service.hcl", SERVICE.replace("port = 80", &format!("port = 80, token = \"{}\"", world.consul.token)));
    let init = async || {
        let ran = world.once("service.hcl --output shared/envoy.json --install shared").await.exits(0);
        assert_eq!((ran.out, ran.err), (String::new(), String::new()));
        ["shared/envoy.json", "shared/pillion-under-test"].map(|name| {
            let facts = world.path(name).metadata().unwrap();
            (facts.mode() & 0o777, facts.ino(), facts.mtime_nsec())
        })
    };
    let files = init().await;
    assert_eq!(([files[0].0, files[1].0], init().await), ([0o600, 0o755], files));
    assert_eq!((world.consul.service_ids().await.len(), world.path("shared").read_dir().unwrap().count()), (2, 2));
    for _ in 0..2 {
        let mut hook = command(world.path("shared/pillion-under-test"));
        hook.env_clear().args(["serve", "bootstrap", "deregister", "-http-addr", &world.consul.address.to_string()]);
        hook.arg(world.path("service.hcl"));
        run(hook, b"").await.exits(0);
        assert_eq!(world.consul.service_ids().await, [""; 0]);
    }
}

#[tokio::test]
async fn a_jwt_logs_in_once_and_the_stop_hook_logs_out() {
    let world = World::with_acls().await;
    let issuer = JwtIssuer::trusted_by(&world.consul).await;
    let jwt = |subject, lifetime| issuer.sign(subject, lifetime);
    let logins = async || world.consul.get("acl/tokens?authmethod=pods").await.as_array().map_or(0, Vec::len);
    world.write("service.hcl", SERVICE);
    let flags = format!("service.hcl -grpc-addr {} -timeout 0s -bearer-token-file jwt", world.agent.grpc_address());

    for (method, bearer, words) in [
        ("pods", jwt("web", -3600), "expired"),
        ("pods", jwt("stranger", 3600), "no binding rule"),
        ("nodes", jwt("web", 3600), "no such method"),
        // This login succeeds, and its token is of no use. With no sink, it must not be left behind.
        ("pods", jwt("other", 3600), "TokenDenied"),
    ] {
        world.write("jwt", &bearer);
        let refused = world.once(&format!("{flags} -auth-method {method}")).await.exits(1).err;
        assert_has(&refused, words);
        assert_eq!((refused.contains(&bearer), logins().await), (false, 0));
    }

    // Nor is it kept in a sink, where it would outlast the correction.
    let flags = format!("{flags} -auth-method pods -token-sink-file sink -meta pod=a");
    world.once(&flags).await.exits(1);
    world.write("jwt", jwt("web", 3600) + "\n");
    let flags = flags + " -timeout 1m";
    let first = world.once(&flags).await.exits(0).out;
    assert_eq!((&world.once(&flags).await.exits(0).out, logins().await), (&first, 1));
    assert_has(first, &std::fs::read_to_string(world.path("sink")).unwrap());
    for arguments in ["-token-sink-file sink", "-token-sink-file sink", "-auth-method pods -bearer-token-file jwt"] {
        run(world.hook(&format!("deregister -id web -timeout 0s {arguments}")), b"").await.exits(0);
        assert_eq!(
            (logins().await, world.consul.service_ids().await.len(), world.path("sink").exists()),
            (0, 0, false)
        );
    }
}

#[tokio::test]
async fn the_first_failure_shows_at_once_while_retries_go_on() {
    let mut world = World::new().await;
    let start = |name| {
        Process::start(name, world.hook("once -sidecar-for web -output out.json -timeout 1h"), world.directory())
            .unwrap()
    };
    let (mut patient, mut stopped) = (start("patient"), start("stopped"));
    until("the failure", async || [&patient, &stopped].iter().all(|once| once.log().contains("ConsulUnreachable")))
        .await;
    stopped.signal(Signal::TERM);
    until("the end", async || stopped.exit_status().is_some_and(|status| status.code() == Some(1))).await;
    assert_has(stopped.log(), "error: ConsulUnreachable");

    world.agent.start().await.unwrap();
    until("the next failure", async || patient.log().contains("ProxyNotRegistered")).await;
    world
        .consul
        .put("agent/service/register", &json!({"Name": "web", "Port": 80, "Connect": {"SidecarService": {}}}))
        .await;
    until("success", async || patient.exit_status().is_some_and(|status| status.success())).await;
    assert!(world.path("out.json").exists());
}

#[tokio::test]
async fn a_proxy_that_acls_hide_is_not_called_absent_and_two_are_not_chosen_between() {
    let world = World::with_acls().await;
    world
        .consul
        .put("agent/service/register", &json!({"Name": "web", "Port": 80, "Connect": {"SidecarService": {}}}))
        .await;
    world.token("blind", r#"agent_prefix "" { policy = "read" }"#).await;
    let hidden = world.once("-sidecar-for web -timeout 0s -token-file secrets/blind").await.exits(1);
    assert_has(hidden.err, "TokenDenied: the token lacks service:read on `web-sidecar-proxy`");

    world.write("token", &world.consul.token);
    for id in ["old", "new"] {
        world
            .consul
            .put("agent/service/register", &json!({"Kind": "mesh-gateway", "Name": "m", "ID": id, "Port": 1}))
            .await;
    }
    let two = world.once("-gateway mesh -timeout 0s -token-file token").await.exits(1);
    assert_has(two.err, "more than one mesh-gateway: new, old");
    assert_eq!(two.out, "");
    let mixed = world.once("-sidecar-for web -proxy-id old -timeout 0s -token-file token").await.exits(1);
    assert_has(mixed.err, "the proxy `old` is not a sidecar for `web`");
}

#[tokio::test]
async fn a_wrong_call_names_its_cause_with_no_usage_text_and_registers_nothing() {
    let world = World::with_consul().await;
    world.write("good.hcl", SERVICE);
    world.write("broken.hcl", "service {\n  name = web\n}");
    world.write("port.hcl", "service {\n  name = \"a\"\n  port = 70000\n}");
    world.write("agent.hcl", "datacenter = \"dc1\"");
    world.write("plain.json", r#"{"service": {"name": "plain"}}"#);
    world.write("empty.hcl", "# nothing\n");
    for (arguments, words) in [
        ("", "give a FILE"),
        ("good.hcl -sidcar-for web", "--sidecar-for"),
        ("good.hcl -token hush", "CONSUL_HTTP_TOKEN"),
        ("good.hcl -token=hush", "CONSUL_HTTP_TOKEN"),
        ("good.hcl -admin-bind nowhere", "an IP address and a port"),
        ("good.hcl -auth-method pods", "--bearer-token-file"),
        ("good.hcl -register", "--register goes with --gateway"),
        ("-gateway mesh -register -address {{GetPrivateIPs}}", "go-sockaddr"),
        ("good.hcl broken.hcl", "broken.hcl: bad HCL on line 2"),
        ("good.hcl port.hcl", "port.hcl:3: service.port: expected a whole number from 0 to 65535"),
        ("good.hcl agent.hcl", "agent.hcl: it holds neither a service"),
        ("good.hcl empty.hcl", "neither a service nor a proxy resource"),
        ("good.hcl good.hcl", "used twice"),
        ("good.hcl absent.hcl", "absent.hcl: No such file"),
        ("good.hcl --output ./good.hcl", "one of the files"),
        ("plain.json --output out.json", "no service has a proxy"),
    ] {
        let wrong = world.once(arguments).await.exits(2);
        assert_has(&wrong.err, words);
        assert!(wrong.err.lines().count() == 1 && !wrong.err.contains("hush") && wrong.out.is_empty(), "{}", wrong.err);
    }
    assert_eq!(world.consul.service_ids().await, [""; 0]);
}

#[tokio::test]
async fn a_key_that_is_given_in_place_of_its_path_is_not_repeated() {
    let mut world = World::new().await;
    let (_ca, port) = world.serve_https();
    world.agent.start().await.unwrap();
    let key = std::fs::read_to_string(world.path("client.key")).unwrap();
    let mut once = world.hook("once --proxy-id p --timeout 1s");
    once.env("CONSUL_HTTP_ADDR", format!("https://{}", port.address())).env("CONSUL_CACERT", "ca.pem");
    once.env("CONSUL_CLIENT_CERT", "client.pem").env("CONSUL_CLIENT_KEY", &key);
    let said = pillion_tests::run(once, b"").await.err;
    assert_has(&said, "CONSUL_CLIENT_KEY");
    assert!(!said.contains(&key.lines().nth(1).unwrap()[..30]), "{said}");
}
