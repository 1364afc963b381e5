//! Which entries are a resource's own, and what their marks show.

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::marks::{self, Echo, MessageMark, OWNER, OwnedEntry};
use pillion_consul_config::{EntryId, fingerprint, is_same};
use pillion_runtime::Want;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, Stamp};

use super::Seen;
use crate::declaration::Declaration;
use crate::order::Facts;

impl Seen {
    pub(super) fn is_ours(&self, entry: &ConfigEntry) -> bool {
        self.marks.owns(entry, &self.stored.owned) || self.marks.owns(entry, &self.reclaimed)
    }

    /// Fails unless the resource may write the entry that it declares.
    pub(super) fn check_entitled(&self, wanted: &Declaration) -> Result<(), Fault> {
        // Defaults that `manage_protocols` has made are this installation's, and no resource's.
        let is_shared = |entry: &ConfigEntry| {
            let is_marked = entry.meta(OWNER) == Some(self.marks.owner.as_str());
            entry.kind == SERVICE_DEFAULTS && is_marked && marks::resource(entry).is_none()
        };
        match (&self.current, &self.surroundings.rival) {
            (Some(entry), _) if self.is_ours(entry) => Ok(()),
            (Some(entry), _) if self.is_declared_twice || !(wanted.adopt || is_shared(entry)) => {
                Err(self.not_ours(entry))
            }
            (_, Some(rival)) => Err(Fault::stalled(Reason::Conflict, whose(&wanted.entry, &belongs_to(rival)))),
            (_, None) => Ok(()),
        }
    }

    /// Tells whether Consul has the entry as `wanted`, or as it is known to store that.
    pub(super) fn is_written(&self, wanted: &ConfigEntry) -> bool {
        let Some(current) = &self.current else { return false };
        let is_echo = |echo: Echo| echo == Echo { sent: fingerprint(wanted), stored: fingerprint(current) };
        is_same(current, wanted) || self.echo_of(current).is_some_and(is_echo)
    }

    fn echo_of(&self, entry: &ConfigEntry) -> Option<Echo> {
        self.stored.owned.iter().find(|owned| owned.is(entry))?.echo
    }

    /// Returns what the store should have for the resource.
    pub(crate) fn owned_entries(&self) -> Vec<OwnedEntry> {
        let ours = self.entries().filter(|entry| self.is_ours(entry));
        ours.map(|entry| OwnedEntry::of(entry).with_echo(self.echo_of(entry))).collect()
    }

    /// Finds the entries that have the resource's marks, and are its own though the store has lost them.
    ///
    /// `reported` gives the `ModifyIndex` in the resource's status.
    pub(crate) fn reclaim(&self, reported: impl Fn() -> Option<u64>) -> Vec<OwnedEntry> {
        let is_as_declared = |entry| self.goal.last_spec().is_some_and(|last| is_same(entry, &self.marked(last)));
        let unproven = self.entries().filter(|entry| self.marks.are_on(entry) && !self.is_ours(entry));
        // A tombstone that has no record has only the marks to go by.
        let ours = unproven.filter(|entry| {
            matches!(self.goal.want, Want::Gone(None))
                || is_as_declared(entry)
                || reported() == Some(entry.modify_index)
        });
        ours.map(OwnedEntry::of).collect()
    }

    /// Finds a mark of a message that is newer than the record. Acting on the record would undo what that message did.
    pub(crate) fn newer_message(&self) -> Option<Stamp> {
        let MessageMark { stream, stamp } = self.marks.message;
        // An entry with the resource's marks counts even if it is not on record, since `adopt` would write over it.
        let marked = self.entries().filter(|entry| self.marks.are_on(entry)).filter_map(MessageMark::of);
        // A stream that seems to begin after the record's message is an earlier one, which was made under a fast clock.
        let is_comparable = |mark: &MessageMark| !(stream..mark.stream).contains(&stamp.generation);
        marked.filter(is_comparable).map(MessageMark::boundary).find(|shown| stamp.precedes(*shown))
    }

    /// Lists the entries that the resource no longer wants. Only Consul's answer tells whether an old address is one.
    pub(super) fn left_behind(&self) -> impl Iterator<Item = &ConfigEntry> {
        let is_current = |entry: &ConfigEntry| {
            let is_it = |current| EntryId::of(current) == EntryId::of(entry) || OwnedEntry::of(current).is(entry);
            self.current.iter().any(is_it)
        };
        self.others.iter().filter(move |entry| self.is_ours(entry) && !is_current(entry))
    }

    /// Gives an orphan's entries without the marks. Defaults that another resource `wants` keep theirs.
    pub(crate) fn orphaned_entries(&self, is_wanted: impl Fn(&EntryId) -> bool) -> Vec<ConfigEntry> {
        let is_marked = |entry: &&ConfigEntry| entry.meta(OWNER) == Some(self.marks.owner.as_str());
        let own: Vec<_> = self.others.iter().filter(|entry| self.is_ours(entry)).filter(is_marked).collect();
        let is_its_alone = |service: &EntryId| {
            own.iter().any(|entry| Facts::of(&EntryId::of(entry), entry).links().contains(&service))
                && !is_wanted(service)
        };
        let defaults = self.defaults.iter().filter(|(service, _)| is_its_alone(service)).map(|(_, entry)| entry);
        // A gateway goes last, since it tells which defaults are meant.
        let defaults = defaults.filter(is_marked).filter(|entry| marks::resource(entry).is_none());
        defaults.chain(own.iter().copied()).map(marks::unmarked).collect()
    }

    pub(super) fn not_ours(&self, entry: &ConfigEntry) -> Fault {
        let is_of_another_stream = MessageMark::of(entry).is_some_and(|mark| mark.stream != self.marks.message.stream);
        let resource =
            marks::resource_of(entry, &self.marks.owner).and_then(|mark| marks::marked_key(mark, &self.goal.key.scope));
        let (reason, words) = match (entry.meta(OWNER), resource) {
            (_, Some(resource)) if !self.marks.are_on(entry) && (self.is_declared_twice || !is_of_another_stream) => {
                (Reason::Conflict, belongs_to(&resource))
            }
            (Some(owner), Some(_)) => (
                Reason::NotOwned,
                format!("was written by another installation called {}, or before NATS lost its data", quote(owner)),
            ),
            (Some(owner), None) => (Reason::NotOwned, format!("belongs to the installation {}", quote(owner))),
            (None, _) => (Reason::NotOwned, "was not written by pillion".into()),
        };
        let fix = if self.is_declared_twice { Reason::Conflict } else { Reason::NotOwned }.fix();
        Fault::stalled(reason, whose(entry, &words)).with_hint(fix)
    }
}

fn belongs_to(resource: &Key) -> String {
    format!("belongs to the {} `{}`", resource.kind, resource.name)
}

fn whose(entry: &ConfigEntry, words: &str) -> String {
    format!("the {} entry {}{} {words}", entry.kind, quote(&entry.name), entry.tenancy)
}
