use std::time::Instant;

use pillion_schemas::kinds::image::{Image, Role};
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::kinds::proxy::Proxy;
use pillion_schemas::{Change, Code, Desired, Key, Status, decode, kinds};
use serde_json::json;

fn refusal(key: &str, body: impl AsRef<[u8]>) -> String {
    let key: Key = key.parse().unwrap();
    let validate = kinds::find(key.kind.as_str()).unwrap().validate;
    decode::tree(body.as_ref()).and_then(|tree| validate(&key, &tree)).unwrap_err().to_string()
}

#[track_caller]
fn refuses(key: &str, body: impl AsRef<[u8]>, words: &str) {
    let said = refusal(key, body);
    assert!(said.contains(words), "{said:?} lacks {words:?}");
}

#[test]
fn a_resource_file_can_be_sent_as_it_is() {
    let body = "\u{feff} \r\n{\"kind\":\"image\",\"scope\":\"pi4\",\"name\":\"a\",\"spec\":{\"role\":\"gateway\",\"image\":null}}";
    let desired = Desired::decode::<Image>(&"image.pi4.a".parse().unwrap(), body.as_bytes()).unwrap();
    assert!(matches!(desired.change, Change::Apply(spec) if spec.role == Role::Gateway));
}

#[test]
fn only_a_tombstone_deletes() {
    let decode = |body: &str| Desired::decode::<Image>(&"image.n.a".parse().unwrap(), body.as_bytes());
    assert_eq!(decode(r#"{"deleted":true}"#).unwrap().change, Change::Delete);
    assert_eq!(decode(r#"{"deleted":true,"orphan":true}"#).unwrap().change, Change::Orphan);
    for body in [
        "",
        "{}",
        "null",
        r#"{"spec":null}"#,
        r#"{"deleted":false}"#,
        r#"{"deleted":"true"}"#,
        r#"{"orphan":true}"#,
        r#"{"deleted":true,"spec":{}}"#,
    ] {
        assert!(decode(body).is_err(), "{body}");
    }
}

#[test]
fn malformed_bodies_name_their_cause() {
    let key = "image.n.a";
    refuses(key, "", "the message is empty");
    refuses(key, "role: sidecar", "neither a JSON object nor a MessagePack map");
    refuses(key, r#"{"spec":{}"#, "bad JSON: EOF");
    refuses(key, r#"{"spec":{}} {}"#, "trailing characters");
    refuses(key, r#"{"spec":{},"spec":{}}"#, "the key `spec` appears twice");
    refuses(key, b"\x81\xa4spec", "cut short");
    refuses(key, b"\x81\xa4spec\x80\x00", "1 bytes follow");
    refuses(key, b"\x81\xa4spec\xdd\xff\xff\xff\xff", "cut short");
    refuses(key, b"\x81\xa4spec\xdb\xff\xff\xff\xff", "cut short");
    refuses(key, r#"{"spec":["gateway"]}"#, "spec: expected a map, found a list");
    refuses(key, r#"{"name":"b","spec":{}}"#, "the body says `b`, but the subject says `a`");
    refuses(key, format!(r#"{{"spec":{{}}{}}}"#, " ".repeat(decode::MAX_BYTES)), "over the limit of 256 KiB");
}

#[test]
fn a_misspelt_name_gets_the_nearest_known_one() {
    assert_eq!(
        refusal("image.n.a", r#"{"spec":{"platfrom":"linux/arm64"}}"#),
        "spec.platfrom: unknown field `platfrom`; did you mean `platform`?"
    );
    refuses("image.n.a", r#"{"delete":true}"#, "did you mean `deleted`?");
    refuses("image.n.a", r#"{"spec":{"role":"sidcar"}}"#, "spec.role: unknown value `sidcar`; did you mean `sidecar`?");
    refuses(
        "image.n.a",
        r#"{"spec":{"image":"envoy:v${NOMAD_envoy_verison}"}}"#,
        "unknown variable `${NOMAD_envoy_verison}`",
    );
}

#[test]
fn nesting_stops_at_32_levels_in_both_formats() {
    let nested = |levels: usize| (1..levels).fold(json!({}), |inner, _| json!({"a": inner}));
    for encode in [|v| serde_json::to_vec(&v).unwrap(), |v| rmp_serde::to_vec_named(&v).unwrap()]
        as [fn(serde_json::Value) -> Vec<u8>; 2]
    {
        assert!(decode::tree(&encode(nested(32))).is_ok());
        refuses("image.n.a", encode(nested(33)), "nested deeper than 32 levels");
    }
    refuses("image.n.a", [&b"\x81\xa1a"[..], &[0x91; 200_000]].concat(), "nested deeper than 32 levels");
}

#[test]
fn a_message_full_of_short_items_does_not_hold_up_its_service() {
    let hosts = Vec::from_iter((0..36_000).map(|n| format!("{n:x}")).chain(["*".into()]));
    let listener = json!({"port": 1, "protocol": "http", "services": [{"name": "a", "hosts": hosts}]});
    let ports = serde_json::Map::from_iter((0..128).map(|n| (format!("p{n:-<62}"), json!({}))));
    let task = json!({"name": "t", "driver": "exec", "config": {"command": "c", "args": vec![""; 80_000]}});
    for (kind, spec) in [
        ("ingress", json!({"entry": {"listeners": [listener]}})),
        ("workload", json!({"network": {"ports": ports}, "tasks": [task]})),
    ] {
        let body = json!({"spec": spec}).to_string();
        // Against the time to read it, and in up to three tries, since the machine may be slow or busy.
        let is_quick = |_| {
            let start = Instant::now();
            let (tree, reading) = (decode::tree(body.as_bytes()).unwrap(), start.elapsed());
            (kinds::find(kind).unwrap().validate)(&Key::new(kind, "n", "a").unwrap(), &tree).unwrap();
            start.elapsed() < reading * 50
        };
        assert!((0..3).any(is_quick), "{kind}");
    }
}

#[test]
fn an_inline_token_is_refused_and_not_repeated() {
    let token = "b78d37c7-0ca7-5f4d-99ee-6d9975ce4586";
    for spec in [
        json!({"proxy_id": "p", "token": token}),
        json!({"proxy_id": "p", "token": format!("Bearer {token}")}),
        json!({"services": [{"name": "a", "Token": token}]}),
        json!({"services": [{"name": "a", "connect": {"sidecar_service": {"token": token}}}]}),
        json!({"services": token}),
        json!({"services": [{"name": "a", "port": token}]}),
    ] {
        let said = refusal("proxy.n.a", json!({"spec": spec}).to_string());
        assert!(!said.contains("b78d37c7"), "{said}");
    }
}

#[test]
fn names_cannot_reach_outside_their_place() {
    refuses("proxy.n.a", r#"{"spec":{"proxy_id":"p","token":"../../etc/shadow"}}"#, "spec.token: a secret's name");
    refuses("proxy.n.a", r#"{"spec":{"services":[{"name":"a","id":"x/../consul"}]}}"#, "cannot be addressed");
    refuses("claim.n.data", r#"{"spec":{"volume":"v"}}"#, "starts with its plugin's id");
}

#[test]
fn consul_shapes_are_taken_in_both_spellings() {
    let key = "proxy.n.a".parse().unwrap();
    let decode = |service| {
        Desired::decode::<Proxy>(&key, json!({"spec": {"services": [service]}}).to_string().as_bytes()).unwrap()
    };
    let snake = decode(json!({"name": "web", "port": "80", "connect": {"sidecar_service": {}}, "Newer": [1]}));
    assert_eq!(snake, decode(json!({"Name": "web", "Port": 80, "Connect": {"SidecarService": {}}, "Newer": [1]})));
    let Change::Apply(spec) = snake.change else { panic!("not a spec") };
    assert_eq!(spec.bootstrapped().as_deref(), Some("web-sidecar-proxy"));
    assert_eq!(serde_json::to_value(&spec.services[0]).unwrap()["Newer"], json!([1]));

    refuses(
        "proxy.n.a",
        r#"{"spec":{"services":[{"name":"a","connect":{"sidecarService":{}}}]}}"#,
        "write `sidecarService` as `SidecarService`",
    );
}

#[test]
fn an_entry_is_taken_as_consul_prints_it() {
    let entry = json!({"Kind": "ingress-gateway", "Name": "edge", "TLS": {"Enabled": false}, "ModifyIndex": 18,
        "Listeners": [{"Port": 80, "Protocol": "HTTP", "Services": [{"Name": "*", "Hosts": null}]}]});
    let body = json!({"spec": {"entry": entry}}).to_string();
    assert!(Desired::decode::<Ingress>(&"ingress.dc1.edge".parse().unwrap(), body.as_bytes()).is_ok());
}

#[test]
fn a_listener_port_that_cannot_work_is_refused() {
    for port in [0, -1, 70000] {
        let body = json!({"spec": {"entry": {"listeners": [{"port": port, "services": [{"name": "a"}]}]}}});
        refuses("ingress.dc1.edge", body.to_string(), "65535");
    }
}

#[test]
fn a_status_from_a_newer_service_can_be_read() {
    let status: Status = serde_json::from_value(json!({"format": 1, "kind": "image", "scope": "n", "name": "a",
        "generation": 7, "state": "stalled", "reason": "MoonIsFull", "since": "2026-12-25T08:00:00Z", "phase": 3}))
    .unwrap();
    assert_eq!(status.reason, Some(Code::Newer("MoonIsFull".into())));
    assert_eq!(status.since.to_string(), "2026-12-25T08:00:00Z");
}
