//! From a spec to the entries that it stands for, and from a stored gateway to the services behind it.

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::{SERVICE_DEFAULTS, protocol_name};
use pillion_consul_config::fields::{is_bookkeeping, items, pruned, set_tenancy};
use pillion_consul_config::marks::OWNER;
use pillion_consul_config::{Address, ImpliedTenancy, service_id};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Entry, IngressSpec, Protocol, Route};
use pillion_schemas::{Key, Segment};
use serde_json::json;

/// A service that a spec routes to.
pub(crate) struct Service {
    /// The address of its service-defaults.
    pub(crate) address: Address,
    /// The protocol of its listeners.
    pub(crate) protocol: Protocol,
}

pub(crate) fn address(key: &Key, spec: &IngressSpec, implied: &ImpliedTenancy) -> Address {
    Address { tenancy: Tenancy::of(&spec.entry.rest).or(&implied.flags), name: spec.entry_name(key).into() }
}

/// A service is in its gateway's namespace unless it names another.
pub(crate) fn service_address(spec: &IngressSpec, route: &Route, implied: &ImpliedTenancy) -> Address {
    let tenancy = Tenancy::of(&route.rest).or(&Tenancy::of(&spec.entry.rest)).or(&implied.flags);
    Address { tenancy, name: route.name.as_str().into() }
}

/// Lists the spec's services by their ids.
pub(crate) fn services(spec: Option<&IngressSpec>, implied: &ImpliedTenancy) -> BTreeMap<String, Service> {
    let Some(spec) = spec else { return BTreeMap::new() };
    let services = spec.entry.routes().map(|(listener, route)| {
        let address = service_address(spec, route, implied);
        (implied.id(&address), Service { address, protocol: listener.protocol })
    });
    services.collect()
}

/// Makes the gateway's entry, with no marks, to be written over `current`.
pub(crate) fn entry(Address { tenancy, name }: Address, entry: Entry, current: Option<&ConfigEntry>) -> ConfigEntry {
    let Entry { meta, listeners, rest: mut fields, .. } = entry;
    fields.insert("Listeners".into(), json!(listeners));
    // Before 1.11, Consul ignores a partition in the query. In the entry, it is refused.
    set_tenancy(&mut fields, &tenancy);
    let (modify_index, create_index) = current.map_or((0, 0), |entry| (entry.modify_index, entry.create_index));
    ConfigEntry { kind: ENTRY_KIND.into(), name, meta: Some(meta), modify_index, create_index, tenancy, fields }
}

/// Lists the id of each service that a stored gateway names, with its listener's protocol. Anyone may have written the
/// entry, so it is read loosely.
pub(crate) fn routes(gateway: &ConfigEntry) -> impl Iterator<Item = (String, &str)> {
    items(gateway.fields.get("Listeners")).flat_map(move |listener| {
        let protocol = protocol_name(listener.get("Protocol")).unwrap_or("tcp");
        items(listener.get("Services")).filter_map(move |route| Some((service_id(gateway, route)?, protocol)))
    })
}

/// Lists the protocols of the listeners that name the service with this id.
pub(crate) fn protocols_for<'a>(gateway: &'a ConfigEntry, service: &str) -> impl Iterator<Item = &'a str> {
    routes(gateway).filter(move |(id, _)| id == service).map(|(_, protocol)| protocol)
}

pub(crate) fn routes_to(gateway: &ConfigEntry, service: &str) -> bool {
    protocols_for(gateway, service).next().is_some()
}

/// Makes the service's defaults, to be written over `current`. Only an entry that pillion creates is marked, and only
/// such a one is ever deleted.
pub(crate) fn service_defaults(service: &Service, owner: &Segment, current: Option<&ConfigEntry>) -> ConfigEntry {
    let mut entry = current.cloned().unwrap_or_else(|| ConfigEntry {
        kind: SERVICE_DEFAULTS.into(),
        name: service.address.name.clone(),
        meta: Some([(OWNER.into(), owner.to_string())].into()),
        tenancy: service.address.tenancy.clone(),
        ..ConfigEntry::default()
    });
    set_tenancy(&mut entry.fields, &service.address.tenancy);
    entry.fields.retain(|name, _| !is_bookkeeping(name));
    entry.fields.insert("Protocol".into(), json!(service.protocol));
    entry
}

/// Tells whether `owner` created these defaults, and nobody has added anything since.
pub(crate) fn is_only_our_protocol(defaults: &ConfigEntry, owner: &Segment) -> bool {
    defaults.meta(OWNER) == Some(owner.as_str())
        && defaults.meta.iter().flatten().count() == 1
        && pruned(&defaults.fields).keys().all(|name| matches!(name.as_str(), "Protocol" | "Namespace" | "Partition"))
}
