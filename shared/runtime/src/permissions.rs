//! The NATS permissions that a manager takes. Each method goes with the one of that name on [`crate::Manager`].

use pillion_bus::{Consumer, Grants, Stream, USUAL_INBOX, inbox};
use pillion_schemas::kinds::node::{AGENT, Node};
use pillion_schemas::{HistoryKey, Kind};

use crate::{Selector, names};

/// The monitor pings all other services, as the command line does.
pub const MONITOR: &str = "monitor";
/// So does the rollout service.
pub const ROLLOUT: &str = "rollout";

pub struct Permissions<'a> {
    pub grants: &'a mut Grants,
    service: &'a str,
    scope: &'a str,
    is_on_node: bool,
}

impl<'a> Permissions<'a> {
    pub fn cluster_manager(grants: &'a mut Grants, service: &'a str, scope: &'a str) -> Self {
        let lease = names::lease(service, scope);
        grants.take_replies(&inbox(service, None));
        grants.inspect(Stream::State);
        grants.inspect(Stream::Leases);
        grants.read(Stream::Leases, &lease);
        grants.write(Stream::Leases, &lease);
        for address in [names::handover(&lease), names::any_probe(&lease)] {
            grants.call(&address);
            grants.listen(&address);
        }
        Self { grants, service, scope, is_on_node: false }.provide()
    }

    pub fn node_manager(grants: &'a mut Grants, service: &'a str, node: &'a str) -> Self {
        grants.take_replies(&inbox(service, Some(node)));
        grants.reply_to(&inbox(service, Some(node)));
        grants.call(&names::presence(service, node));
        grants.listen(&names::presence(service, node));
        let mut permissions = Self { grants, service, scope: node, is_on_node: true }.provide();
        if service != Node::NAME {
            permissions.follow_nodes(node);
        }
        permissions
    }

    fn provide(self) -> Self {
        self.grants.announce(&format!("pillion-{}", self.service));
        self.grants.reply_to(USUAL_INBOX);
        self.grants.reply_to(&inbox(MONITOR, None));
        self.grants.reply_to(&inbox(ROLLOUT, None));
        self
    }

    pub fn resources<K: Kind>(&mut self, selector: &Selector) {
        let filter = selector.filter(K::NAME);
        self.grants.inspect(Stream::Desired);
        self.grants.watch(Stream::Desired, &filter, Consumer::Named(&names::desired(K::NAME, self.scope)));
        self.table(Stream::Status, &filter);
        self.grants.write(Stream::History, &HistoryKey::Any.of(&filter));
        self.grants.read(Stream::History, &HistoryKey::Any.of(&filter));
        if !self.is_on_node {
            self.table(Stream::State, &[names::record_prefix(K::NAME), &filter].concat());
        }
    }

    /// Only a cluster's manager needs this, since a node keeps its stores on disk.
    pub fn store(&mut self, name: &str) {
        self.table(Stream::State, &format!("{name}.{}.>", self.scope));
    }

    pub fn subscribe(&mut self, stream: Stream, filter: &str) {
        self.grants.watch(stream, filter, Consumer::Named(&names::follower(self.service, self.scope)));
    }

    pub fn follow_nodes(&mut self, node: &str) {
        let consumer = names::facts(self.service, self.scope);
        self.grants.inspect(Stream::Status);
        self.grants.watch(Stream::Status, &format!("{}.{node}.{AGENT}", Node::NAME), Consumer::Named(&consumer));
    }

    /// Allows [`crate::Runtime::is_present`], on any node.
    pub fn ask_presence(&mut self, service: &str) {
        self.grants.call(&names::presence(service, "*"));
    }

    fn table(&mut self, stream: Stream, filter: &str) {
        self.grants.inspect(stream);
        self.grants.watch(stream, filter, Consumer::Named(&names::table(self.service, self.scope, filter)));
        self.grants.read(stream, filter);
        self.grants.write(stream, filter);
    }
}
