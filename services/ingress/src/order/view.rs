//! Looking at the entries as they are, as they are declared, or as they would be after some changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use pillion_consul_config::EntryId;
use pillion_schemas::kinds::entry::EntryKind;

use super::Graph;
use super::facts::{Defaults, Facts, TCP};

/// An entry with no facts is deleted.
pub(super) type Changes = BTreeMap<EntryId, Option<Arc<Facts>>>;

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(super) graph: &'a Graph,
    layer: Layer<'a>,
}

#[derive(Clone, Copy)]
enum Layer<'a> {
    Current,
    Target,
    Changed(&'a View<'a>, &'a Changes),
}

impl<'a> View<'a> {
    pub(crate) fn current(graph: &'a Graph) -> Self {
        Self { graph, layer: Layer::Current }
    }

    pub(crate) fn target(graph: &'a Graph) -> Self {
        Self { graph, layer: Layer::Target }
    }

    pub(super) fn with<'b>(&'b self, changes: &'b Changes) -> View<'b> {
        View { graph: self.graph, layer: Layer::Changed(self, changes) }
    }

    pub(crate) fn get(&self, id: &EntryId) -> Option<Arc<Facts>> {
        match self.layer {
            Layer::Current => self.graph.current(id),
            Layer::Target => self.graph.target(id),
            Layer::Changed(below, changes) => changes.get(id).cloned().unwrap_or_else(|| below.get(id)),
        }
    }

    pub(super) fn is_pending(&self, id: &EntryId) -> bool {
        self.get(id) != self.graph.target(id)
    }

    pub(super) fn reader(self) -> Reader<'a> {
        Reader { view: self, read: Vec::new() }
    }
}

/// Notes the entries that an answer rests on, whether they exist or not.
pub(super) struct Reader<'a> {
    view: View<'a>,
    pub(super) read: Vec<EntryId>,
}

impl Reader<'_> {
    pub(super) fn get(&mut self, id: &EntryId) -> Option<Arc<Facts>> {
        self.read.push(id.clone());
        self.view.get(id)
    }

    pub(super) fn defaults(&mut self, id: &EntryId) -> Option<Defaults> {
        Facts::defaults(self.get(id))
    }

    /// In a discovery chain, a service that has defaults inherits no protocol, even if they name none.
    pub(super) fn protocol(&mut self, service: &EntryId) -> String {
        let defaults = self.defaults(service).or_else(|| self.defaults(&service.global(EntryKind::ProxyDefaults)));
        defaults.and_then(|defaults| defaults.protocol).unwrap_or(TCP.into())
    }
}
