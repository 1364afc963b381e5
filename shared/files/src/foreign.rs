//! Telling what is plainly something else, such as a CI file, a Nomad job or an ACL policy, from a broken resource.
//!
//! Anything with a sign of a resource or of a config entry is not foreign, so that a mistake in it stays an error.

use pillion_schemas::kinds::{self, field, fold_key};
use pillion_schemas::text::nearest;
use serde_json::Value;

const RESOURCE_KEYS: [&str; 5] = ["scope", "spec", "deleted", "configentries", "configentry"];
/// Beside a name, one of these shows an entry whose `Kind` is missing or misspelt.
const ENTRY_KEYS: [&str; 13] = [
    "protocol",
    "config",
    "meshgateway",
    "upstreamconfig",
    "routes",
    "splits",
    "subsets",
    "defaultsubset",
    "redirect",
    "failover",
    "sources",
    "listeners",
    "parents",
];

/// Call this only for an item that is no config entry.
pub(crate) fn is_foreign_item(value: &Value, is_in_a_list: bool) -> bool {
    let Some(fields) = value.as_object() else { return is_in_a_list };
    let has = |keys: &[&str]| keys.iter().any(|key| field(fields, key).is_some());
    if has(&["apiversion"]) {
        return !has(&["scope"]);
    }
    let is_like_ours = |kind: &Value| kind.as_str().is_none_or(|kind| !kind.contains('-') && is_like_a_kind(kind));
    let is_entry = has(&["name"]) && has(&ENTRY_KEYS);
    !has(&RESOURCE_KEYS) && !is_entry && !field(fields, "kind").is_some_and(is_like_ours)
}

/// A service's registration has a kind with a hyphen, which no kind of ours has.
fn is_like_a_kind(kind: &str) -> bool {
    let entries = kinds::entry::EntryKind::KNOWN.iter().map(|kind| kind.name());
    kind.is_empty() || nearest(kind, kinds::NAMES.into_iter().chain(entries)).is_some()
}

/// Judges a text that cannot be parsed, as a template or HCL 2 cannot, by the keys at the starts of its lines.
pub(crate) fn is_foreign_text(text: &str) -> bool {
    let keys = Vec::from_iter(text.split(['\r', '\n']).filter_map(key_of));
    let has = |wanted: &str| keys.iter().any(|(_, key)| key == wanted);
    if has("apiversion") {
        return !has("scope") && !text.contains("consul.hashicorp.com/v");
    }
    // A Nomad job may have any word deep inside it.
    let starts_with_a_block = text
        .lines()
        .find(|line| key_of(line).is_some())
        .is_some_and(|line| line.trim_end().ends_with('{') && !line.contains([':', '=']));
    let counted = keys.iter().filter(|(is_indented, _)| !(starts_with_a_block && *is_indented));
    let is_sign = |key: &str| key == "kind" || RESOURCE_KEYS.contains(&key);
    let has_sign_inside_a_line = text.to_lowercase().contains("\"kind\"") || text.contains("{kind:");
    !keys.is_empty()
        && !counted.clone().any(|(_, key)| is_sign(key))
        && (starts_with_a_block || !has_sign_inside_a_line)
}

/// Gives the word that starts a field or a block, and whether it is indented.
fn key_of(line: &str) -> Option<(bool, String)> {
    let start = line.trim_start_matches(|c: char| c.is_whitespace() || "-{[\"'".contains(c));
    let (word, rest) = start.split_at(start.find(|c: char| !c.is_alphanumeric() && c != '_' && c != '-')?);
    let rest = rest.trim_start_matches(['"', '\'']).trim_start();
    let is_key = !word.is_empty() && (rest.starts_with([':', '=', '{']) || rest.ends_with('{'));
    is_key.then(|| (line.starts_with(char::is_whitespace), fold_key(word)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_has_a_sign_of_a_resource_or_an_entry_is_not_foreign() {
        for (item, is_foreign) in [
            (json!({"name": "ci", "on": "push", "jobs": {}}), true),
            (json!({"kind": "pipeline", "steps": []}), true),
            (json!({"Kind": "connect-proxy", "Name": "web-proxy", "Port": 1}), true),
            (json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {}}), true),
            (json!({"knid": "proxy", "scope": "n1", "name": "web"}), false),
            (json!({"kind": "ingres", "name": "edge"}), false),
            (json!({"Kind": "service_defaults", "Name": "web"}), false),
            (json!({"Knd": "service-defaults", "Name": "web", "Protocol": "http"}), false),
            (json!({"config_entry": {"bootstrap": []}}), false),
            (json!("kin"), false),
        ] {
            assert_eq!(is_foreign_item(&item, false), is_foreign, "{item}");
        }
    }

    #[test]
    fn a_text_that_cannot_be_parsed_is_foreign_only_if_it_has_keys_and_none_is_ours() {
        for (text, is_foreign) in [
            ("job \"web\" {\n  kind = var.kind\n}", true),
            ("test:\n  script: !reference [a, b]", true),
            ("apiVersion: v1\nkind: Service\n{{ end }}", true),
            ("apiVersion: consul.hashicorp.com/v1alpha1\nkind: Mesh\n{{ end }}", false),
            ("TLS {\n}\nKind = \"ingress-gateway\nName = \"a\"", false),
            ("{\n  \"Kind\": \"mesh\",\n}", false),
            ("{\"name\": \"a\", \"kind\": \"ima", false),
            ("- kind: image\n\tscope: a", false),
            ("[", false),
        ] {
            assert_eq!(is_foreign_text(text), is_foreign, "{text}");
        }
    }
}
