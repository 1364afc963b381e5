//! Ingress entries in namespaces and admin partitions, on a fake Consul Enterprise and on the real open-source build.

use pillion_tests::{FakeEnterprise, FakeHttp, Service, World, assert_has, until};
use serde_json::{Value, json};

use crate::entries::writer;

const EDGE: &str = "ingress.dc1.edge";
const OTHER: &str = "ingress.dc1.other";
const GATEWAY: &str = "ingress-gateway";
const DEFAULTS: &str = "service-defaults";
const NONE: [&str; 0] = [];

async fn start(variables: &[(&str, &str)]) -> (World, FakeEnterprise, Service) {
    let (world, consul) = (World::new().await, FakeEnterprise::start().await);
    let writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address);
    let writer = variables.iter().fold(writer, |writer, (variable, value)| writer.with(variable, value));
    (world, consul, writer.up().await)
}

/// The entry `web`, with `fields` added to it.
fn web(mut fields: Value) -> Value {
    fields["Name"] = "web".into();
    fields["Listeners"] = json!([{"Port": 80, "Services": [{"Name": "db"}]}]);
    json!({"entry": fields})
}

fn web_in(namespace: &str) -> Value {
    web(json!({"Namespace": namespace}))
}

/// A gateway that manages its protocols, with a listener for each protocol and service.
fn managing(mut fields: Value, routes: &[(&str, Value)]) -> Value {
    let listener = |(at, (protocol, service)): (usize, &(&str, Value))| json!({"Port": 80 + at, "Protocol": protocol, "Services": [service]});
    fields["Listeners"] = routes.iter().enumerate().map(listener).collect();
    json!({"entry": fields, "manage_protocols": true})
}

fn file(name: &str, spec: &Value) -> String {
    json!({"kind": "ingress", "scope": "dc1", "name": name, "spec": spec}).to_string()
}

#[tokio::test]
async fn one_name_in_several_places_is_several_entries_and_the_entrys_own_word_wins() {
    let (world, consul, writer) = start(&[("CONSUL_NAMESPACE", "shop"), ("CONSUL_PARTITION", "eu")]).await;
    let places = [
        (OTHER, web(json!({"namespace": "Bank"})), "eu/bank/web"),
        (EDGE, web(json!({})), "eu/shop/web"),
        ("ingress.dc1.far", web(json!({"Partition": "us"})), "us/shop/web"),
    ];
    for (key, spec, _) in &places {
        world.bus.apply_until(key, spec, "ready").await;
    }
    writer.more_passes().await;
    assert_eq!(consul.names(GATEWAY), places.each_ref().map(|(.., name)| *name));
    assert_eq!(consul.count("PUT "), 3);
    assert_has(&world.bus.apply_until("ingress.dc1.twin", &web_in("SHOP"), "Conflict").await["message"], "edge");
    world.bus.delete_and_wait("ingress.dc1.twin").await;

    for (key, _, name) in places {
        assert!(consul.entry(GATEWAY, name).is_object());
        world.bus.delete_and_wait(key).await;
        assert_eq!(consul.entry(GATEWAY, name), Value::Null);
    }
}

#[tokio::test]
async fn a_moved_entry_is_written_before_the_old_one_goes_and_its_drift_is_seen_with_no_resync() {
    let (world, consul, _writer) = start(&[("PILLION_RESYNC", "1h")]).await;
    world.bus.apply_until(EDGE, &web_in("shop"), "ready").await;
    consul.refuse("PUT ", 500, "Namespace \"bank\" does not exist");
    let generation = world.bus.apply(EDGE, &web_in("bank")).await;
    world.bus.reaches(EDGE, generation, "ConsulRefused").await;
    assert_eq!(consul.names(GATEWAY), ["default/shop/web"]);
    consul.heal();
    world.bus.apply_until(EDGE, &web_in("bank"), "ready").await;
    assert_eq!(consul.names(GATEWAY), ["default/bank/web"]);

    // This drops the marks, so only the record says whose it is.
    consul.api.put("config?ns=bank", &json!({"Kind": GATEWAY, "Name": "web"})).await;
    until("the repair", async || consul.entry(GATEWAY, "default/bank/web")["Meta"].is_object()).await;
    consul.api.delete("config/ingress-gateway/web?ns=bank").await;
    until("the entry", async || consul.names(GATEWAY) == ["default/bank/web"]).await;

    world.bus.reaches(EDGE, world.bus.send(EDGE, &json!({"deleted": true, "orphan": true})).await, "deleted").await;
    assert_eq!(consul.entry(GATEWAY, "default/bank/web")["Meta"], json!({}));
    assert_has(&world.bus.apply_until(EDGE, &web_in("bank"), "NotOwned").await["message"], "in the namespace `bank`");
}

#[tokio::test]
async fn naming_the_tokens_own_namespace_or_ceasing_to_changes_nothing() {
    for home in ["default", "shop"] {
        let (world, consul, writer) = start(&[("CONSUL_HTTP_TOKEN", &format!("in-{home}"))]).await;
        let spec = |fields| managing(fields, &[("http", json!({"Name": "api"}))]);
        let first = world.bus.apply_until(EDGE, &spec(json!({})), "ready").await;
        writer.more_passes().await;
        assert_eq!(consul.count("partition=") + consul.count("/edge?dc=dc1&consistent=&ns="), 0);
        let writes = consul.count("PUT ");
        for fields in [json!({"Namespace": home}), json!({"Partition": "default"}), json!({})] {
            assert_eq!(world.bus.apply_until(EDGE, &spec(fields), "ready").await["result"], first["result"]);
        }
        assert_eq!([consul.count("PUT "), consul.count("DELETE ")], [writes, 0]);

        let twin = json!({"entry": {"Name": "edge", "Namespace": home}, "adopt": true});
        assert_has(&world.bus.apply_until(OTHER, &twin, "Conflict").await["message"], "the ingress `edge`");
        world.bus.delete_and_wait(OTHER).await;
        assert_eq!(consul.names(GATEWAY), [format!("default/{home}/edge")]);
        world.bus.delete_and_wait(EDGE).await;
        assert_eq!([consul.names(GATEWAY), consul.names(DEFAULTS)], [NONE; 2]);
    }
}

#[tokio::test]
async fn with_nothing_set_nothing_is_sent_and_a_tombstone_with_no_record_searches_every_namespace() {
    let (mut world, consul, mut writer) = start(&[]).await;
    world.bus.apply_until(EDGE, &web(json!({})), "ready").await;
    world.bus.delete_and_wait(EDGE).await;
    assert_eq!(consul.count("&ns=") + consul.count("partition="), 0);

    let spec = managing(json!({"Namespace": "shop"}), &[("http", json!({"Name": "api"}))]);
    world.bus.apply_until(EDGE, &spec, "ready").await;
    writer.kill();
    world.empty_nats().await;
    writer.start();
    world.bus.delete_and_wait(EDGE).await;
    assert_eq!([consul.names(GATEWAY), consul.names(DEFAULTS)], [NONE; 2]);
}

#[tokio::test]
async fn each_services_protocol_is_set_in_its_own_namespace_over_its_partitions_defaults() {
    let (world, consul, _writer) = start(&[("CONSUL_PARTITION", "eu")]).await;
    for (partition, protocol) in [("eu", "http"), ("default", "grpc")] {
        let global = json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": protocol}});
        consul.api.put(&format!("config?partition={partition}"), &global).await;
    }
    let spec = |protocol| {
        let routes = [
            ("http", json!({"Name": "api"})),
            (protocol, json!({"Name": "api", "Namespace": "bank"})),
            ("tcp", json!({"Name": "api", "Namespace": "default"})),
        ];
        managing(json!({"Namespace": "shop"}), &routes)
    };
    for protocol in ["grpc", "http2"] {
        world.bus.apply_until(EDGE, &spec(protocol), "ready").await;
        assert_eq!(consul.names(DEFAULTS), ["eu/bank/api", "eu/default/api"]);
        assert_eq!(consul.entry(DEFAULTS, "eu/bank/api")["Protocol"], protocol);
    }

    let listener = json!({"Port": 1, "Protocol": "http2", "Services": [{"Name": "api", "Namespace": "bank"}]});
    consul
        .api
        .put("config?partition=eu&ns=ops", &json!({"Kind": GATEWAY, "Name": "edge", "Listeners": [listener]}))
        .await;
    let status = world.bus.apply_until(EDGE, &spec("grpc"), "ProtocolMismatch").await;
    assert_has(&status["message"], "the gateway `edge` in the namespace `ops`");
    world.bus.delete_and_wait(EDGE).await;
    assert_eq!([consul.names(GATEWAY), consul.names(DEFAULTS)], [["eu/ops/edge"], ["eu/bank/api"]]);
}

#[tokio::test]
async fn gateways_that_address_one_service_differently_change_its_protocol_together() {
    let (world, consul, _writer) = start(&[]).await;
    let near = |protocol| managing(json!({}), &[(protocol, json!({"Name": "api"}))]);
    let far = |protocol| {
        managing(json!({"Namespace": "shop"}), &[(protocol, json!({"Name": "api", "Namespace": "default"}))])
    };
    world.bus.apply_until(EDGE, &near("http"), "ready").await;
    world.bus.apply_until(OTHER, &far("http"), "ready").await;
    let status = world.bus.apply_until(EDGE, &near("grpc"), "ProtocolMismatch").await;
    assert_has(&status["message"], "the ingress `other` wants http");
    world.bus.apply_until(OTHER, &far("grpc"), "ready").await;
    world.bus.status_where(EDGE, |status| status["state"] == "ready").await;
    assert_eq!(consul.entry(DEFAULTS, "default/default/api")["Protocol"], "grpc");
}

#[tokio::test]
async fn export_diff_and_consuls_own_files_keep_namespaces_apart() {
    let (world, consul, _writer) = start(&[]).await;
    let listener = json!({"Port": 80, "Services": [{"Name": "db", "Namespace": "default"}]});
    let entries = ["bank", "shop"]
        .map(|namespace| json!({"Kind": GATEWAY, "Name": "web", "Namespace": namespace, "Listeners": [listener]}));
    let (address, mut exported) = (consul.api.address.to_string(), String::new());
    for entry in &entries {
        consul.api.put("config", entry).await;
        let namespace = entry["Namespace"].as_str().unwrap();
        let arguments = ["export", "--from", "consul", "--http-addr", &address, "--namespace", namespace];
        exported += &world.cli(&arguments, "").await.exits(0).out;
    }
    let shown = world.cli(&["diff", "-f", "-", "-o", "json"], &exported).await.exits(1).json();
    for (finding, namespace) in [(&shown[0], "bank"), (&shown[1], "shop")] {
        let write = &finding["consul"][0];
        assert_eq!([&write["action"], &write["namespace"]], ["update", namespace]);
        let paths = Vec::from_iter(write["fields"].as_array().unwrap().iter().map(|field| &field["path"]));
        assert_eq!(paths, ["Meta.pillion-owner", "Meta.pillion-resource"]);
    }
    world.cli(&["apply", "-f", "-", "--wait"], &exported).await.exits(0);
    let writes = consul.count("PUT ");
    world.cli(&["apply", "-f", "-", "--wait"], &json!(entries).to_string()).await.exits(0);
    assert_eq!(consul.count("PUT "), writes);

    let moved = file(shown[0]["name"].as_str().unwrap(), &web_in("ops"));
    let text = world.cli(&["diff", "-f", "-"], &moved).await.exits(1).out;
    assert_has(&text, "create ingress-gateway \"web\" in the namespace `ops`");
    assert_has(&text, "delete ingress-gateway \"web\" in the namespace `bank`");
    let wildcard = file("edge", &web_in("*"));
    assert_has(world.cli(&["validate", "-f", "-"], &wildcard).await.exits(2).err, "Namespace");
}

#[tokio::test]
async fn a_denial_names_consuls_permission_a_rate_limit_passes_and_neither_is_a_deletion() {
    let (world, consul, _writer) = start(&[("CONSUL_HTTP_TOKEN", "in-default")]).await;
    consul.refuse("PUT ", 403, "Permission denied: token with AccessorID 'c7' lacks permission 'mesh:write'");
    let status = world.bus.apply_until(EDGE, &web_in("shop"), "TokenDenied").await;
    assert_eq!(status["message"], "the token lacks mesh:write");
    assert_has(status["hint"].as_str().unwrap(), r#"`mesh = "write"`"#);

    for (code, namespace) in [(503, "bank"), (429, "shop")] {
        consul.refuse("PUT ", code, "rate limit exceeded, try again later");
        let generation = world.bus.apply(EDGE, &web_in(namespace)).await;
        assert_eq!(world.bus.reaches(EDGE, generation, "ConsulOverloaded").await["state"], "reconciling");
        consul.heal();
        world.bus.reaches(EDGE, generation, "ready").await;
    }

    consul.refuse("GET /v1/config", 403, "Permission denied: token lacks permission 'service:read' on \"web\"");
    let generation = world.bus.delete(EDGE).await;
    let status = world.bus.reaches(EDGE, generation, "TokenDenied").await;
    assert_has(status["hint"].as_str().unwrap(), r#"namespace "shop" { service "web" { policy = "read" } }"#);
    consul.heal();
    world.bus.reaches(EDGE, generation, "deleted").await;
    assert_eq!(consul.names(GATEWAY), NONE);
}

#[tokio::test]
async fn a_hash_and_a_header_that_a_newer_consul_stores_as_a_digit_are_no_drift() {
    let (world, consul, writer) = start(&[]).await;
    let service = json!({"Name": "api", "RequestHeaders": {"Set": {"x-on": true, "x-off": false}}});
    world.bus.apply_until(EDGE, &managing(json!({}), &[("http", service)]), "ready").await;
    let writes = consul.count("PUT ");
    writer.more_passes().await;
    assert_eq!(consul.count("PUT "), writes);
    world.bus.delete_and_wait(EDGE).await;
    assert_eq!(consul.names(DEFAULTS), NONE);
}

#[tokio::test]
async fn the_open_source_builds_refusal_is_reported_and_the_resource_can_be_corrected_or_deleted() {
    let world = World::with_consul().await;
    let mut writer = writer(&world).up().await;
    let first = world.bus.apply_until(EDGE, &web(json!({})), "ready").await;
    let mut refused = vec![web_in("default"), web_in("shop"), web(json!({"Partition": "eu"}))];
    for service in [json!({"Name": "db", "Namespace": "shop"}), json!({"Name": "db", "Partition": "eu"})] {
        let mut spec = managing(json!({"Name": "web"}), &[("http", service)]);
        refused.push(spec.clone());
        spec["manage_protocols"] = false.into();
        refused.push(spec);
    }
    for spec in &refused {
        assert_has(&world.bus.apply_until(EDGE, spec, "Unsupported").await["message"], "Consul answered 400");
        assert_eq!(world.bus.apply_until(EDGE, &web(json!({})), "ready").await["result"], first["result"]);
    }
    world.bus.apply_until(OTHER, &web_in("shop"), "Unsupported").await;
    world.bus.delete_and_wait(OTHER).await;
    assert_eq!(world.consul.gateway_names().await, ["web"]);

    for (variable, unset) in [("CONSUL_PARTITION", "CONSUL_NAMESPACE"), ("CONSUL_NAMESPACE", "CONSUL_PARTITION")] {
        writer.stop().await;
        writer = writer.with(variable, "shop").with(unset, "").up().await;
        world.bus.apply_until(EDGE, &web(json!({})), "Unsupported").await;
    }
    world.bus.delete_and_wait(EDGE).await;
    assert_eq!(world.consul.gateway_names().await, NONE);
}

#[tokio::test]
async fn the_audit_compares_a_job_with_the_entry_in_its_consul_namespace() {
    let (world, consul) = (World::new().await, FakeEnterprise::start().await);
    let listeners = json!([{"Port": 80, "Protocol": "http", "Services": [{"Name": "api"}]}]);
    for namespace in ["default", "shop", "bank"] {
        let path = format!("config?ns={namespace}");
        consul.api.put(&path, &json!({"Kind": DEFAULTS, "Name": "api", "Protocol": "http"})).await;
        consul.api.put(&path, &json!({"Kind": GATEWAY, "Name": "web", "Listeners": listeners})).await;
    }
    let fake_nomad = FakeHttp::start(move |request, _| {
        let job = |id: &str, consul: Value| {
            let service = json!({"Name": "web", "Connect": {"Gateway": {"Ingress": {"Listeners": listeners}}}});
            json!({"ID": id, "Namespace": "default", "TaskGroups": [{"Consul": consul, "Services": [service]}]})
        };
        let body = match request.split([' ', '?']).nth(1).unwrap_or_default() {
            "/v1/regions" => json!(["global"]),
            "/v1/namespaces" => json!([{"Name": "default"}]),
            "/v1/jobs" => json!([{"ID": "plain"}, {"ID": "shop"}]),
            "/v1/job/plain" => job("plain", Value::Null),
            "/v1/job/shop" => job("shop", json!({"Namespace": "shop"})),
            _ => json!([]),
        };
        (200, String::new(), body.to_string())
    })
    .await;
    let arguments = format!(
        "audit -o json --skip envoy-images,pause-images,bootstraps,volumes --nomad-addr http://{} --http-addr {}",
        fake_nomad.address, consul.api.address
    );
    let report = world.cli(&Vec::from_iter(arguments.split(' ')), "").await.exits(1).json();
    let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!(json!([finding["reason"], finding["subjects"]]), json!(["EntryUndeclared", ["entry bank/web"]]));
    assert_has(&finding["hint"], "-name web --namespace bank");
}
