//! From files and what is stored to the messages that `apply` sends. No I/O.

use anyhow::bail;
use pillion_schemas::{Change, State};
use pillion_sys::UsageError;

use crate::files::Resource;
use crate::fleet::{Entry, Fleet};
use crate::labels::Selector;
use crate::output::words;
use crate::send::Over;

/// A resource that lacked the labels could never be pruned.
pub(crate) fn check_labels(resources: &[Resource], selector: &Selector) -> Result<(), UsageError> {
    let is_stray = |resource: &&Resource| {
        matches!(resource.desired.change, Change::Apply(_)) && !selector.matches(&resource.desired.labels)
    };
    resources.iter().find(is_stray).map_or(Ok(()), |stray| {
        Err(UsageError(format!("{} lacks the labels {selector}; add them to its `labels`", words(&stray.key))))
    })
}

/// Makes each resource conditional on what is stored, or marks it as stored already.
pub(crate) fn compare(resources: &mut [Resource], fleet: &Fleet, selector: &Selector) -> anyhow::Result<()> {
    for resource in resources {
        resource.over = match fleet.get(&resource.key) {
            None => Over::Only(0),
            Some(entry) if is_stored(resource, entry) => entry.itself().unwrap_or(Over::Only(0)),
            Some(entry) => {
                let theirs = entry.labels();
                if !theirs.is_empty() && !selector.matches(&theirs) && !entry.is_over() {
                    let theirs = Selector::from(&theirs);
                    let name = words(&resource.key);
                    bail!(
                        "{name} is labelled {theirs}, so nothing was sent; rename yours, or apply it without -l to take it over"
                    );
                }
                Over::Only(entry.generation())
            }
        };
    }
    Ok(())
}

/// A message that its service refused, or takes for outdated, is judged anew only when it is sent anew.
fn is_stored(resource: &Resource, entry: &Entry) -> bool {
    let is_same = entry.message.as_ref().is_some_and(|message| *message.id.body == *resource.body.as_bytes())
        || entry.desired().is_some_and(|stored| stored.is_ok() && stored == resource.meaning());
    is_same && !entry.is_in(State::Rejected) && !entry.is_rewound()
}
