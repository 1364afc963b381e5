//! Whether a stored entry says what a wanted one does, allowing for what Consul fills in.

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::{Tenancy, fold_key};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::address::{tenancy_or_default, without_implied};
use crate::marks::meta_without_message;

/// One field that differs. A side that lacks it is null.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub path: String,
    pub before: Value,
    pub after: Value,
}

pub(crate) fn same(a: &ConfigEntry, b: &ConfigEntry) -> bool {
    differences(Some(a), Some(b)).is_empty()
}

pub(crate) fn differences(before: Option<&ConfigEntry>, after: Option<&ConfigEntry>) -> Vec<Difference> {
    // An entry that names no namespace or partition is written where the stored one was read.
    let implied = tenancy_or_default(before);
    let (mut before, after) = (outline(before, &implied), outline(after, &implied));
    let mut all = Vec::new();
    for (identity, (path, after)) in after {
        let before = before.remove(&identity).map_or(Value::Null, |(_, value)| value);
        if plain(&identity, &before) != plain(&identity, &after) {
            all.push(Difference { path, before, after });
        }
    }
    all.extend(before.into_values().map(|(path, before)| Difference { path, before, after: Value::Null }));
    all
}

pub(crate) fn is_bookkeeping(key: &str) -> bool {
    matches!(fold_key(key).as_str(), "createindex" | "modifyindex" | "hash")
}

/// The keys of these maps are users' words, such as header names, and not Consul's fields.
fn is_free(folded: &str) -> bool {
    matches!(folded, "add" | "set" | "meta")
}

/// Without Go's zero values, which Consul cannot tell from a field that was left out.
pub(crate) fn pruned(fields: &Map<String, Value>) -> Map<String, Value> {
    let field = |(key, value): (&String, &Value)| {
        let value = match (fold_key(key).as_str(), value) {
            _ if is_bookkeeping(key) => None,
            // Here 0 means never, and leaving it out means always.
            ("enforcingconsecutive5xx" | "maxejectionpercent", Value::Number(_)) => Some(value.clone()),
            (folded, Value::Object(words)) if is_free(folded) => (!words.is_empty()).then(|| value.clone()),
            // A service may well be called `0`.
            ("name" | "hosts" | "namespace" | "partition", Value::String(text)) if !text.is_empty() => {
                Some(value.clone())
            }
            ("hosts", Value::Array(hosts)) if !hosts.is_empty() => Some(value.clone()),
            _ => prune(value),
        };
        Some((key.clone(), value?))
    };
    fields.iter().filter_map(field).collect()
}

fn prune(value: &Value) -> Option<Value> {
    match value {
        Value::Null | Value::Bool(false) => None,
        Value::Number(number) if number.as_f64() == Some(0.0) => None,
        // Consul reads quoted booleans and numbers as such.
        Value::String(text) if matches!(text.as_str(), "" | "0" | "0s" | "f" | "F" | "false" | "False" | "FALSE") => {
            None
        }
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(prune).collect();
            items.iter().any(Option::is_some).then(|| items.into_iter().map(Option::unwrap_or_default).collect())
        }
        Value::Object(map) => Some(pruned(map)).filter(|map| !map.is_empty()).map(Value::Object),
        _ => Some(value.clone()),
    }
}

/// One spelling for all that Consul takes as the same value.
fn plain(identity: &str, value: &Value) -> Option<String> {
    // A user's own key is quoted in its identity. Its value is text, in which Consul stores a boolean as a digit.
    if let Some(flag) = value.as_bool().filter(|_| identity.ends_with('"')) {
        return Some(u8::from(flag).to_string());
    }
    let text =
        value.as_str().map_or_else(|| (!value.is_null()).then(|| value.to_string()), |text| Some(text.into()))?;
    Some(match identity.rsplit('.').next().unwrap_or_default() {
        "enabled" if matches!(text.as_str(), "1" | "t" | "T" | "True" | "TRUE") => "true".into(),
        "namespace" | "partition" => text.to_lowercase(),
        // Given as `10s`, and read back in nanoseconds.
        "interval" | "baseejectiontime" => {
            pillion_schemas::text::duration(&text).map_or(text, |time| time.as_nanos().to_string())
        }
        _ => text,
    })
}

/// Each value that is set, with its path, under a form of that path which all its spellings share.
type Outline = BTreeMap<String, (String, Value)>;

fn outline(entry: Option<&ConfigEntry>, implied: &Tenancy) -> Outline {
    let mut outline = Outline::new();
    if let Some(entry) = entry {
        let mut fields = pruned(&without_implied(&entry.fields, implied));
        let meta = serde_json::json!(meta_without_message(entry));
        fields.extend([("Name".into(), entry.name.as_str().into()), ("Meta".into(), meta)]);
        walk(&mut outline, "", "", &fields.into());
    }
    outline
}

fn walk(outline: &mut Outline, identity: &str, path: &str, value: &Value) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            let keeps_keys = is_free(identity.rsplit('.').next().unwrap_or_default());
            for (key, value) in fields {
                let identity =
                    if keeps_keys { format!("{identity}.{key:?}") } else { format!("{identity}.{}", fold_key(key)) };
                walk(outline, &identity, format!("{path}.{key}").trim_start_matches('.'), value);
            }
        }
        // HCL that was turned into JSON has each block as a list of one, so a first item is the thing itself.
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                let identity = if index == 0 { identity.into() } else { format!("{identity}~{index:05}") };
                walk(outline, &identity, &format!("{path}[{index}]"), item);
            }
        }
        _ => drop(outline.insert(identity.into(), (path.into(), value.clone()))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn paths(stored: Value, wanted: Value) -> Vec<String> {
        let [stored, wanted] = [stored, wanted].map(|mut entry| {
            (entry["Kind"], entry["Name"]) = ("ingress-gateway".into(), "edge".into());
            serde_json::from_value::<ConfigEntry>(entry).unwrap()
        });
        differences(Some(&stored), Some(&wanted)).into_iter().map(|difference| difference.path).collect()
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
