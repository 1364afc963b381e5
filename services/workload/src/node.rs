//! The newest facts that the node's agent has reported. They outlast a restart, and a rewind of NATS.

use std::sync::Arc;

use pillion_runtime::{Store, Waker};
use pillion_schemas::kinds::node::NodeResult;
use pillion_schemas::{Fault, Reason, Stamp};
use tokio::sync::{Mutex, watch};

use crate::children::Children;
use crate::record::{NodeFacts, Time};

const RECORD: &str = "node";

type Reported = watch::Receiver<Option<Arc<NodeResult>>>;

pub(crate) struct NodeCache {
    store: Store<NodeFacts>,
    reported: Reported,
    children: Arc<Children>,
    /// All groups share the facts, so this lock also guards the store.
    newest: Mutex<Option<NodeFacts>>,
}

impl NodeCache {
    pub(crate) fn new(store: Store<NodeFacts>, reported: Reported, children: Arc<Children>) -> Self {
        Self { store, reported, children, newest: Mutex::default() }
    }

    /// Returns the newest facts, and whether they have yet to be saved.
    pub(crate) async fn read(&self, waker: &Waker) -> Result<(Option<NodeFacts>, bool), Fault> {
        let mut newest = self.newest.lock().await;
        let stored = self.store.settled(RECORD).await?;
        let known = newest.clone().or(stored.clone());
        *newest = self.refresh(known, waker).await;
        Ok((newest.clone(), *newest != stored))
    }

    pub(crate) async fn save(&self) -> Result<(), Fault> {
        let newest = self.newest.lock().await;
        self.store.put(RECORD, newest.as_ref()).await
    }

    async fn refresh(&self, known: Option<NodeFacts>, waker: &Waker) -> Option<NodeFacts> {
        let source = known.as_ref().map(|known| known.source).unwrap_or_default();
        let reported = self.reported.borrow().as_deref().map(|facts| NodeFacts::new(facts, source));
        if reported.is_none() || reported == known {
            return known;
        }
        // An old status that has come back could stop every group, as with a drain that has since ended.
        match self.read_with_stamp().await {
            Ok(Some(stamped)) if is_outdated(stamped.source, source) => known,
            Ok(Some(stamped)) => Some(stamped),
            Err(fault) if fault.reason != Reason::NatsDenied && known.is_some() => {
                waker.look_again_soon();
                known
            }
            _ => reported,
        }
    }

    async fn read_with_stamp(&self) -> Result<Option<NodeFacts>, Fault> {
        let Some(status) = self.children.node_status().await? else { return Ok(None) };
        let facts = status.body.and_then(|body| NodeResult::in_status(&body));
        Ok(facts.map(|facts| NodeFacts::new(&facts, Stamp::new(status.revision, status.at))))
    }
}

/// A time that is still to come is from a clock that has been set back since, and proves nothing.
fn is_outdated(status: Stamp, known: Stamp) -> bool {
    status.precedes(known) && known.stored_at / 1000 <= Time::now().0
}
