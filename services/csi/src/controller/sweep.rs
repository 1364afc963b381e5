//! The sweep is the background task that compares the records with what the nodes hold: at each resync, whenever a node
//! is back, and when a claim's pass asks for it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use pillion_schemas::{Fault, Key, Reason, Segment};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::Instant;

use super::metadata::Metadata;
use super::steps::LockedVolume;
use super::{Controller, claim_key};
use crate::machine::{Intent, Next, VolumeRecord, plan};
use crate::protocol::{return_address, roll_call_address};

/// A roll call ends when no node has answered for this long.
const QUIET: Duration = Duration::from_millis(300);
const NODES_AT_ONCE: usize = 16;
/// A node stays on the roster for this long without answering.
const ROSTER_TTL: Duration = Duration::from_secs(3600);
/// A node that saw its connection end needs this long to connect after NATS's return.
const RECONNECT: Duration = Duration::from_secs(1);
/// A node needs this long if only its next ping can tell it, as after a power cut.
const RECONNECT_UNWARNED: Duration = Duration::from_secs(6);

/// A pass waits for the outcome of the sweep that it asks for. A node that says it is back does not.
type SweepRequest = (String, Option<oneshot::Sender<Result<(), Fault>>>);

pub(super) struct SweepQueue(mpsc::UnboundedSender<SweepRequest>, Mutex<mpsc::UnboundedReceiver<SweepRequest>>);

impl SweepQueue {
    pub(super) fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self(sender, Mutex::new(receiver))
    }

    /// Has the background task sweep the node if it is due. The caller must hold no volume's lock.
    pub(super) async fn wait_for(&self, node: &str) -> Result<(), Fault> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.0.send((node.into(), Some(reply)));
        outcome.await.unwrap_or_else(|_| Err(Fault::passing(Reason::StateUnavailable, "the sweep was stopped")))
    }
}

impl Controller {
    pub(super) async fn sweep_forever(self: Arc<Self>, period: Duration) -> Infallible {
        self.metadata.reload();
        self.store.reindex();
        self.nodes.reset(self.last_fence().unwrap_or_default().max(self.last_request.load(Ordering::Relaxed)));
        self.namesakes.reset();
        self.grants.reset();
        self.clear_warnings();
        let sweep_all = async || {
            while let Err(fault) = self.sweep_all().await {
                tracing::debug!(%fault, "cannot sweep");
                tokio::time::sleep(period.min(Duration::from_secs(1))).await;
            }
        };
        let resync = async {
            loop {
                tokio::time::sleep(period).await;
                self.displacers.lock().clear();
                sweep_all().await;
            }
        };
        let nodes = async {
            sweep_all().await;
            futures::join!(resync, self.wait_for_latecomers()).0
        };
        let releases = async {
            loop {
                let _ = tokio::time::timeout(period, self.releases_found.notified()).await;
                let _ = self.finish_releases().await.inspect_err(|fault| tracing::debug!(%fault, "cannot sweep"));
            }
        };
        // The plugin's list has a loop of its own, since a plugin can take minutes over it.
        let plugin = async {
            loop {
                tokio::time::sleep(period).await;
                if let Err(fault) = self.report_on_storage().await {
                    tracing::warn!(%fault, "cannot check the volumes' attachments and conditions");
                }
            }
        };
        futures::join!(self.greet_nodes(), self.serve_requests(), nodes, releases, plugin).0
    }

    /// Sweeps a node whether it is due or not. A node that does not answer keeps its last report.
    pub(super) async fn sweep_again(&self, node: &str) {
        self.nodes.mark_due(node);
        let _ = self.sweep_queue.wait_for(node).await;
    }

    /// A NATS that has just come back may have been restored, and a node that holds a volume may still be connecting.
    async fn wait_for_latecomers(&self) {
        let is_missed = |metadata: Arc<Metadata>| metadata.roster.keys().any(|node| !self.nodes.has_reported(node));
        let grace = || if self.metadata.get().is_ok_and(is_missed) { RECONNECT_UNWARNED } else { RECONNECT };
        while self.nodes.nats_uptime() < grace() || self.nodes.is_greeting_anyone() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.grants.is_open.set(true);
    }

    async fn greet_nodes(&self) -> Infallible {
        let Ok(mut returns) = self.client.runtime.bus.listen(&return_address(&self.plugin, "*")).await else {
            return std::future::pending().await;
        };
        loop {
            let node = returns.next().await.last_token().to_owned();
            self.client.note_return(&node);
            self.nodes.mark_due(&node);
            let _ = self.sweep_queue.0.send((node, None));
        }
    }

    /// Requests that come at the same time share one sweep of their node, and its failure.
    async fn serve_requests(&self) {
        let serve = async |(node, reply): SweepRequest| {
            let asked = Instant::now();
            let _lock = self.nodes.locks.lock(&node).await;
            let outcome = match self.nodes.swept_since(&node, asked) {
                Some(outcome) => outcome,
                // The sweep is boxed, so that the many requests that only wait do not each carry its state.
                None => Box::pin(self.sweep(&node)).await,
            };
            match reply {
                Some(reply) => drop(reply.send(outcome)),
                None => self.on_node.wake(&node),
            }
        };
        let mut requests = self.sweep_queue.1.lock().await;
        futures::stream::poll_fn(|context| requests.poll_recv(context)).for_each_concurrent(None, serve).await;
    }

    async fn sweep_all(&self) -> Result<(), Fault> {
        let unasked = |error| Fault::passing(Reason::StateUnavailable, format!("cannot call the roll: {error}"));
        let nodes = self.client.runtime.bus.gather::<Segment>(&roll_call_address(&self.plugin), QUIET).await;
        let nodes: BTreeSet<_> = nodes.map_err(unasked)?.iter().map(Segment::to_string).collect();
        let sweeps = futures::stream::iter(&nodes).map(async |node| {
            let _lock = self.nodes.locks.lock(node.as_str()).await;
            self.sweep(node.as_str()).await
        });
        for outcome in sweeps.buffer_unordered(NODES_AT_ONCE).collect::<Vec<_>>().await {
            // Any other fault is that of a node which answered the roll and then could not be reached.
            if outcome.as_ref().is_err_and(|fault| fault.reason == Reason::StateUnavailable) {
                return outcome;
            }
        }
        self.metadata.since().await?;
        let is_gone = |node: &String| self.nodes.silent_for(node) > ROSTER_TTL;
        let answered = self.nodes.reported().into_iter().filter(|(node, _)| nodes.contains(node));
        let update_roster = |metadata: &mut Metadata| {
            metadata.awaited.retain(|node| !self.nodes.has_reported(node));
            metadata.roster.extend(answered);
            metadata.roster.retain(|node, _| !is_gone(node) || metadata.awaited.contains(node));
        };
        self.metadata.change(update_roster).await?;
        self.metadata.complete().await?;
        self.metadata.change(|metadata| metadata.adopted.retain(|id, name| self.needs_alias(id, name))).await
    }

    /// Checks whether some of the holds under `name` cannot be found through the specs.
    fn needs_alias(&self, id: &str, name: &str) -> bool {
        let Ok(Some(record)) = self.store.get(name) else { return self.locks.is_locked(name) };
        let names_it = |(node, claim, _): (&str, &str, _)| {
            let spec = claim_key(node, claim).and_then(|claim| self.claims.newest(&claim));
            spec.is_ok_and(|spec| spec.is_some_and(|(_, spec)| spec.volume.as_str() == name))
        };
        let is_declared = self.declared(name).is_ok_and(|volume| volume.is_some_and(|volume| volume.id == id));
        !is_declared || !record.all().all(names_it)
    }

    async fn sweep(&self, node: &str) -> Result<(), Fault> {
        let began = Instant::now();
        let swept = self.repair_node(node).await;
        self.nodes.end_sweep(node, began, swept.clone());
        swept.map(drop)
    }

    /// A claim finishes its own release. This finishes those that a node reported, whose claim is lost or outdated.
    async fn finish_releases(&self) -> Result<(), Fault> {
        let mut unowned = Vec::new();
        for (name, record) in self.store.all() {
            for (node, claim, _) in record.all().filter(|(_, _, hold)| hold.releasing) {
                let claim = claim_key(node, claim)?;
                if matches!(self.claims.newest(&claim), Ok(None)) || self.claims.check_current(&claim).is_err() {
                    unowned.push((name.clone(), claim));
                }
            }
        }
        let finish = async |(name, claim): &(String, Key)| loop {
            let (claim, name, _lock) = (claim.clone(), name.clone(), self.locks.lock(name).await);
            let is_releasing = |record: &VolumeRecord| record.of(&claim).is_some_and(|(_, hold)| hold.releasing);
            let record = self.store.settled(&name).await?.filter(is_releasing);
            let Next::Step(step) = plan(&claim, &Intent::RELEASE, None, record.as_ref())? else { return Ok(()) };
            let locked = LockedVolume { claim, name, record, assume_detached: false, _lock };
            self.carry_out(&locked, step).await?;
        };
        join_all(unowned.iter().map(finish)).await.into_iter().collect()
    }
}
