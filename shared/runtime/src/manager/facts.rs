//! Following what the nodes' agents report.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use pillion_bus::Stream;
use pillion_schemas::kinds::node::{AGENT, Node, NodeResult};
use pillion_schemas::{Key, Kind, Stamp};

use super::{Feed, Manager};
use crate::engine::Delivery;
use crate::names;

impl Manager {
    /// Tells `take` of the facts of `node`, or with `*`, of every node: all before the first pass, then each change.
    pub fn follow_nodes(&mut self, node: &str, take: impl Fn(&str, Option<NodeResult>) + 'static) {
        let (newest, snapshot_end) = (RefCell::new(HashMap::<Box<str>, Stamp>::new()), Cell::new(0));
        let take = move |delivery| match delivery {
            Delivery::Begun(bucket) => snapshot_end.set(bucket.last_sequence),
            Delivery::Message(stored) => {
                let Some((_, node, _)) = Key::split(&stored.key) else { return };
                let (stamp, mut newest) = (Stamp::new(stored.revision, stored.at), newest.borrow_mut());
                // An older status has come back with NATS. The agent is about to replace it.
                if stamp.generation <= snapshot_end.get()
                    && newest.get(node).is_some_and(|known| stamp.precedes(*known))
                {
                    return;
                }
                newest.insert(node.into(), stamp);
                // A status with no facts in it says nothing. Only its removal says that the node is gone.
                if let facts @ (None | Some(Some(_))) = stored.body.as_deref().map(NodeResult::in_status) {
                    take(node, facts.flatten());
                }
            }
            Delivery::CaughtUp | Delivery::Broken => {}
        };
        let (filter, consumer) = (format!("{}.{node}.{AGENT}", Node::NAME), names::facts(self.host.name, &self.scope));
        self.feeds.push(Feed { stream: Stream::Status, filter, consumer, take: Box::new(take) });
    }
}
