//! No key of a definition is dropped or misread in silence, and no other program's service is touched.

use std::collections::BTreeMap;

use pillion_tests::{World, assert_has, run};
use serde_json::{Value, json};

use super::{KEY, runner, verdict, with_sidecar};

#[tokio::test]
async fn what_consul_would_drop_or_misread_is_refused_with_its_key_and_line() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    for (line, words) in [
        ("connect { sidecar_servce {} }", "`sidecar_servce`; did you mean `sidecar_service`?"),
        ("connect { proxy { upstreams = [] } }", "`proxy`; put it in `sidecar_service`"),
        ("connect { sidecar_service { connect { nativ = true } } }", "`nativ`"),
        (r#"proxy { destination_service_name = "a" }"#, "proxy: Consul drops it"),
        ("id = \"web\u{a0}1\"", "{a0}1` holds a character that cannot be seen"),
        ("check { ttl = 30 }", "ttl: a duration needs a unit"),
        (r#"check { ttl = "30" }"#, "ttl: a duration needs a unit"),
        (r#"checks = [{ tcp = "127.0.0.1:1", interval = "9s", timeout = 5 }]"#, "timeout: a duration needs a unit"),
        ("connect { sidecar_service { check { ttl = 30 } } }", "ttl: a duration needs a unit"),
        (
            r#"check { http = "http://127.0.0.1:1", tcp = "127.0.0.1:1", interval = "9s" }"#,
            "tcp: a check is of one kind",
        ),
        (r#"check { id = "a", check_id = "b", ttl = "1h" }"#, "the same field as"),
        ("connect { sidecar_service { proxy { local_service_port = 1, LocalServicePort = 2 } } }", "the same field as"),
        (
            r#"connect { sidecar_service { proxy { envoy_extensions = [{ name = "a" }] } } }"#,
            "only from service-defaults",
        ),
    ] {
        world.write("web.hcl", format!("service {{\n  name = \"web\"\n  {line}\n  port = 80\n}}"));
        let refused = world.once("web.hcl").await.exits(2).err;
        assert_has(&refused, "web.hcl:3: ");
        assert_has(&refused, words);
        let file = pillion_files::File::open(&world.path("web.hcl")).unwrap();
        let status = verdict(&world, KEY, &json!({"services": [file.items().next().unwrap().value["service"]]})).await;
        assert_eq!(status["state"], "rejected", "{line}");
        assert_has(&status["message"], words);
    }
    for (checks, words) in [
        (json!([{"id": "a", "ttl": "1h"}, {"id": "a", "ttl": "2h"}]), "two checks have the id `a`"),
        (json!([{"service_id": "db", "ttl": "1h"}]), "`service_id` names another service"),
    ] {
        let status = verdict(&world, KEY, &json!({"services": [{"name": "web", "checks": checks}]})).await;
        assert_has(&status["message"], words);
    }
    assert_eq!(world.consul.service_ids().await, [""; 0]);
}

#[tokio::test]
async fn a_key_that_consul_refuses_ends_once_at_once_and_is_named_as_it_was_typed() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    let upstream = "upstreams {\ndestination_name = \"db\"\nlocal_bind_adress = \"127.0.0.1\"\nlocal_bind_port = 1\n}";
    world.write(
        "web.hcl",
        format!("service {{\nname = \"web\"\nconnect {{ sidecar_service {{ proxy {{\n{upstream}\n}} }} }}\n}}"),
    );
    let refused = world.once("web.hcl -timeout 1h").await.exits(2).err;
    assert_has(&refused, "web.hcl:6: ");
    assert_has(&refused, "`local_bind_adress`; did you mean `LocalBindAddress`?");

    let status =
        verdict(&world, KEY, &with_sidecar("web", json!({"check": {"ttl": "1h", "sucess_before_passing": 1}}))).await;
    assert_eq!(status["reason"], "ConsulRefused");
    assert_has(&status["message"], "`sucess_before_passing`");
}

#[tokio::test]
async fn checks_are_numbered_as_consul_numbers_those_of_a_file_and_of_a_request() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    let check = |name: &str| json!({"name": name, "ttl": "1h"});
    let both = json!({"check": check("single"), "checks": [check("first"), check("second")]});
    let mut service = both.clone();
    (service["name"], service["port"], service["connect"]) =
        ("web".into(), 80.into(), json!({"sidecar_service": both}));
    let names = async || {
        let checks = world.consul.get("agent/checks").await;
        BTreeMap::<_, Value>::from_iter(
            checks.as_object().unwrap().iter().map(|(id, check)| (id.clone(), check["Name"].clone())),
        )
    };
    let take = async || {
        let names = names().await;
        world.consul.put("agent/service/deregister/web", &json!({})).await;
        names
    };
    world.consul.put("agent/service/register", &service).await;
    let of_request = take().await;
    world.write("body.json", service.to_string());
    world.once("body.json").await.exits(0);
    assert_eq!(take().await, of_request);

    world.write("file.json", json!({"service": service}).to_string());
    run(world.consul_command("services register file.json"), b"").await.exits(0);
    let of_file = take().await;
    assert_ne!(of_file, of_request);
    world.once("file.json").await.exits(0);
    assert_eq!(take().await, of_file);
    world.bus.apply_until(KEY, &json!({"services": [service]}), "ready").await;
    assert_eq!(names().await, of_file);
}

#[tokio::test]
async fn once_and_deregister_leave_alone_what_another_program_or_the_service_has_registered() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    world.write("web.json", with_sidecar("web", json!({}))["services"][0].to_string());
    let refuses = async |commands: &[&str], words: &str| {
        let before = world.consul.get("agent/services").await;
        for command in commands {
            assert_has(run(world.hook(&format!("{command} -timeout 1h")), b"").await.exits(1).err, words);
        }
        let names = |all: Value| {
            Vec::from_iter(all.as_object().unwrap().values().map(|one| json!([one["Service"], one["Meta"]])))
        };
        assert_eq!(names(world.consul.get("agent/services").await), names(before));
    };
    let gateway = "once -gateway mesh -register -proxy-id web";
    for (id, commands) in
        [("web", &["once web.json", "deregister web.json", gateway][..]), ("web-sidecar-proxy", &["once web.json"])]
    {
        world.consul.put("agent/service/register", &json!({"ID": id, "Name": "billing"})).await;
        refuses(commands, &format!("`{id}` is registered for another service, `billing`")).await;
        run(world.hook(&format!("deregister -id {id}")), b"").await.exits(0);
    }
    world.bus.apply_until(KEY, &with_sidecar("web", json!({})), "ready").await;
    let commands = ["once web.json", "deregister web.json", "deregister -id web", "deregister -id web-sidecar-proxy"];
    refuses(&commands, "belongs to the proxy `web`").await;
}
