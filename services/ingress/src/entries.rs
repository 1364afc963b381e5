//! Consul's entries, as far as the planner reads and makes them. No I/O.

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Entry, IngressSpec, Protocol};
use pillion_schemas::kinds::{Tenancy, field};
use pillion_schemas::{Key, Segment};
use serde_json::{Map, Value, json};

use crate::address::{Address, Fallback, qualified, set_tenancy};
use crate::marks::OWNER;

pub(crate) const DEFAULTS: &str = "service-defaults";
pub(crate) const PROXY_DEFAULTS: &str = "proxy-defaults";

/// The gateway's entry as it is to be written over `current`, but for its marks.
pub(crate) fn gateway(
    key: &Key,
    spec: &IngressSpec,
    entry: Entry,
    fallback: &Fallback,
    current: Option<&ConfigEntry>,
) -> ConfigEntry {
    let Entry { meta, listeners, rest: mut fields, .. } = entry;
    // Left in by whoever saved `consul config read`.
    fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    fields.insert("Listeners".into(), json!(listeners));
    let Address { tenancy, name } = fallback.gateway(key, spec);
    // Before 1.11, Consul ignores a partition in the query. In the entry, it is refused.
    set_tenancy(&mut fields, &tenancy);
    let (modify_index, create_index) = current.map_or((0, 0), |entry| (entry.modify_index, entry.create_index));
    ConfigEntry { kind: ENTRY_KIND.into(), name, meta: Some(meta), modify_index, create_index, tenancy, fields }
}

pub(crate) fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

/// The id of a service that `entry` names. It is beside the entry unless it says otherwise.
pub(crate) fn service_id(entry: &ConfigEntry, service: &Value) -> Option<String> {
    let tenancy = Tenancy::of(service.as_object()?).or(&Tenancy::of(&entry.fields));
    Some(qualified(&tenancy, service["Name"].as_str()?))
}

/// The id of each service that the gateway names, with its listener's protocol. Anyone may have written the entry, so
/// it is read loosely.
pub(crate) fn routes(gateway: &ConfigEntry) -> impl Iterator<Item = (String, &str)> {
    items(gateway.fields.get("Listeners")).flat_map(move |listener| {
        let protocol = named(listener.get("Protocol")).unwrap_or("tcp");
        items(listener.get("Services")).filter_map(move |route| Some((service_id(gateway, route)?, protocol)))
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
    owner: &Segment,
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
pub(crate) fn is_only_our_protocol(entry: &ConfigEntry, owner: &Segment) -> bool {
    let has_only = |name: &String| matches!(name.as_str(), "Protocol" | "Namespace" | "Partition");
    entry.meta(OWNER) == Some(owner.as_str())
        && entry.meta.iter().flatten().count() == 1
        && crate::compare::pruned(&entry.fields).keys().all(has_only)
}
