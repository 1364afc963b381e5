//! What has to change in Consul for one resource, whatever the order across resources allows now.

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::{Marks, MessageMark, OWNER, resource_mark};
use pillion_consul_config::{Address, EntryId};
use pillion_schemas::{Fault, Stamp};

use super::protocols::defaults_with;
use super::{Operation, Seen};
use crate::declaration::Declaration;
use crate::order::Wish;

/// Each list is begun only once those before it are empty, so nothing old goes before the new has been seen.
#[derive(Default)]
pub(crate) struct Needs {
    /// These are the protocols, and then the declared entry.
    pub(super) writes: Vec<Operation>,
    pub(super) handovers: Vec<Operation>,
    pub(super) deletions: Vec<Operation>,
    pub(super) unneeded_defaults: Vec<Operation>,
}

impl Needs {
    pub(crate) fn of(seen: &Seen) -> Result<Self, Fault> {
        let writes = seen.goal.wanted().map_or(Ok(Vec::new()), |wanted| writes(wanted, seen))?;
        let (handovers, deletions) =
            seen.left_behind().map(|entry| removal(entry, seen)).partition(|one| !one.is_deletion());
        let unneeded = seen.surroundings.unneeded.iter().filter_map(|service| seen.defaults.get(service));
        let unneeded_defaults = unneeded.cloned().map(Operation::DeleteDefaults).collect();
        Ok(Self { writes, handovers, deletions, unneeded_defaults })
    }

    /// Gives the operations to go on with, and tells whether the order across resources concerns them.
    pub(super) fn next(&self) -> (&[Operation], bool) {
        let lists =
            [(&self.writes, true), (&self.handovers, false), (&self.deletions, true), (&self.unneeded_defaults, false)];
        lists
            .into_iter()
            .find(|(list, _)| !list.is_empty())
            .map_or((&[], false), |(list, is_ordered)| (list, is_ordered))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.next().0.is_empty()
    }

    /// Lists the entries that the order has to be asked about.
    pub(crate) fn ordered(&self, seen: &Seen) -> Vec<EntryId> {
        let (operations, is_ordered) = self.next();
        operations.iter().filter(|_| is_ordered).map(|operation| seen.id_of_operation(operation)).collect()
    }
}

impl Seen {
    pub(crate) fn id_of_operation(&self, operation: &Operation) -> EntryId {
        if operation.is_deletion() { EntryId::of(operation.entry()) } else { self.id_of(operation.entry()) }
    }
}

fn writes(wanted: &Declaration, seen: &Seen) -> Result<Vec<Operation>, Fault> {
    seen.check_entitled(wanted)?;
    let (owner, mut writes) = (&seen.marks.owner, Vec::new());
    for service in &wanted.managed {
        let id = seen.implied.id(&service.address);
        if !seen.surroundings.lacking.contains(&id) {
            continue;
        }
        let current = seen.defaults.get(&id);
        let is_foreign = |entry: &&ConfigEntry| entry.meta(OWNER).is_some_and(|other| other != owner.as_str());
        if let Some(foreign) = current.filter(is_foreign).filter(|_| !wanted.adopt) {
            return Err(seen.not_ours(foreign));
        }
        let protocol = service.protocol.to_string();
        writes.push(Operation::SetProtocol(defaults_with(&service.address, &protocol, owner, current.cloned())));
    }
    if let Some(disagreement) = seen.surroundings.disagreement.as_ref().filter(|_| !writes.is_empty()) {
        return Err(disagreement.fault.clone());
    }
    let entry = seen.marked(wanted);
    writes.extend((!seen.is_written(&entry)).then_some(Operation::Write(entry)));
    Ok(writes)
}

fn removal(entry: &ConfigEntry, seen: &Seen) -> Operation {
    match seen.surroundings.heirs.get(&EntryId::of(entry)) {
        None => Operation::Delete(entry.clone()),
        Some((_, Wish::Protocol(wanted))) => {
            let protocol = entry.fields.get("Protocol").and_then(|own| own.as_str()).filter(|own| !own.is_empty());
            let protocol = protocol.map_or_else(|| wanted.to_string(), Into::into);
            let bare = defaults_with(&Address::of(entry), &protocol, &seen.marks.owner, None);
            Operation::HandOver(ConfigEntry { modify_index: entry.modify_index, ..bare })
        }
        Some((heir, _)) => {
            let message = MessageMark { stamp: Stamp::default(), ..seen.marks.message };
            Operation::HandOver(Marks { resource: resource_mark(heir), message, ..seen.marks.clone() }.put_on(entry))
        }
    }
}
