//! Consul's entries, as far as the planner reads and makes them. No I/O.

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Entry, IngressSpec, Protocol};
use pillion_schemas::kinds::{Tenancy, field};
use pillion_schemas::{Key, Token};
use serde_json::{Map, Value, json};

use crate::address::{Address, Fallback, qualified, set_tenancy};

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
    fallback: &Fallback,
    current: Option<&ConfigEntry>,
) -> ConfigEntry {
    let Entry { mut meta, listeners, rest: mut fields, .. } = entry;
    meta.extend([(OWNER.into(), owner.to_string()), (RESOURCE.into(), key.name.to_string())]);
    // Left in by whoever saved `consul config read`.
    fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    fields.insert("Listeners".into(), json!(listeners));
    let Address { tenancy, name } = fallback.gateway(key, spec);
    // Before 1.11, Consul ignores a partition in the query. In the entry, it is refused.
    set_tenancy(&mut fields, &tenancy);
    let (modify_index, create_index) = current.map_or((0, 0), |entry| (entry.modify_index, entry.create_index));
    ConfigEntry { kind: ENTRY_KIND.into(), name, meta: Some(meta), modify_index, create_index, tenancy, fields }
}

pub(crate) fn unmarked(entry: &ConfigEntry) -> ConfigEntry {
    let mut entry = entry.clone();
    entry.fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    entry.meta.iter_mut().for_each(|meta| meta.retain(|key, _| key != OWNER && key != RESOURCE));
    entry
}

/// The id of each service that the gateway names, with its listener's protocol. Anyone may have written the entry, so
/// it is read loosely.
pub(crate) fn routes(gateway: &ConfigEntry) -> impl Iterator<Item = (String, &str)> {
    fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
        list.and_then(Value::as_array).into_iter().flatten()
    }
    items(gateway.fields.get("Listeners")).flat_map(move |listener| {
        let protocol = named(listener.get("Protocol")).unwrap_or("tcp");
        items(listener.get("Services")).filter_map(move |route| {
            let tenancy = Tenancy::of(route.as_object()?).or(&Tenancy::of(&gateway.fields));
            Some((qualified(&tenancy, route["Name"].as_str()?), protocol))
        })
    })
}

/// The protocols of the listeners that name the service with this id.
pub(crate) fn protocols_for<'a>(gateway: &'a ConfigEntry, service: &str) -> impl Iterator<Item = &'a str> {
    routes(gateway).filter(move |(id, _)| id == service).map(|(_, protocol)| protocol)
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
pub(crate) fn defaults(
    service: &Address,
    protocol: Protocol,
    owner: &Token,
    current: Option<&ConfigEntry>,
) -> ConfigEntry {
    let mut entry = current.cloned().unwrap_or_else(|| ConfigEntry {
        kind: DEFAULTS.into(),
        name: service.name.clone(),
        meta: Some([(OWNER.into(), owner.to_string())].into()),
        modify_index: 0,
        create_index: 0,
        tenancy: service.tenancy.clone(),
        fields: Map::new(),
    });
    set_tenancy(&mut entry.fields, &service.tenancy);
    entry.fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    entry.fields.insert("Protocol".into(), json!(protocol));
    entry
}

/// Whether pillion made it, and nobody has added anything since.
pub(crate) fn is_only_our_protocol(entry: &ConfigEntry, owner: &Token) -> bool {
    let has_only = |name: &String| matches!(name.as_str(), "Protocol" | "Namespace" | "Partition");
    entry.meta(OWNER) == Some(owner.as_str())
        && entry.meta.iter().flatten().count() == 1
        && crate::compare::pruned(&entry.fields).keys().all(has_only)
}
