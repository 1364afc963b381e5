//! Reconciling one kind: messages in, passes over the world, statuses out.
//!
//! A message goes through `intake` into the `inbox`. A `pass` then puts it on `record` in `accept`, lets the reconciler
//! `act`, and has `publish` write the `status`. What either of them is about to replace goes to `history` first.

mod accept;
mod act;
mod freshness;
mod history;
mod horizon;
mod inbox;
mod intake;
mod marks;
mod owners;
mod pass;
mod publish;
mod record;
mod resources;
mod status;

use std::sync::Arc;

use futures::future::BoxFuture;
use pillion_schemas::Kind;
use tokio::sync::Semaphore;

pub(crate) use history::History;
use intake::Received;
pub use intake::WatchEvent;
pub use marks::outdated_goal;
pub use resources::{Live, Resources};

use crate::leadership::Leadership;
use crate::queue::Resync;
use crate::{Reconciler, Runtime};

pub(crate) struct Engine<R: Reconciler> {
    pub(crate) reconciler: R,
    pub(crate) resources: Arc<Resources<R::Kind>>,
    pub(crate) history: History,
    pub(crate) runtime: Runtime,
    pub(crate) leadership: Leadership,
    pub(crate) slow_permits: Arc<Semaphore>,
}

impl<R: Reconciler> Engine<R> {
    pub(crate) fn take(&self, event: WatchEvent) {
        let Some(Received { key, is_valid }) = self.resources.take(event) else { return };
        self.runtime.metrics.message(R::Kind::NAME, is_valid);
        if let Some(key) = key.filter(|_| is_valid) {
            self.reconciler.on_message(&key);
        }
    }
}

/// A manager holds engines of several kinds through this trait.
pub(crate) trait AnyEngine: Send + Sync {
    fn wake_all(&self);
    /// Says whether every pass that [`Self::wake_all`] has asked for is over.
    fn has_synced(&self) -> bool;
    /// Drops the messages that another replica will now deal with.
    fn forget(&self);
    /// Runs passes until dropped. The records must be loaded.
    fn drive(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

impl<R: Reconciler> AnyEngine for Engine<R> {
    fn wake_all(&self) {
        self.resources.wake_all();
    }

    fn has_synced(&self) -> bool {
        !self.resources.queue.is_resyncing()
    }

    fn forget(&self) {
        self.resources.inbox.clear();
        *self.resources.watch.lock() = Default::default();
    }

    fn drive(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let resources = &self.resources;
            let holders = resources.records.keys_where(record::may_hold_something).into_iter();
            resources.owners.rebuild(holders.filter_map(|id| Some((resources.summary(&id)?.held, id))));
            resources.wake_all();
            if let Some((key, _)) = self.reconciler.implicit() {
                resources.wake(&key);
            }
            let gauge = |state| self.runtime.metrics.resources(R::Kind::NAME, state);
            let resync = Resync { period: self.runtime.resync, most: R::MOST_RESYNCS };
            resources.queue.drive(resync, self.runtime.random.fork(), gauge, |item| self.clone().pass(item)).await;
        })
    }
}
