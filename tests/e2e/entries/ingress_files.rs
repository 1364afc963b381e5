//! Ingress entries as files: validation beside Consul's own, `diff`, `export` and Consul's file formats.

use pillion_schemas::kinds;
use pillion_tests::subjects::Ingress;
use pillion_tests::{Subject, World, assert_has, http};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::ingress::by_hand;

fn host() -> impl Strategy<Value = String> {
    let label = prop_oneof![12 => "[abA]", 2 => select(vec!["", "*", "a*", "a b", "a:80", "é", "-", "_"]).prop_map(String::from), 1 => "x{62,64}"];
    prop_oneof![20 => vec(label, 1..4).prop_map(|labels| labels.join(".")), 1 => "(x{49}\\.){5}x{3,8}\\.?"]
}

/// Each protocol has services of its own, whose defaults say so.
fn listener() -> impl Strategy<Value = Value> {
    let protocol = select(vec!["", "tcp", "http", "http", "http", "HTTP", "http2", "grpc", "udp"]);
    let port = prop_oneof![20 => 1..12_i64, 1 => select(vec![0, -1, 65535, 70000])];
    let hosts = prop_oneof![Just(Vec::new()), vec(host(), 0..3)];
    let route = (select(vec!["a", "a", "a", "b", "b", "b", "b", "c", "c", "c", "*", "*", ""]), hosts);
    let routes = prop_oneof![4 => vec(route.clone(), 1), 1 => vec(route, 0..4)];
    (port, protocol, routes).prop_map(|(port, protocol, routes)| {
        let family = if protocol.is_empty() { "tcp".into() } else { protocol.to_lowercase() };
        let name = |name: &str| if matches!(name, "*" | "") { name.into() } else { format!("{family}-{name}") };
        let services: Value =
            routes.into_iter().map(|(service, hosts)| json!({"Name": name(service), "Hosts": hosts})).collect();
        json!({"Port": port, "Protocol": protocol, "Services": services})
    })
}

fn entry() -> impl Strategy<Value = Value> {
    let meta = prop_oneof![10 => btree_map("k", "v", 0..2), 1 => btree_map("k{127,129}", "v{511,513}", 1), 1 => btree_map("[a-z]{6}", "", 61..65)];
    let tls = select(vec![json!(false), json!(false), json!(true), json!("true")]);
    (vec(listener(), 0..3), tls, meta).prop_map(|(listeners, tls, meta)| {
        json!({"Kind": "ingress-gateway", "Name": "edge", "TLS": {"Enabled": tls}, "Listeners": listeners, "Meta": meta})
    })
}

#[tokio::test]
async fn validation_agrees_with_consuls_but_for_the_listed_exceptions() {
    let (world, key) = (World::with_consul().await, Ingress::KEY.parse().unwrap());
    for (protocol, name) in
        ["http", "http2", "grpc"].into_iter().flat_map(|protocol| ["a", "b", "c"].map(|name| (protocol, name)))
    {
        world
            .consul
            .put(
                "config",
                &json!({"Kind": "service-defaults", "Name": format!("{protocol}-{name}"), "Protocol": protocol}),
            )
            .await;
    }
    let is_oldest = world.consul.get("agent/self").await["Config"]["Version"].as_str().unwrap().starts_with("1.8.");
    let (mut runner, entries, mut counts) = (TestRunner::deterministic(), entry(), [0; 2]);
    for _ in 0..3000 {
        let entry = entries.new_tree(&mut runner).unwrap().current();
        let ours = (kinds::find("ingress").unwrap().validate)(&key, &json!({"spec": {"entry": entry}})).map(drop);
        let mut marked = entry.clone();
        (marked["Meta"]["pillion-owner"], marked["Meta"]["pillion-resource"]) = ("a".into(), "b".into());
        let url = format!("http://{}/v1/config", world.consul.address);
        let (status, words) = http(reqwest::Method::PUT, &url, "", marked.to_string()).await.unwrap();
        let listeners = || entry["Listeners"].as_array().unwrap().iter();
        let is_excepted = match &ours {
            // Nothing can listen there.
            Err(invalid) => {
                invalid.to_string().contains("65535")
                    && listeners().any(|at| !(1..=65535).contains(&at["Port"].as_i64().unwrap()))
            }
            // A newer Consul takes these.
            Ok(()) if is_oldest => {
                words.contains("Multiple services per listener")
                    && listeners().any(|at| at["Protocol"] == "http2" || at["Protocol"] == "grpc")
            }
            // Consul 1.8 takes these.
            Ok(()) => words.contains("cannot be added multiple times") || words.starts_with("Host \"."),
        };
        assert!(ours.is_ok() == (status == 200) || is_excepted, "ours: {ours:?}\nConsul's: {words}\n{entry}");
        counts[usize::from(ours.is_ok())] += 1;
    }
    assert!(counts.iter().all(|count| *count > 500), "{counts:?}");
}

const HCL: &str = r#"
Kind = "ingress-gateway"
Name = "edge"
TLS { Enabled = true }
Listeners = [
  { Port = 443, Protocol = "http", Services = [{ Name = "cache", Hosts = ["cache.test"] }] },
]"#;

#[tokio::test]
async fn diff_shows_the_writes_that_apply_then_makes_from_consuls_own_file() {
    let mut world = World::new().await;
    let _ingress = Ingress::start(&mut world).await;
    let cli = async |line: &str| world.cli(&line.split(' ').collect::<Vec<_>>(), "").await;
    world.write("edge.hcl", HCL);
    assert_has(cli("diff -f edge.hcl").await.exits(1).out, "it would stall with ProtocolMismatch");
    let first = cli("diff -f edge.hcl --manage-protocols").await.exits(1).out;
    assert_has(&first, "create service-defaults \"cache\"");
    assert_has(&first, "    + Listeners[0].Services[0].Hosts[0]: \"cache.test\"");
    assert_eq!(world.consul.gateway_names().await, [""; 0]);
    assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
    cli("apply -f edge.hcl --manage-protocols --wait").await.exits(0);
    assert_eq!(cli("diff -f edge.hcl --manage-protocols").await.exits(0).out, "");

    world.write("edge.hcl", HCL.replace("\"http\"", "\"grpc\"").replace("TLS { Enabled = true }", ""));
    let text = cli("diff -f edge.hcl --manage-protocols").await.exits(1).out;
    assert_has(&text, "    - TLS.Enabled: true");
    assert_has(&text, "    ~ Protocol: \"http\" -> \"grpc\"");
    let writes = cli("diff -f edge.hcl --manage-protocols -o json").await.exits(1).json()[0]["consul"].take();
    let kinds: Value = writes.as_array().unwrap().iter().map(|write| write["kind"].clone()).collect();
    assert_eq!(kinds, json!(["ingress-gateway", "service-defaults", "ingress-gateway"]));

    world.write("bad.hcl", HCL.replace("443", "70000"));
    assert_has(cli("validate -f bad.hcl").await.exits(2).err, "bad.hcl:6: Listeners[0].Port");
    cli("delete -f edge.hcl --wait").await.exits(0);
    assert_eq!(world.consul.gateway_names().await, [""; 0]);
}

#[tokio::test]
async fn exported_entries_and_saved_reads_are_adopted_with_nothing_but_marks_added() {
    let mut world = World::new().await;
    let _ingress = Ingress::start(&mut world).await;
    for name in ["plain", "no", "a b/c", "007"] {
        let mut entry = by_hand(name);
        (entry["Meta"], entry["TLS"]) =
            (json!({"team": "true", "empty": "", "lines": "a\nb\n\n"}), json!({"Enabled": name == "no"}));
        entry["Listeners"][0]["Services"][0]["Name"] = name.into();
        world.consul.put("config", &entry).await;
    }
    let unmarked = async || {
        let mut all = world.consul.get("config/ingress-gateway").await;
        for entry in all.as_array_mut().unwrap() {
            entry["Meta"].as_object_mut().unwrap().retain(|key, _| !key.starts_with("pillion-"));
            // A newer Consul's hash covers the marks.
            entry.as_object_mut().unwrap().retain(|key, _| key != "ModifyIndex" && key != "Hash");
        }
        all
    };
    let (before, address) = (unmarked().await, world.consul.address.to_string());
    let exported = world.cli(&["export", "--from", "consul", "--http-addr", &address], "").await.exits(0);
    assert_has(exported.err, "4 resources found");
    world.cli(&["apply", "-f", "-", "--wait"], &exported.out).await.exits(0);
    assert_eq!(unmarked().await, before);

    let saved = world.consul.get("config/ingress-gateway/plain").await;
    world.cli(&["apply", "-f", "-", "--wait"], &saved.to_string()).await.exits(0);
    assert_eq!(world.consul.get("config/ingress-gateway/plain").await, saved);
}
