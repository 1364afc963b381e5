//! The whole entries behind the graph's facts, for planning a staged change.

use std::collections::HashMap;

use pillion_consul::ConfigEntry;
use pillion_consul_config::{EntryId, ImpliedTenancy, respell};
use pillion_schemas::Key;

use super::Writer;
use crate::declaration::Declaration;
use crate::order::{Graph, Texts, Wish};
use crate::plan::protocols::defaults_with;

pub(super) struct Sources<'a> {
    writer: &'a Writer,
    graph: &'a Graph,
    implied: ImpliedTenancy,
    /// The id of the stream, for the marks.
    stream: u64,
    /// In a preview, these stand in for the records.
    pub(super) imagined: HashMap<Key, Declaration>,
}

impl<'a> Sources<'a> {
    pub(super) fn new(writer: &'a Writer, graph: &'a Graph, stream: u64) -> Self {
        Self { writer, graph, implied: writer.cache.implied_tenancy(), stream, imagined: HashMap::new() }
    }

    fn declaration(&self, key: &Key) -> Option<Declaration> {
        let on_record = || Some(self.writer.records.of(key).live(key, &self.implied).ok()??.spec);
        self.imagined.get(key).cloned().or_else(on_record)
    }
}

impl Texts for Sources<'_> {
    fn current(&self, id: &EntryId) -> Option<ConfigEntry> {
        let copies = self.implied.addresses(id).into_iter().filter_map(|address| self.writer.cache.latest(&address));
        let mut entry = copies.max_by_key(|entry| entry.modify_index).filter(|_| self.graph.current(id).is_some())?;
        entry.fields = respell(&entry.kind, entry.fields);
        Some(entry)
    }

    fn wanted(&self, id: &EntryId) -> Option<ConfigEntry> {
        match self.graph.driver(id)? {
            (_, Wish::Deletion) => None,
            (key, Wish::Entry(_)) => Some(self.writer.marks(key, self.stream).put_on(&self.declaration(key)?.entry)),
            (key, Wish::Protocol(protocol)) => {
                let managed = self.declaration(key)?.managed;
                let service = managed.iter().find(|service| self.implied.id(&service.address) == *id)?;
                Some(defaults_with(&service.address, &protocol.to_string(), &self.writer.owner, self.current(id)))
            }
        }
    }
}
