//! `manage_protocols`: the service-defaults that an `ingress` writes for its listeners, and shares with others.

use std::sync::Arc;

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::fields::set_tenancy;
use pillion_consul_config::marks::OWNER;
use pillion_consul_config::{Address, EntryId, essentials, respell};
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::{Fault, Key, Reason, Segment};

use crate::order::facts::TCP;
use crate::order::{Facts, Graph, View, Wish};

/// Makes the defaults with this protocol, to be written over `current`. Only an entry that pillion creates is marked,
/// and only such a one is ever deleted.
pub(crate) fn defaults_with(
    address: &Address,
    protocol: &str,
    owner: &Segment,
    current: Option<ConfigEntry>,
) -> ConfigEntry {
    let mut entry = current.unwrap_or_else(|| ConfigEntry {
        kind: SERVICE_DEFAULTS.into(),
        name: address.name.clone(),
        meta: Some([(OWNER.into(), owner.to_string())].into()),
        tenancy: address.tenancy.clone(),
        ..ConfigEntry::default()
    });
    entry.fields = respell(SERVICE_DEFAULTS, entry.fields);
    set_tenancy(&mut entry.fields, &address.tenancy);
    entry.fields.insert("Protocol".into(), protocol.into());
    entry
}

/// Tells whether `owner` created these defaults, and nobody has added anything since.
pub(crate) fn is_only_our_protocol(defaults: &ConfigEntry, owner: &Segment) -> bool {
    defaults.meta(OWNER) == Some(owner.as_str())
        && defaults.meta.iter().flatten().count() == 1
        && essentials(defaults).keys().all(|name| matches!(name.as_str(), "Protocol" | "Namespace" | "Partition"))
}

/// Someone else wants another protocol for a service of this gateway's.
pub(crate) struct Disagreement {
    pub(crate) fault: Fault,
    /// It ends when this entry or its declaration changes.
    pub(crate) entry: EntryId,
    pub(crate) resource: Option<Arc<Key>>,
}

/// Finds a disagreement that involves a managed protocol. Any other is Consul's to refuse.
pub(super) fn disagreement(graph: &Graph, key: &Key, gateway: &EntryId) -> Option<Disagreement> {
    let own = graph.wishes(gateway).iter().find(|(resource, _)| **resource == *key);
    let Some((_, Wish::Entry(facts))) = own else { return None };
    let Facts::Ingress(routes) = &**facts else { return None };
    routes.iter().find_map(|(service, ours)| {
        let with = |entry: &EntryId, resource: &Arc<Key>, theirs: &str| {
            let (name, Key { kind, name: other, .. }) = (service.quoted(), &**resource);
            let problem = format!("this wants {ours} for {name}, and the {kind} `{other}` wants {theirs}");
            let hint = "A service has one protocol: give it the same one in both";
            let fault = Fault::awaited(Reason::ProtocolMismatch, problem).with_hint(hint);
            Disagreement { fault, entry: entry.clone(), resource: Some(resource.clone()) }
        };
        let manages = graph.entries_of(key).contains(service);
        for (resource, wish) in graph.wishes(service) {
            let theirs = match wish {
                Wish::Protocol(theirs) => theirs.to_string(),
                Wish::Entry(facts) if manages => Facts::defaults(Some(facts.clone()))?.protocol.unwrap_or(TCP.into()),
                _ => continue,
            };
            if theirs != *ours {
                return Some(with(service, resource, &theirs));
            }
        }
        graph.users(service).filter(|other| manages && *other != gateway).find_map(|other| {
            let facts = graph.target(other)?;
            let Facts::Ingress(routes) = &*facts else { return None };
            let (_, theirs) = routes.iter().find(|(named, theirs)| named == service && theirs != ours)?;
            match graph.driver(other) {
                Some((resource, _)) => Some(with(other, resource, theirs)),
                None => graph.is_pending(service).then(|| foreign(service, ours, other, theirs)),
            }
        })
    })
}

fn foreign(service: &EntryId, ours: &str, gateway: &EntryId, theirs: &str) -> Disagreement {
    let (name, other) = (service.quoted(), gateway.quoted());
    let problem = format!("{name} cannot become {ours} while the gateway {other} has it behind {theirs}");
    let hint = format!("Take {name} off {other}, or declare that gateway with the same protocol");
    let fault = Fault::stalled(Reason::ProtocolMismatch, problem).with_hint(hint);
    Disagreement { fault, entry: gateway.clone(), resource: None }
}

/// Tells whether any entry or any spec has a use for the service's defaults, once `key` has had its way.
pub(super) fn is_needed(graph: &Graph, key: &Key, service: &EntryId) -> bool {
    let protocol = Facts::defaults(graph.current(service)).and_then(|defaults| defaults.protocol);
    let wildcard = service.beside(EntryKind::ServiceDefaults, "*");
    let uses = |id: &EntryId, facts: &Facts| match facts {
        Facts::Routing(_) if id.service() == *service => true,
        Facts::Intentions(intentions) => intentions.first_http_source().is_some(),
        Facts::Ingress(routes)
            if routes.iter().any(|(named, its)| *named == wildcard && Some(its) == protocol.as_ref()) =>
        {
            true
        }
        _ => facts.links().contains(&service),
    };
    let named_after = [EntryKind::Router, EntryKind::Splitter, EntryKind::Intentions].map(|kind| service.of_kind(kind));
    let mut candidates = graph.users(service).chain(graph.users(&wildcard)).chain(&named_after);
    !graph.wishes(service).is_empty()
        || candidates.any(|id| {
            let now = (!graph.entries_of(key).contains(id)).then(|| View::current(graph));
            now.into_iter().chain([View::target(graph)]).filter_map(|view| view.get(id)).any(|facts| uses(id, &facts))
        })
}
