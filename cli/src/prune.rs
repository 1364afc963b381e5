//! What `--prune` deletes, and when that looks like a slip. No I/O.

use std::collections::HashSet;

use pillion_schemas::{Change, Key};

use crate::files::Resource;
use crate::fleet::{Entry, Fleet};
use crate::labels::Selector;
use crate::output::{count, words};
use crate::served::{Need, Served};

/// This many may always go, however few there are.
const FEW: usize = 3;

pub(crate) struct Prune<'a> {
    /// What has the labels and is not in the files, claims before their volumes.
    unlisted: Vec<(Key, &'a Entry)>,
    /// How many have the labels, and are not being deleted already.
    selected: usize,
    /// What is in the files, and has not been taken up by any service.
    newcomers: Vec<Key>,
}

fn is_being_deleted(entry: &Entry) -> bool {
    entry.is_tombstone() && !entry.is_rewound()
}

impl<'a> Prune<'a> {
    pub(crate) fn new(resources: &[Resource], fleet: &'a Fleet, selector: &Selector) -> Self {
        let declared: HashSet<_> = resources.iter().map(|resource| &resource.key).collect();
        let mut unlisted = fleet.in_order();
        unlisted.retain(|(_, entry)| !entry.is_over() && selector.matches(&entry.labels()));
        let selected = unlisted.iter().filter(|(_, entry)| !is_being_deleted(entry)).count();
        unlisted.retain(|(key, _)| !declared.contains(key));
        unlisted.reverse();
        let is_new = |resource: &&Resource| {
            matches!(resource.desired.change, Change::Apply(()))
                && fleet.get(&resource.key).is_none_or(|entry| entry.report.is_none() || entry.is_over())
        };
        Self { unlisted, selected, newcomers: resources.iter().filter(is_new).map(|new| new.key.clone()).collect() }
    }

    fn doomed(&self) -> impl Iterator<Item = &(Key, &'a Entry)> {
        self.unlisted.iter().filter(|(_, entry)| !is_being_deleted(entry))
    }

    /// The services that the other methods look for.
    pub(crate) fn needs(&self) -> Vec<Need> {
        let unanswered = self.unlisted.iter().filter(|(_, entry)| entry.report.is_none()).map(|(key, _)| key);
        let newcomers = self.doomed().next().map(|_| &self.newcomers).into_iter().flatten();
        unanswered.chain(newcomers).map(|key| Need::new(key.clone(), None)).collect()
    }

    /// Why nothing may be sent.
    pub(crate) fn refusal(&self, served: &Served, most: Option<usize>) -> Option<String> {
        let (doomed, (first, _)) = (self.doomed().count(), self.doomed().next()?);
        if doomed > most.unwrap_or(FEW.max(self.selected / 3)) {
            return Some(format!(
                "this would prune {doomed} of {}, starting with {}; see them with `pillion diff`, and if that is meant, add --max-prune {doomed}",
                count(self.selected, "selected resource"),
                words(first)
            ));
        }
        let (live, _) = self.doomed().find(|(key, entry)| !is_stray(key, entry, served))?;
        let lack = |key: &Key| served.lack(&Need::new(key.clone(), None));
        let (new, (cause, fix)) = self.newcomers.iter().find_map(|key| Some((key, lack(key)?)))?;
        Some(format!(
            "this would prune {} while {} cannot take effect: {cause}; {fix}, or apply without --prune",
            words(live),
            words(new)
        ))
    }

    /// An unfinished tombstone is included as stored, so that a second run still waits for it.
    pub(crate) fn tombstones(self, served: &Served) -> Vec<Resource> {
        let tombstone = |(key, entry): (Key, &Entry)| {
            let stored = entry.itself().filter(|_| is_being_deleted(entry));
            let change = stored.as_ref().and(entry.change()).unwrap_or(Change::Delete);
            match stored {
                _ if is_stray(&key, entry, served) => Resource::withdrawal(key, change, entry),
                Some(over) => Resource { over, ..Resource::ending(key, change, Some(entry)) },
                None => Resource::ending(key, change, Some(entry)),
            }
        };
        self.unlisted.into_iter().map(tombstone).collect()
    }
}

/// No service has ever answered it, and none is there that would finish its tombstone.
fn is_stray(key: &Key, entry: &Entry, served: &Served) -> bool {
    entry.report.is_none() && served.lack(&Need::new(key.clone(), None)).is_some()
}
