//! Compares what the agent holds with what was registered, field by field. It does no I/O.

use std::collections::BTreeMap;

use pillion_consul_config::fields::{PathPart, each_leaf};
use pillion_schemas::kinds::proxy::{Check, Registration, is_known_key};
use pillion_schemas::text::{duration, quote};
use pillion_sys::sha256;
use serde_json::{Map, Value};

use super::desired::NODE_MARK;

/// `consul maint` puts a check with this prefix on a service. It is an operator's word, and no part of a definition.
const MAINTENANCE: &str = "_service_maintenance:";

pub(crate) struct Drift {
    /// Names a field of the definition that the agent holds with another value, or not at all.
    pub(crate) changed: Option<String>,
    /// This is a digest of what the agent holds beyond the definition, if it holds anything.
    ///
    /// Consul merges proxy-defaults and service-defaults into a proxy, and nothing tells such a field from one that was
    /// added by hand. Only registering again does: what is there afterwards is Consul's own.
    pub(crate) additions: Option<String>,
    /// All of the additions lie where Consul merges defaults in.
    pub(crate) may_be_defaults: bool,
}

/// Maps the path of each value that is set to that value.
type FlatFields = BTreeMap<Vec<String>, String>;

pub(crate) fn drift(expected: &Registration, found: &Registration) -> Drift {
    let (wanted, mut held) = (flatten(&expected.fields), flatten(&found.fields));
    let overrides_tags = wanted.contains_key(&["EnableTagOverride".to_owned()][..]);
    let is_ignored = |path: &[String]| (overrides_tags && path[0] == "Tags") || path == ["Meta", NODE_MARK];
    let mut changed = None;
    for (path, value) in wanted.iter().filter(|(path, _)| !is_ignored(path)) {
        let differs = held.remove(path).map_or_else(|| is_shown(path), |held| held != *value);
        changed = changed.or_else(|| differs.then(|| quote(&path.join("."))));
    }
    held.retain(|path, value| !is_ignored(path) && !is_filled_in(path, value, expected, found));
    Drift {
        changed: changed.or_else(|| changed_check(&expected.checks, &found.checks)),
        additions: (!held.is_empty()).then(|| sha256(format!("{held:?}").as_bytes())[..32].into()),
        may_be_defaults: held.keys().all(|path| path[0] == "Proxy"),
    }
}

/// Returns the reason that an operator gave, if the service is in maintenance.
pub(crate) fn maintenance(found: &Registration) -> Option<&str> {
    found.checks.iter().find(|check| check.id.starts_with(MAINTENANCE)).map(|check| check.notes.as_str())
}

fn flatten(fields: &Map<String, Value>) -> FlatFields {
    let mut all = FlatFields::new();
    each_leaf(fields, |path, leaf| {
        let path = Vec::from_iter(path.iter().map(|part| match part {
            PathPart::Key(key) => key.to_string(),
            PathPart::Index(index) => index.to_string(),
        }));
        all.extend(set_value(&path, leaf).map(|text| (path, text)));
    });
    all
}

/// Gives one spelling to all that Consul takes as the same value, and `None` to what it takes as not set.
fn set_value(path: &[String], leaf: &Value) -> Option<String> {
    let is_users_word = matches!(path[0].as_str(), "Meta" | "Tags");
    match (path.last()?.as_str(), leaf) {
        (_, Value::String(text)) if is_users_word => Some(text.clone()),
        ("DestinationNamespace" | "DestinationPartition", name) if name == "default" => None,
        ("DestinationType", kind) if kind == "service" => None,
        ("Protocol", Value::String(name)) => Some(name.to_lowercase()).filter(|name| !matches!(&**name, "" | "http")),
        (_, Value::String(text)) => Some(text.clone()).filter(|text| !text.is_empty()),
        (_, Value::Number(number)) => number.as_f64().filter(|number| *number != 0.0).map(|number| number.to_string()),
        (_, Value::Bool(true)) => Some("true".into()),
        _ => None,
    }
}

/// Tells whether the agent is known to show this field, so that its absence means something.
fn is_shown(path: &[String]) -> bool {
    let mut keys = path.iter().map(String::as_str).filter(|step| step.parse::<usize>().is_err());
    match keys.find(|key| matches!(*key, "Meta" | "Config" | "TaggedAddresses") || !is_known_key(key)) {
        // Consul moves `mesh_gateway` out of an upstream's `Config`.
        Some("Config") => keys.next() != Some("mesh_gateway"),
        Some("Meta" | "TaggedAddresses") | None => true,
        Some(key) => key == "Service",
    }
}

/// Tells whether every agent adds this field to a registration, whatever the central configuration.
fn is_filled_in(path: &[String], value: &str, expected: &Registration, found: &Registration) -> bool {
    match Vec::from_iter(path.iter().map(String::as_str))[..] {
        ["ContentHash" | "CreateIndex" | "ModifyIndex" | "Datacenter" | "Namespace" | "Partition"] => true,
        ["Weights", _] => value == "1",
        ["Port"] => expected.kind == "connect-proxy",
        ["TaggedAddresses", "lan_ipv4" | "wan_ipv4" | "lan_ipv6" | "wan_ipv6", _] => {
            value == found.address || value == found.port.to_string()
        }
        ["TaggedAddresses", tag, _] => tag.starts_with("consul-"),
        _ => false,
    }
}

fn changed_check(expected: &[Check], found: &[Check]) -> Option<String> {
    let is_as_defined = |wanted: &&Check| found.iter().any(|held| held.id == wanted.id && is_same(wanted, held));
    let is_foreign = |held: &&Check| !held.id.starts_with(MAINTENANCE) && expected.iter().all(|one| one.id != held.id);
    let changed = expected.iter().find(|wanted| !is_as_defined(wanted)).or_else(|| found.iter().find(is_foreign));
    changed.map(|check| format!("check {}", quote(&check.id)))
}

/// An agent names a check that has no name, and does not always show the rest.
fn is_same(wanted: &Check, held: &Check) -> bool {
    let same_time = |wanted: &str, held: &str| {
        duration(wanted).zip(duration(held)).is_none_or(|(wanted, held)| wanted == held || held.is_zero())
    };
    (wanted.name.is_empty() || wanted.name == held.name)
        && wanted.notes == held.notes
        && (wanted.kind.is_empty() || held.kind.is_empty() || wanted.kind == held.kind)
        && same_time(&wanted.interval, &held.interval)
        && same_time(&wanted.timeout, &held.timeout)
}

#[cfg(test)]
mod tests {
    use pillion_schemas::kinds::proxy::Service;
    use serde_json::json;

    use super::*;

    /// The sidecar of a definition, beside what Consul 1.16 answers for it, once `edit` has changed that answer.
    fn after(edit: impl Fn(&mut Value)) -> Drift {
        let upstreams = json!([{"destination_name": "api", "local_bind_port": 9191, "a_newer_field": 1}]);
        let sidecar = json!({"checks": [{"ttl": "1m"}], "proxy": {"upstreams": upstreams}});
        let service = json!({"name": "web", "port": 8080, "connect": {"sidecar_service": sidecar}});
        let expected = serde_json::from_value::<Service>(service).unwrap().registrations().unwrap().remove(1);
        let mut answer = json!({"Kind": "connect-proxy", "ID": "web-sidecar-proxy", "Service": "web-sidecar-proxy",
            "Tags": [], "Meta": {}, "Port": 21000, "Address": "", "Weights": {"Passing": 1, "Warning": 1},
            "EnableTagOverride": false, "ContentHash": "53c7", "Datacenter": "dc1",
            "TaggedAddresses": {"consul-virtual": {"Address": "240.0.0.1", "Port": 21000}},
            "Proxy": {"DestinationServiceName": "web", "DestinationServiceID": "web", "LocalServiceAddress": "127.0.0.1",
                "LocalServicePort": 8080, "MeshGateway": {}, "Expose": {}, "Upstreams": [
                    {"DestinationType": "service", "DestinationName": "api", "LocalBindPort": 9191, "MeshGateway": {}}]},
            "Checks": [{"CheckID": "service:web-sidecar-proxy", "Name": "Service check", "Type": "ttl"}]});
        edit(&mut answer);
        let mut fields: Map<String, Value> = serde_json::from_value(answer).unwrap();
        let checks = serde_json::from_value(fields.remove("Checks").unwrap()).unwrap();
        drift(&expected, &Registration { checks, ..Registration::from_fields(fields).unwrap() })
    }

    #[test]
    fn what_consul_fills_in_is_no_drift() {
        let Drift { changed, additions, .. } = after(|_| {});
        assert_eq!((changed, additions), (None, None));
    }

    #[test]
    fn a_changed_field_is_named_and_an_added_one_is_noted() {
        let changed = after(|answer| answer["Proxy"]["Upstreams"][0]["DestinationName"] = "db".into()).changed;
        assert_eq!(changed.unwrap(), "`Proxy.Upstreams.0.DestinationName`");
        let changed = after(|answer| answer["Checks"][0]["Type"] = "tcp".into()).changed;
        assert_eq!(changed.unwrap(), "check `service:web-sidecar-proxy`");
        let added = after(|answer| answer["Meta"]["empty"] = "".into());
        assert!(added.changed.is_none() && added.additions.is_some() && !added.may_be_defaults);
    }
}
