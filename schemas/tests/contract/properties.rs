use pillion_schemas::kinds::{claim::Claim, image::Image, ingress::Ingress, node::Node, proxy::Proxy, volume::Volume};
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Change, Desired, Key, Kind, decode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u16>().prop_map(Value::from),
        any::<i16>().prop_map(|n| Value::from(f64::from(n) + 0.5)),
        "[a-z]{1,6}".prop_map(Value::from),
        ".{0,12}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(".{0,6}", inner, 0..4).prop_map(|map| map.into_iter().collect()),
        ]
    })
}

/// One valid spec of each kind, using most of its fields.
fn samples() -> [(&'static str, Value); 6] {
    [
        (
            "image",
            json!({"role": "gateway", "image": "e:v${NOMAD_envoy_version}", "platform": "linux/arm/v7", "versions": ["1.15"], "verify": "off"}),
        ),
        (
            "proxy",
            json!({"token": "t", "admin_bind": "localhost:3", "xds_address": "https://[::1]:2", "xds": "v3", "services": [
            {"name": "a", "id": "b", "port": 1, "meta": {"k": "v"}, "tags": ["t"], "connect": {"sidecar_service": {"proxy": {}}}}]}),
        ),
        (
            "ingress",
            json!({"adopt": true, "entry": {"name": "e", "tls": {"enabled": true}, "listeners": [
            {"port": 1, "protocol": "http", "services": [{"name": "a", "hosts": ["h"]}]}]}}),
        ),
        (
            "volume",
            json!({"external_id": "x", "access_mode": "single-node-writer", "mount_flags": ["ro"], "context": {"k": "v"}, "secret": "s"}),
        ),
        ("node", json!({"meta": {"k": "v"}, "eligible": false, "drain": true})),
        (
            "claim",
            json!({"volume": "v", "read_only": true, "want": "released", "node_is_off": true, "existing": {"target_path": "/t"}}),
        ),
    ]
}

fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
    match value {
        Value::Object(map) => map.iter().for_each(|(key, inner)| pointers(inner, format!("{at}/{key}"), all)),
        Value::Array(list) => list.iter().enumerate().for_each(|(i, inner)| pointers(inner, format!("{at}/{i}"), all)),
        _ => {}
    }
    all.push(at);
}

/// Decodes `body` as `K`. Whatever is accepted must survive being stored and read back.
fn outcome<K: Kind>(body: &[u8]) -> Result<String, String> {
    let key = Key::new(K::NAME, "n", if K::NAME == "node" { "agent" } else { "p.a" }).unwrap();
    let desired = Desired::decode::<K>(&key, body).map_err(|invalid| invalid.to_string())?;
    if let Change::Apply(spec) = &desired.change {
        let stored = rmp_serde::to_vec_named(spec).unwrap();
        assert_eq!(&rmp_serde::from_slice::<K::Spec>(&stored).unwrap(), spec);
    }
    Ok(format!("{desired:?}"))
}

fn outcome_of(kind: &str, body: &[u8]) -> Result<String, String> {
    match kind {
        "image" => outcome::<Image>(body),
        "proxy" => outcome::<Proxy>(body),
        "ingress" => outcome::<Ingress>(body),
        "node" => outcome::<Node>(body),
        "volume" => outcome::<Volume>(body),
        _ => outcome::<Claim>(body),
    }
}

fn encodings(message: &Value) -> [Vec<u8>; 2] {
    [serde_json::to_vec(message).unwrap(), rmp_serde::to_vec_named(message).unwrap()]
}

#[test]
fn the_samples_are_valid() {
    for (kind, spec) in samples() {
        outcome_of(kind, json!({"spec": spec}).to_string().as_bytes()).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn noise_is_refused_with_a_cause(first in prop::sample::select(&b"{\x81\x83\xde\xdf\xff"[..]), rest: Vec<u8>) {
        let cause = outcome::<Proxy>(&[&[first][..], &rest].concat()).unwrap_err();
        prop_assert!(!cause.is_empty());
    }

    #[test]
    fn both_formats_give_back_the_tree(value in any_value()) {
        let message = json!({"v": value});
        for body in encodings(&message) {
            prop_assert_eq!(&decode::tree(&body).unwrap(), &message);
        }
    }

    #[test]
    fn both_formats_agree_whatever_a_field_holds(which in 0..6usize, place: prop::sample::Index, value in any_value()) {
        let (kind, spec) = &samples()[which];
        let mut message = json!({"spec": spec, "labels": {"a": "b"}});
        let mut all = Vec::new();
        pointers(&message, String::new(), &mut all);
        all.pop();
        *message.pointer_mut(place.get::<String>(&all)).unwrap() = value;
        let [json, packed] = encodings(&message);
        prop_assert_eq!(outcome_of(kind, &json), outcome_of(kind, &packed));
    }

    #[test]
    fn a_message_cut_short_is_refused(which in 0..6usize, cut: prop::sample::Index) {
        let (kind, spec) = &samples()[which];
        for body in encodings(&json!({"spec": spec})) {
            prop_assert!(outcome_of(kind, &body[..cut.index(body.len())]).is_err());
        }
    }

    #[test]
    fn a_damaged_spec_never_becomes_a_tombstone(which in 0..6usize, place: prop::sample::Index, byte: u8) {
        let (kind, spec) = &samples()[which];
        for mut body in encodings(&json!({"spec": spec})) {
            *place.get_mut(&mut body) = byte;
            if let Ok(desired) = outcome_of(kind, &body) {
                prop_assert!(desired.contains("change: Apply"), "{}", desired);
            }
        }
    }

    #[test]
    fn any_text_fits_on_one_line(text in "(?s).{0,400}") {
        let line = one_line(&text, LINE_LIMIT);
        prop_assert!(line.len() <= LINE_LIMIT && !line.contains(char::is_control));
    }
}
