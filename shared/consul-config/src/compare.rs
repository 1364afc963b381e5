//! Whether a stored entry says what a wanted one does, allowing for spelling and for what Consul fills in.

use pillion_consul::ConfigEntry;
use pillion_schemas::digest;
use pillion_schemas::kinds::Tenancy;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::address::DEFAULT_TENANCY;
use crate::fields::{Fields, path_to};
use crate::marks::compared_meta;
use crate::shape::{Form, normalize};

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

/// A zero in a field that pillion does not know is a difference only if it is wanted, since Consul fills in many.
pub fn differences(stored: Option<&ConfigEntry>, wanted: &ConfigEntry) -> Vec<Difference> {
    // An entry that names no namespace or partition is written where the stored one was read.
    let stored_in = stored.map(|entry| Tenancy::of(&entry.fields)).unwrap_or_default();
    let implied = stored_in.or(&Tenancy::new(Some(DEFAULT_TENANCY), Some(DEFAULT_TENANCY)));
    let stored = |form| stored.map_or(Value::Null, |entry| compared(entry, &implied, form));
    let (significant, wanted) = (stored(Form::Sorted), compared(wanted, &implied, Form::SortedWithUnknownZeros));
    let mut all = Vec::new();
    if significant != wanted {
        add_differences("", [&stored(Form::SortedWithUnknownZeros), &significant], &wanted, &mut all);
    }
    all
}

/// Gives the fields that say something, in Consul's spelling.
pub fn essentials(entry: &ConfigEntry) -> Fields {
    normalize(&entry.kind, &entry.fields, &Tenancy::default(), Form::Readable)
}

/// Gives a digest of all that is compared.
pub fn fingerprint(entry: &ConfigEntry) -> u64 {
    digest(compared(entry, &Tenancy::default(), Form::SortedWithUnknownZeros).to_string().as_bytes())
}

fn compared(entry: &ConfigEntry, implied: &Tenancy, form: Form) -> Value {
    let mut fields = normalize(&entry.kind, &entry.fields, implied, form);
    fields.insert("Name".into(), json!(entry.name));
    let meta = compared_meta(entry);
    fields.extend((!meta.is_empty()).then(|| ("Meta".into(), json!(meta))));
    fields.into()
}

/// `stored` is the stored value with the zeros of unknown fields, and without them.
fn add_differences(path: &str, stored: [&Value; 2], wanted: &Value, all: &mut Vec<Difference>) {
    let before = if wanted.is_null() { stored[1] } else { stored[0] };
    if before == wanted {
        return;
    }
    let sides = [wanted, before].into_iter().filter(|side| !side.is_null());
    // An empty block beside none has no fields to show the difference.
    let is_empty = |side: &Value| *side == json!({}) || *side == json!([]);
    let has_parts = !sides.clone().all(is_empty);
    if has_parts && sides.clone().all(Value::is_object) {
        let mut keys = Vec::from_iter(sides.filter_map(Value::as_object).flat_map(Fields::keys));
        keys.sort();
        keys.dedup();
        for key in keys {
            add_differences(&path_to(path, key), stored.map(|side| &side[key]), &wanted[key], all);
        }
    } else if has_parts && sides.clone().all(Value::is_array) {
        for at in 0..sides.filter_map(Value::as_array).map(Vec::len).max().unwrap_or(0) {
            add_differences(&format!("{path}[{at}]"), stored.map(|side| &side[at]), &wanted[at], all);
        }
    } else {
        all.push(Difference { path: path.into(), before: before.clone(), after: wanted.clone() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths_in(kind: &str, stored: Value, wanted: Value) -> Vec<String> {
        let [stored, wanted] = [stored, wanted].map(|mut entry| {
            (entry["Kind"], entry["Name"]) = (kind.into(), "edge".into());
            serde_json::from_value::<ConfigEntry>(entry).unwrap()
        });
        differences(Some(&stored), &wanted).into_iter().map(|difference| difference.path).collect()
    }

    fn paths(stored: Value, wanted: Value) -> Vec<String> {
        paths_in("ingress-gateway", stored, wanted)
    }

    fn service(service: Value) -> Value {
        json!({"Listeners": [{"Services": [service]}]})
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
        let mut stored = service(json!({"Namespace": "shop", "Partition": "eu"}));
        (stored["Namespace"], stored["Partition"]) = ("shop".into(), "eu".into());
        assert_eq!(paths(stored.clone(), service(json!({}))), [""; 0]);
        assert_eq!(paths(stored.clone(), service(json!({"namespace": "Shop"}))), [""; 0]);
        assert_eq!(paths(stored, service(json!({"Namespace": "default"}))), ["Listeners[0].Services[0].Namespace"]);
    }

    #[test]
    fn users_own_words_order_and_a_zero_that_means_something_are_differences() {
        let inside = |stored, wanted| {
            let paths = paths(service(stored), service(wanted));
            Vec::from_iter(paths.iter().map(|path| path.replace("Listeners[0].Services[0].", "")))
        };
        let headers = |name: &str| json!({"RequestHeaders": {"Add": {name: ""}}});
        assert_eq!(inside(headers("x_id"), headers("xid")), ["RequestHeaders.Add.x_id", "RequestHeaders.Add.xid"]);
        assert_eq!(inside(json!({"Hosts": ["a", "0"]}), json!({"Hosts": ["0", "a"]})), ["Hosts[0]", "Hosts[1]"]);
        let check = |fields| json!({"PassiveHealthCheck": fields});
        let never = check(json!({"EnforcingConsecutive5xx": 0}));
        assert_eq!(inside(check(json!({})), never.clone()), ["PassiveHealthCheck.EnforcingConsecutive5xx"]);
        assert_eq!(inside(never, check(json!({"interval": "0ms", "enforcing_consecutive_5xx": "0"}))), [""; 0]);
        assert_eq!(inside(check(json!({})), json!({})), ["PassiveHealthCheck"]);
        assert_eq!(paths(json!({"TLS": {"Enabled": true}}), json!({})), ["TLS.Enabled"]);
    }

    #[test]
    fn a_zero_in_an_unknown_field_counts_only_if_it_is_wanted() {
        let zero = json!({"Newer": {"On": false}});
        assert_eq!(paths(zero.clone(), json!({})), [""; 0]);
        assert_eq!(paths(zero.clone(), zero.clone()), [""; 0]);
        assert_eq!(paths(json!({}), zero), ["Newer.On"]);
        assert_eq!(paths(json!({"Newer": {"On": true}}), json!({})), ["Newer.On"]);
    }

    #[test]
    fn what_consul_rounds_sorts_and_fills_in_for_each_kind_is_no_difference() {
        let web = |method| json!({"Name": "web", "Permissions": [{"Action": "allow", "HTTP": {"Methods": [method]}}]});
        let all = json!({"Name": "*", "Action": "deny", "Precedence": 8, "Type": "consul"});
        let filled = json!({"Matches": [{"Path": {"Match": "prefix", "Value": "/"}}], "Services": [{"Weight": 1}]});
        for (kind, stored, wanted) in [
            ("service-splitter", json!({"Splits": [{"Weight": 66.67}]}), json!({"splits": {"weight": 66.666}})),
            ("service-resolver", json!({"ConnectTimeout": "1m30s"}), json!({"connect_timeout": "90s"})),
            ("jwt-provider", json!({"ClockSkewSeconds": 30}), json!({})),
            ("proxy-defaults", json!({"Config": {"a": "b", "n": 1}}), json!({"config": {"a": ["b"], "n": 1.0}})),
            (
                "http-route",
                json!({"Rules": [filled], "Status": {}}),
                json!({"Rules": {"Matches": [{}], "Services": [{}]}}),
            ),
            (
                "service-intentions",
                json!({"Sources": [web("GET"), all]}),
                json!({"Sources": [{"Name": "*", "Action": "deny"}, web("get")]}),
            ),
        ] {
            assert_eq!(paths_in(kind, stored, wanted), [""; 0], "{kind}");
        }
        let subsets = |subsets| json!({"Subsets": subsets});
        assert_eq!(paths_in("service-resolver", subsets(json!({})), subsets(json!({"v1": {}}))), ["Subsets.v1"]);
        assert_eq!(paths_in("proxy-defaults", json!({"Config": {"a": 0}}), json!({})), ["Config.a"]);
    }

    #[test]
    fn a_long_key_is_not_repeated_whole_for_each_value_below_it() {
        let paths = paths(json!({}), json!({"é".repeat(100_000): {"a": [1, 2]}}));
        assert_eq!(paths, [0, 1].map(|at| format!("{}...[{at}]", "é".repeat(256))));
    }
}
