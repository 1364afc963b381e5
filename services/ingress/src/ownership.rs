//! Which entries are a resource's own. No I/O.
//!
//! Two installations may have one `--owner`, so the marks alone do not settle it. An entry is ours if a message of our
//! stream wrote it, or if we have it on record.

use pillion_consul::ConfigEntry;
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::IngressSpec;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason};
use serde::{Deserialize, Serialize};

use crate::address::id;
use crate::compare::same;
use crate::marks::{self, Message, OWNER};
use crate::plan::Seen;

/// An entry that was seen to be ours. `consul config write` and Nomad drop the marks, and that is drift, not a takeover.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owned {
    /// In lower case.
    name: String,
    /// No two entries are made at one index, so this tells entries in different namespaces apart too.
    create_index: u64,
    /// The stream that its marks named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stream: Option<u64>,
    /// Only on Consul Enterprise, where another token can change what an address means.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) id: Option<String>,
}

impl Owned {
    pub(crate) fn of(entry: &ConfigEntry) -> Self {
        Self {
            name: entry.name.to_lowercase(),
            create_index: entry.create_index,
            stream: Message::of(entry).map(|message| message.stream),
            id: (!Tenancy::of(&entry.fields).is_unset()).then(|| id(entry)),
        }
    }

    pub(crate) fn is_of(&self, entry: &ConfigEntry) -> bool {
        self.create_index == entry.create_index && self.name == entry.name.to_lowercase()
    }
}

impl Seen {
    fn is_marked_for(&self, key: &Key, entry: &ConfigEntry) -> bool {
        marks::resource(entry, &self.owner) == Some(key.name.as_str())
    }

    pub(crate) fn is_ours(&self, key: &Key, entry: &ConfigEntry) -> bool {
        let mut on_record = self.owned.iter();
        match (entry.meta(OWNER), Message::of(entry)) {
            (None, _) => on_record.any(|owned| owned.is_of(entry)),
            _ if !self.is_marked_for(key, entry) => false,
            (_, None) => on_record.any(|owned| owned.name == entry.name.to_lowercase()),
            (_, Some(Message { stream, .. })) => {
                stream == self.message.stream
                    || on_record.any(|owned| owned.is_of(entry) && owned.stream == Some(stream))
            }
        }
    }

    /// The entries that have the resource's marks, and that are ours though the record of them is lost.
    ///
    /// `reported` gives the `ModifyIndex` in the resource's status.
    pub(crate) fn reclaimed(&self, goal: &Goal<IngressSpec>, reported: impl Fn() -> Option<u64>) -> Vec<Owned> {
        let key = &goal.key;
        let is_as_declared = |entry: &ConfigEntry| {
            goal.last_spec().is_some_and(|spec| same(entry, &self.gateway(key, spec, spec.entry.clone())))
        };
        let unproven = self.entries().filter(|entry| self.is_marked_for(key, entry) && !self.is_ours(key, entry));
        // A tombstone that has no record has only the marks to go by.
        let ours = unproven.filter(|entry| {
            matches!(goal.want, Want::Gone(None)) || is_as_declared(entry) || reported() == Some(entry.modify_index)
        });
        ours.map(Owned::of).collect()
    }

    /// The resource's entries that it no longer wants. Only Consul's answers tell whether an old address is another entry's.
    pub(crate) fn left_behind<'a>(&'a self, key: &Key) -> impl Iterator<Item = &'a ConfigEntry> {
        let is_current = |entry: &ConfigEntry| {
            self.current.iter().any(|current| id(current) == id(entry) || Owned::of(current).is_of(entry))
        };
        self.others.iter().filter(move |entry| self.is_ours(key, entry) && !is_current(entry))
    }

    pub(crate) fn not_ours(&self, key: &Key, entry: &ConfigEntry) -> Fault {
        let is_of_another_stream = Message::of(entry).is_some_and(|message| message.stream != self.message.stream);
        let (reason, whose) = match (entry.meta(OWNER), marks::resource(entry, &self.owner)) {
            (_, Some(resource))
                if resource != key.name.as_str() && (self.is_declared_twice || !is_of_another_stream) =>
            {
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
