//! Which gateways are a resource's own, and what their marks show.

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::{self, MessageMark, OWNER, OwnedEntry};
use pillion_consul_config::{entry_id, is_same};
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::ingress::IngressSpec;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Stamp};

use super::Seen;
use crate::gateway::routes_to;

impl Seen {
    pub(super) fn is_ours(&self, entry: &ConfigEntry) -> bool {
        self.marks.owns(entry, &self.stored.owned) || self.marks.owns(entry, &self.reclaimed)
    }

    /// Returns what the store should have for the resource.
    pub(crate) fn owned_entries(&self) -> Vec<OwnedEntry> {
        self.entries().filter(|entry| self.is_ours(entry)).map(OwnedEntry::of).collect()
    }

    /// Finds the gateways that have the resource's marks, and are its own though the store has lost them.
    ///
    /// `reported` gives the `ModifyIndex` in the resource's status.
    pub(crate) fn reclaim(&self, goal: &Goal<IngressSpec>, reported: impl Fn() -> Option<u64>) -> Vec<OwnedEntry> {
        let is_as_declared =
            |entry| goal.last_spec().is_some_and(|spec| is_same(entry, &self.gateway(spec, spec.entry.clone())));
        let unproven = self.entries().filter(|entry| self.marks.are_on(entry) && !self.is_ours(entry));
        // A tombstone that has no record has only the marks to go by.
        let ours = unproven.filter(|entry| {
            matches!(goal.want, Want::Gone(None)) || is_as_declared(entry) || reported() == Some(entry.modify_index)
        });
        ours.map(OwnedEntry::of).collect()
    }

    /// Finds a mark of a message that is newer than the record. Acting on the record would undo what that message did.
    pub(crate) fn newer_message(&self) -> Option<Stamp> {
        let MessageMark { stream, stamp } = self.marks.message;
        let marked = self.entries().filter(|entry| self.is_ours(entry)).filter_map(MessageMark::of);
        marked.filter(|mark| mark.stream == stream).map(MessageMark::boundary).find(|shown| stamp.precedes(*shown))
    }

    /// Lists the gateways that the resource no longer wants. Only Consul's answer tells whether an old address is one.
    pub(super) fn left_behind(&self) -> impl Iterator<Item = &ConfigEntry> {
        let is_current = |entry: &ConfigEntry| {
            self.current.iter().any(|current| entry_id(current) == entry_id(entry) || OwnedEntry::of(current).is(entry))
        };
        self.others.iter().filter(move |entry| self.is_ours(entry) && !is_current(entry))
    }

    /// Gives an orphan's entries without the marks. Defaults that another resource manages keep theirs.
    pub(crate) fn orphaned_entries(&self) -> Vec<ConfigEntry> {
        let is_marked = |entry: &&ConfigEntry| entry.meta(OWNER) == Some(self.marks.owner.as_str());
        let gateways: Vec<_> = self.others.iter().filter(|entry| self.is_ours(entry)).filter(is_marked).collect();
        let is_its_alone = |service: &str| {
            gateways.iter().any(|gateway| routes_to(gateway, service))
                && !self.peers_on(service).iter().any(|peer| peer.manages_protocols)
        };
        let defaults = self.defaults.iter().filter(|(service, _)| is_its_alone(service)).map(|(_, entry)| entry);
        // The gateways go last, since they tell which defaults are meant.
        defaults.filter(is_marked).chain(gateways.iter().copied()).map(marks::unmarked).collect()
    }

    pub(super) fn not_ours(&self, entry: &ConfigEntry) -> Fault {
        let is_of_another_stream = MessageMark::of(entry).is_some_and(|mark| mark.stream != self.marks.message.stream);
        let (reason, whose) = match (entry.meta(OWNER), marks::resource_of(entry, &self.marks.owner)) {
            (_, Some(resource)) if !self.marks.are_on(entry) && (self.is_declared_twice || !is_of_another_stream) => {
                (Reason::Conflict, format!("belongs to the ingress {}", quote(resource)))
            }
            (Some(owner), Some(_)) => (
                Reason::NotOwned,
                format!("was written by another installation called {}, or before NATS lost its data", quote(owner)),
            ),
            (Some(owner), None) => (Reason::NotOwned, format!("belongs to the installation {}", quote(owner))),
            (None, _) => (Reason::NotOwned, "was not written by pillion".into()),
        };
        let fix = if self.is_declared_twice { Reason::Conflict } else { Reason::NotOwned }.fix();
        Fault::stalled(reason, format!("the {} entry {}{} {whose}", entry.kind, quote(&entry.name), entry.tenancy))
            .with_hint(fix)
    }
}
