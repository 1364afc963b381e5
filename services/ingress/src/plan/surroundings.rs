//! What the other resources and entries mean for this one, apart from the order of writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use pillion_consul_config::EntryId;
use pillion_schemas::Key;

use super::Seen;
use super::conditions::{self, Judgement};
use super::protocols::{self, Disagreement};
use crate::order::{Graph, Progress, Wish};

#[derive(Default)]
pub(crate) struct Surroundings {
    /// This resource declares the same entry, and came first.
    pub(super) rival: Option<Arc<Key>>,
    /// These managed services need their protocols written.
    pub(crate) lacking: Vec<EntryId>,
    pub(crate) disagreement: Option<Disagreement>,
    /// Nothing has a use for the defaults of these services any more.
    pub(super) unneeded: Vec<EntryId>,
    /// These entries are left behind, and another resource wants them.
    pub(super) heirs: BTreeMap<EntryId, (Arc<Key>, Wish)>,
    pub(crate) judgement: Judgement,
    /// Any of the above can change when one of these entries does.
    pub(crate) awaited: Vec<EntryId>,
}

impl Surroundings {
    /// The graph must have the resource's own wishes.
    pub(crate) fn of(graph: &Graph, seen: &Seen) -> Self {
        let (key, mut found) = (&seen.goal.key, Self::default());
        for id in seen.left_behind().map(EntryId::of) {
            let wanting = graph.wishes(&id).iter().filter(|(other, wish)| **other != *key && *wish != Wish::Deletion);
            let heir = wanting.min_by_key(|(_, wish)| matches!(wish, Wish::Protocol(_))).cloned();
            found.heirs.extend(heir.map(|heir| (id, heir)));
        }
        let unneeded = seen.spare_defaults().filter(|id| !seen.is_partial && !protocols::is_needed(graph, key, id));
        found.unneeded = unneeded.cloned().collect();
        let Some(wanted) = seen.goal.wanted() else { return found };

        let id = seen.id_of(&wanted.entry);
        let is_rival = |other: &&Arc<Key>| ***other != *key && graph.progress(other) != Progress::Displaced;
        found.rival = graph.driver(&id).map(|(driver, _)| driver).filter(is_rival).cloned();
        for service in &wanted.managed {
            let service_id = seen.implied.id(&service.address);
            let is_declared = graph.wishes(&service_id).iter().any(|(_, wish)| matches!(wish, Wish::Entry(_)));
            if !is_declared && graph.lacks_protocol(&service_id, service.protocol) {
                found.lacking.push(service_id);
            }
        }
        found.disagreement = protocols::disagreement(graph, key, &id);
        found.awaited.extend(found.disagreement.iter().map(|disagreement| disagreement.entry.clone()));
        if let Some(current) = &seen.current {
            found.judgement = conditions::judge(graph, &id, current, seen.is_partial);
        }
        if found.judgement != Judgement::Working {
            found.awaited.extend(conditions::grounds(graph, &id));
        }
        found
    }
}

impl Seen {
    /// Lists the defaults that were made only for a protocol which the resource no longer manages.
    pub(crate) fn spare_defaults(&self) -> impl Iterator<Item = &EntryId> {
        let managed = self.goal.wanted().map_or(&[][..], |wanted| &wanted.managed);
        let ours = self.defaults.iter().filter(|(_, entry)| protocols::is_only_our_protocol(entry, &self.marks.owner));
        ours.map(|(id, _)| id).filter(|id| {
            !self.history.needed_defaults.contains(id)
                && !managed.iter().any(|one| self.implied.id(&one.address) == **id)
        })
    }
}
