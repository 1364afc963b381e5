//! Following what the nodes' agents report.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use pillion_bus::Stream;
use pillion_schemas::kinds::node::{AGENT, Node, NodeResult};
use pillion_schemas::{Key, Kind, Stamp};

use super::{Manager, Subscription};
use crate::engine::WatchEvent;
use crate::names;

impl Manager {
    /// Tells `take` of the facts of `node`, or with `*`, of every node: all before the first pass, then each change.
    pub fn follow_nodes(&mut self, node: &str, take: impl Fn(&str, Option<NodeResult>) + 'static) {
        let (newest, snapshot_end) = (RefCell::new(HashMap::<Box<str>, Stamp>::new()), Cell::new(0));
        let take = move |event| match event {
            WatchEvent::Begun(bucket) => snapshot_end.set(bucket.last_sequence),
            WatchEvent::Message(stored) => {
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
                match stored.body.as_deref().map(NodeResult::in_status) {
                    None => take(node, None),
                    Some(Some(facts)) => take(node, Some(facts)),
                    Some(None) => {}
                }
            }
            WatchEvent::CaughtUp | WatchEvent::Broken => {}
        };
        let (filter, consumer) =
            (format!("{}.{node}.{AGENT}", Node::NAME), names::facts(self.runtime.name, &self.scope));
        self.subscriptions.push(Subscription { stream: Stream::Status, filter, consumer, take: Box::new(take) });
    }
}
