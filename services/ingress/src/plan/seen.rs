//! The planner's input.

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::{Marks, OwnedEntry};
use pillion_consul_config::{Address, EntryId, ImpliedTenancy};
use pillion_runtime::Goal;
use pillion_schemas::{Fault, Stamp};

use super::Surroundings;
use crate::change::Change;
use crate::declaration::Declaration;
use crate::history::History;
use crate::order::Wish;
use crate::store::StoredState;

/// All that the planner knows about one resource.
pub(crate) struct Seen {
    /// The wanted entry has its secrets in it.
    pub(crate) goal: Goal<Declaration>,
    pub(crate) marks: Marks,
    pub(crate) implied: ImpliedTenancy,
    pub(crate) stored: StoredState,
    /// The entries that are the resource's own though the store has lost them.
    pub(crate) reclaimed: Vec<OwnedEntry>,
    /// The entry under the spec's name.
    pub(crate) current: Option<ConfigEntry>,
    /// Whether the resource that this entry's marks name still declares it.
    pub(crate) is_declared_twice: bool,
    /// The entries that the resource may have left behind. They may include the current one, under an old address.
    pub(crate) others: Vec<ConfigEntry>,
    /// The defaults of the services whose protocols the resource manages, or did.
    pub(crate) defaults: BTreeMap<EntryId, ConfigEntry>,
    /// Whether Consul has kept some entries of other resources from the token.
    pub(crate) is_partial: bool,
    pub(crate) surroundings: Surroundings,
    pub(crate) turn: Turn,
    pub(crate) history: History,
    /// The newest message that NATS is known to have lost, if the startup scan found no entry of this resource.
    pub(crate) possible_deletion: Option<Stamp>,
    pub(crate) pacing: Pacing,
}

/// What the order across resources lets this one do.
pub(crate) enum Turn {
    /// It may bring these entries to their targets. One of them `opens` if it lets someone in who is kept out now.
    Go {
        entries: Vec<EntryId>,
        opens: bool,
    },
    /// It may do nothing about the entries that the order concerns.
    Stop(Fault),
    /// One of its entries is being written by another resource, so even what was read may be about to change.
    Busy(Fault),
    /// Consul should refuse this entry, for this cause, but it has the last word.
    Try(EntryId, Fault),
    Stage(Change),
    /// A stored change has been interrupted.
    Resume,
}

impl Default for Turn {
    fn default() -> Self {
        Self::Go { entries: Vec::new(), opens: false }
    }
}

#[derive(Default)]
pub(crate) struct Pacing {
    pub(crate) is_flapping: bool,
    pub(crate) delays_repair: bool,
    /// Whether a write would have to wait for the rate limit now.
    pub(crate) is_at_limit: bool,
    /// Whether the last round has done that waiting.
    pub(crate) is_reserved: bool,
    /// Whether messages are still coming in.
    pub(crate) is_unsettled: bool,
    /// For this long, Consul's conditions have been bad for no reason that can be seen.
    pub(crate) doubted_for: std::time::Duration,
}

impl Seen {
    /// Lists the entries that were read for this resource, whoever owns them.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &ConfigEntry> {
        self.current.iter().chain(&self.others)
    }

    /// Makes the declared entry as it is to be written.
    pub(crate) fn marked(&self, declaration: &Declaration) -> ConfigEntry {
        let modify_index = self.current.as_ref().map_or(0, |entry| entry.modify_index);
        ConfigEntry { modify_index, ..self.marks.put_on(&declaration.entry) }
    }

    /// Returns the id of an entry that a step writes.
    pub(crate) fn id_of(&self, entry: &ConfigEntry) -> EntryId {
        self.implied.id(&Address::of(entry))
    }

    /// Lists all that the resource wants, now that it is known which entries it has left behind.
    pub(crate) fn wishes(&self) -> Vec<(EntryId, Wish)> {
        let mut wishes = self.goal.wanted().map(|wanted| wanted.wishes(&self.implied)).unwrap_or_default();
        wishes.extend(self.left_behind().map(|entry| (EntryId::of(entry), Wish::Deletion)));
        wishes
    }
}
