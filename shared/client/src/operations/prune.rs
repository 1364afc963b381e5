//! What `--prune` deletes, and when that looks like a mistake. It does no I/O.

use std::collections::HashSet;

use pillion_schemas::{Change, Key};

use super::owners::owner_of;
use crate::liveness::{Dependent, Liveness, MissingService};
use crate::text::{count, words};
use crate::{Fleet, LabelSelector, Message, StoredResource};

/// This many resources may always be pruned, however few there are.
const ALWAYS_ALLOWED: usize = 3;

pub(super) struct Prune<'a> {
    /// These have the labels and are not in the files. Claims come before their volumes.
    undeclared: Vec<(Key, &'a StoredResource)>,
    /// This many have the labels, and are not being deleted already.
    selected: usize,
    /// These are in the files, and no service has taken them up yet.
    new: Vec<Key>,
}

impl<'a> Prune<'a> {
    pub(super) fn new(messages: &[Message], fleet: &'a Fleet, selector: &LabelSelector) -> Self {
        let declared: HashSet<_> = messages.iter().map(|message| &message.key).collect();
        let mut labelled = fleet.in_order();
        labelled.retain(|(_, stored)| {
            !stored.is_gone() && selector.matches(&stored.labels()) && owner_of(stored).is_none()
        });
        let selected = labelled.iter().filter(|(_, stored)| !is_being_deleted(stored)).count();
        let undeclared = labelled.into_iter().rev().filter(|(key, _)| !declared.contains(key)).collect();
        let is_new = |key: &Key| fleet.get(key).is_none_or(|stored| stored.status().is_none() || stored.is_gone());
        let specs = messages.iter().filter(|message| !message.is_tombstone());
        Self { undeclared, selected, new: specs.map(|message| message.key.clone()).filter(is_new).collect() }
    }

    fn to_delete(&self) -> impl Iterator<Item = &(Key, &'a StoredResource)> {
        self.undeclared.iter().filter(|(_, stored)| !is_being_deleted(stored))
    }

    /// Returns the resources whose services the other methods look for.
    pub(super) fn dependents(&self) -> impl Iterator<Item = Dependent> {
        let unanswered = self.undeclared.iter().filter(|(_, stored)| stored.status().is_none()).map(|(key, _)| key);
        let new = if self.to_delete().next().is_some() { &self.new[..] } else { &[] };
        unanswered.chain(new).map(|key| Dependent::new(key, None))
    }

    /// Returns why nothing may be published, if so.
    pub(super) fn refusal(&self, liveness: &Liveness, limit: Option<usize>) -> Option<String> {
        let (first, _) = self.to_delete().next()?;
        let number = self.to_delete().count();
        if number > limit.unwrap_or(ALWAYS_ALLOWED.max(self.selected / 3)) {
            return Some(format!(
                "this would prune {number} of {}, starting with {}; see them with `pillion diff`, and if that is meant, add --max-prune {number}",
                count(self.selected, "selected resource"),
                words(first)
            ));
        }
        let (live, _) = self.to_delete().find(|(key, stored)| !liveness.has_never_served(key, stored))?;
        let unserved = |key| Some((key, liveness.missing_for(&Dependent::new(key, None))?));
        let (new, MissingService { cause, fix }) = self.new.iter().find_map(unserved)?;
        let (live, new) = (words(live), words(new));
        Some(format!(
            "this would prune {live} while {new} cannot take effect: {cause}; {fix}, or apply without --prune"
        ))
    }

    /// An unfinished tombstone is included as unchanged, so that a second run still waits for it.
    pub(super) fn tombstones(self, liveness: &Liveness) -> Vec<Message> {
        let tombstone = |(key, stored): (Key, &StoredResource)| {
            let is_unfinished = is_being_deleted(stored);
            let change = stored.change().filter(|_| is_unfinished).unwrap_or(Change::Delete);
            if liveness.has_never_served(&key, stored) {
                return Message::withdrawal(stored, key, change);
            }
            let mut tombstone = Message::tombstone(Some(stored), key, change);
            if is_unfinished {
                tombstone.mark_unchanged(stored);
            }
            tombstone
        };
        self.undeclared.into_iter().map(tombstone).collect()
    }
}

fn is_being_deleted(stored: &StoredResource) -> bool {
    stored.is_tombstone() && !stored.is_rewound()
}
