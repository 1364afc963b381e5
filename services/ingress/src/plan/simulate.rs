//! Running the planner to its end with each operation's effect imagined, for a preview.

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::service_protocol;
use pillion_consul_config::fields::set_tenancy;
use pillion_consul_config::{differences, entry_id};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, IngressSpec};

use super::{Operation, Seen, operations};
use crate::gateway::protocols_for;
use crate::preview::{Action, Preview, Write};

const MOST_ROUNDS: usize = 16;

pub(crate) fn simulate(spec: Option<&IngressSpec>, seen: &mut Seen) -> Preview {
    let mut writes = Vec::new();
    for _ in 0..MOST_ROUNDS {
        match operations(spec, seen) {
            Ok(next) if !next.is_empty() => writes.extend(next.into_iter().filter_map(|next| imagine(seen, next))),
            ended => return Preview { writes, obstacle: ended.err() },
        }
    }
    Preview { writes, obstacle: None }
}

pub(super) fn imagine(seen: &mut Seen, operation: Operation) -> Option<Write> {
    let (mut entry, is_deleted) = match operation {
        Operation::Check(_) | Operation::SaveRollback(_) => return None,
        Operation::OfferProtocol(entry) if is_blocked(seen, &entry) => {
            seen.refusals.blocked_services.insert(seen.id_of(&entry));
            return None;
        }
        Operation::Delete(entry) => (entry, true),
        Operation::TakeOff(entry) => {
            // The peers take the services off at the same time.
            seen.nearby.gateways.clear();
            (entry, false)
        }
        Operation::Write(entry) | Operation::PutBack(entry) => (entry, false),
        Operation::OfferProtocol(entry) | Operation::SetProtocol(entry) => (entry, false),
    };
    // Consul Enterprise fills these in.
    let tenancy = Tenancy::of(&entry.fields).or(&seen.implied.chosen);
    set_tenancy(&mut entry.fields, &tenancy);
    let id = entry_id(&entry);
    if entry.kind == ENTRY_KIND {
        seen.nearby.gateways.retain(|gateway| entry_id(gateway) != id);
        seen.others.retain(|gateway| entry_id(gateway) != id);
    }
    let before = match (entry.kind == ENTRY_KIND, is_deleted) {
        (true, true) => None,
        (true, false) => seen.current.replace(entry.clone()),
        (false, true) => seen.defaults.remove(&id),
        (false, false) => seen.defaults.insert(id, entry.clone()),
    };
    let (action, fields) = match before {
        _ if is_deleted => (Action::Delete, Vec::new()),
        Some(before) => (Action::Update, differences(Some(&before), &entry)),
        None => (Action::Create, differences(None, &entry)),
    };
    let Tenancy { namespace, partition } = entry.tenancy;
    Some(Write { action, kind: entry.kind, name: entry.name, namespace, partition, fields })
}

/// A tcp listener lets a service change under it, unless the service has a router, splitter or resolver.
fn is_blocked(seen: &Seen, defaults: &ConfigEntry) -> bool {
    let (service, wanted) = (seen.id_of(defaults), service_protocol(Some(defaults), None));
    let mut protocols = seen.nearby.gateways.iter().flat_map(|gateway| protocols_for(gateway, &service));
    protocols.any(|protocol| protocol != "tcp" && protocol != wanted)
}
