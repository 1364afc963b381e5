//! Whether a stored entry says what a wanted one does, allowing for spelling and for what Consul fills in.

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::{Tenancy, fold_key, parse_bool};
use pillion_schemas::text::duration;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::address::DEFAULT_TENANCY;
use crate::fields::{PathPart, each_leaf, has_free_keys, pruned, without_implied_tenancy};
use crate::marks::compared_meta;

/// One field that differs. A side that lacks the field is null.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub path: String,
    pub before: Value,
    pub after: Value,
}

pub fn is_same(stored: &ConfigEntry, wanted: &ConfigEntry) -> bool {
    differences(Some(stored), wanted).is_empty()
}

pub fn differences(stored: Option<&ConfigEntry>, wanted: &ConfigEntry) -> Vec<Difference> {
    // An entry that names no namespace or partition is written where the stored one was read.
    let stored_in = stored.map(|entry| Tenancy::of(&entry.fields)).unwrap_or_default();
    let implied = stored_in.or(&Tenancy::new(Some(DEFAULT_TENANCY), Some(DEFAULT_TENANCY)));
    let mut stored = stored.map(|entry| leaves(entry, &implied)).unwrap_or_default();
    let mut all = Vec::new();
    for (folded_path, (path, after)) in leaves(wanted, &implied) {
        let before = stored.remove(&folded_path).map_or(Value::Null, |(_, value)| value);
        if fold_value(&folded_path, &before) != fold_value(&folded_path, &after) {
            all.push(Difference { path, before, after });
        }
    }
    all.extend(stored.into_values().map(|(path, before)| Difference { path, before, after: Value::Null }));
    all
}

/// Lists each value that is set, with its path as it was spelt, under its folded path.
fn leaves(entry: &ConfigEntry, implied: &Tenancy) -> BTreeMap<String, (String, Value)> {
    let mut fields = pruned(&without_implied_tenancy(&entry.fields, implied));
    fields.insert("Name".into(), json!(entry.name));
    fields.insert("Meta".into(), json!(compared_meta(entry)));
    let mut leaves = BTreeMap::new();
    each_leaf(&fields, |path, value| {
        if !value.is_null() {
            leaves.insert(fold_path(path), (show_path(path), value.clone()));
        }
    });
    leaves
}

fn show_path(path: &[PathPart]) -> String {
    let parts = path.iter().map(|part| match part {
        PathPart::Key(key) => format!(".{key}"),
        PathPart::Index(index) => format!("[{index}]"),
    });
    String::from_iter(parts).trim_start_matches('.').into()
}

/// Gives one spelling to all the paths that Consul takes as the same. A user's own key is kept, in quotes.
fn fold_path(path: &[PathPart]) -> String {
    let mut folded = String::new();
    for part in path {
        match part {
            PathPart::Key(key) if has_free_keys(last_key(&folded)) => folded += &format!(".{key:?}"),
            PathPart::Key(key) => folded += &format!(".{}", fold_key(key)),
            // HCL that was turned into JSON has each block as a list of one, so a first item is the block itself.
            PathPart::Index(0) => {}
            PathPart::Index(index) => folded += &format!("~{index:05}"),
        }
    }
    folded
}

fn last_key(folded_path: &str) -> &str {
    folded_path.rsplit('.').next().unwrap_or_default()
}

/// Gives one spelling to all the values that Consul takes as the same.
fn fold_value(folded_path: &str, value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        // The value of a user's own key is text, in which Consul stores a boolean as a digit.
        Value::Bool(flag) if folded_path.ends_with('"') => u8::from(*flag).to_string(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    Some(match last_key(folded_path) {
        "enabled" if parse_bool(&text) == Some(true) => "true".into(),
        "namespace" | "partition" => text.to_lowercase(),
        // A duration is given as `10s`, and read back in nanoseconds.
        "interval" | "baseejectiontime" => duration(&text).map_or(text, |time| time.as_nanos().to_string()),
        _ => text,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(stored: Value, wanted: Value) -> Vec<String> {
        let [stored, wanted] = [stored, wanted].map(|mut entry| {
            (entry["Kind"], entry["Name"]) = ("ingress-gateway".into(), "edge".into());
            serde_json::from_value::<ConfigEntry>(entry).unwrap()
        });
        differences(Some(&stored), &wanted).into_iter().map(|difference| difference.path).collect()
    }

    #[test]
    fn what_a_newer_consul_fills_in_or_coerces_is_no_difference() {
        let stored = json!({"TLS": {"Enabled": true, "TLSMinVersion": ""}, "Namespace": "default", "Hash": 7, "Meta": null,
            "Defaults": {"MaxConnections": 10, "MaxPendingRequests": 0, "PassiveHealthCheck": {"Interval": 10_000_000_000_u64}},
            "Listeners": [{"Port": 80, "Services": [{"Name": "web", "Hosts": null, "Partition": "default"}]}]});
        let wanted = json!({"tls": [{"enabled": "true"}],
            "defaults": {"max_connections": "10", "passive_health_check": {"interval": "10s"}},
            "Listeners": [{"Port": 80, "Services": [{"Name": "web", "Hosts": []}]}]});
        assert_eq!(paths(stored, wanted), [""; 0]);
    }

    #[test]
    fn a_service_that_names_no_namespace_is_in_its_gateways() {
        let routing = |service: Value| json!({"Listeners": [{"Services": [service]}]});
        let mut stored = routing(json!({"Namespace": "shop", "Partition": "eu"}));
        (stored["Namespace"], stored["Partition"]) = ("shop".into(), "eu".into());
        assert_eq!(paths(stored.clone(), routing(json!({}))), [""; 0]);
        assert_eq!(paths(stored.clone(), routing(json!({"namespace": "Shop"}))), [""; 0]);
        assert_eq!(paths(stored, routing(json!({"Namespace": "default"}))), ["Listeners[0].Services[0].Namespace"]);
    }

    #[test]
    fn users_own_words_order_and_a_zero_that_means_something_are_differences() {
        let headers = |name: &str| json!({"RequestHeaders": {"Add": {name: ""}}});
        assert_eq!(paths(headers("x_id"), headers("xid")), ["RequestHeaders.Add.xid", "RequestHeaders.Add.x_id"]);
        assert_eq!(paths(json!({"Hosts": ["a", "0"]}), json!({"Hosts": ["0", "a"]})), ["Hosts[0]", "Hosts[1]"]);
        assert_eq!(paths(json!({}), json!({"EnforcingConsecutive5xx": 0})), ["EnforcingConsecutive5xx"]);
        assert_eq!(paths(json!({"TLS": {"Enabled": true}}), json!({})), ["TLS.Enabled"]);
    }
}
