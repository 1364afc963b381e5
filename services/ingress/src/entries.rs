//! Consul's entries, as far as the planner reads and makes them. No I/O.

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::field;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Entry, IngressSpec, Protocol};
use pillion_schemas::{Key, Token};
use serde_json::{Map, Value, json};

pub(crate) const DEFAULTS: &str = "service-defaults";
pub(crate) const PROXY_DEFAULTS: &str = "proxy-defaults";

/// Ownership is written into the entry itself, so that it outlives the bus.
pub(crate) const OWNER: &str = "pillion-owner";
pub(crate) const RESOURCE: &str = "pillion-resource";

/// The gateway's entry as it is to be written, over `current`.
pub(crate) fn gateway(
    key: &Key,
    spec: &IngressSpec,
    entry: Entry,
    owner: &Token,
    current: Option<&ConfigEntry>,
) -> ConfigEntry {
    let Entry { mut meta, listeners, rest: mut fields, .. } = entry;
    meta.extend([(OWNER.into(), owner.to_string()), (RESOURCE.into(), key.name.to_string())]);
    // Left in by whoever saved `consul config read`.
    fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    fields.insert("Listeners".into(), json!(listeners));
    let (modify_index, create_index) = current.map_or((0, 0), |entry| (entry.modify_index, entry.create_index));
    ConfigEntry {
        kind: ENTRY_KIND.into(),
        name: spec.entry_name(key).into(),
        meta: Some(meta),
        modify_index,
        create_index,
        fields,
    }
}

pub(crate) fn unmarked(entry: &ConfigEntry) -> ConfigEntry {
    let mut entry = entry.clone();
    entry.fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    entry.meta.iter_mut().for_each(|meta| meta.retain(|key, _| key != OWNER && key != RESOURCE));
    entry
}

/// The protocols of the listeners that name `service`. Read loosely, since anyone may have written the entry.
pub(crate) fn protocols_for<'a>(gateway: &'a ConfigEntry, service: &'a str) -> impl Iterator<Item = &'a str> {
    let items = |list: Option<&'a Value>| list.and_then(Value::as_array).into_iter().flatten();
    let names_it = move |route: &Value| route["Name"].as_str().is_some_and(|name| name.to_lowercase() == service);
    let listeners =
        items(gateway.fields.get("Listeners")).filter(move |listener| items(listener.get("Services")).any(names_it));
    listeners.map(|listener| named(listener.get("Protocol")).unwrap_or("tcp"))
}

fn named(protocol: Option<&Value>) -> Option<&str> {
    protocol?.as_str().filter(|name| !name.is_empty())
}

/// A service's protocol, from its own defaults or else everyone's.
pub(crate) fn protocol(defaults: Option<&ConfigEntry>, global: Option<&ConfigEntry>) -> String {
    let own = defaults.and_then(|entry| named(entry.fields.get("Protocol")));
    let shared = || named(field(global?.fields.get("Config")?.as_object()?, "protocol"));
    own.or_else(shared).unwrap_or("tcp").to_lowercase()
}

/// Only an entry that pillion makes is marked, and only such a one is ever deleted.
pub(crate) fn defaults(service: &str, protocol: Protocol, owner: &Token, current: Option<&ConfigEntry>) -> ConfigEntry {
    let mut entry = current.cloned().unwrap_or_else(|| ConfigEntry {
        kind: DEFAULTS.into(),
        name: service.into(),
        meta: Some([(OWNER.into(), owner.to_string())].into()),
        modify_index: 0,
        create_index: 0,
        fields: Map::new(),
    });
    entry.fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    entry.fields.insert("Protocol".into(), json!(protocol));
    entry
}

/// Whether pillion made it, and nobody has added anything since.
pub(crate) fn is_only_our_protocol(entry: &ConfigEntry, owner: &Token) -> bool {
    let has_only = |name: &String| name == "Protocol";
    entry.meta(OWNER) == Some(owner.as_str())
        && entry.meta.iter().flatten().count() == 1
        && crate::compare::pruned(&entry.fields).keys().all(has_only)
}
