//! Comparing the records with what the nodes hold: at each resync, and whenever a node is back.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::{Fault, Kind, Reason, Segment};

use super::steps::Turn;
use super::{Controller, key};
use crate::calls::{return_address, roll_call_address};
use crate::machine::{Next, Wish, plan};

/// A roll call ends when no node has answered for this long.
const QUIET: Duration = Duration::from_millis(300);
const NODES_AT_ONCE: usize = 16;
/// How long a node stays on the roster without a word.
const ROSTER_PATIENCE: Duration = Duration::from_secs(3600);
/// How long after NATS's return a node needs to connect, if it saw its connection end.
const RECONNECT: Duration = Duration::from_secs(1);
/// The same, if only its next ping can tell it, as after a power cut.
const RECONNECT_UNWARNED: Duration = Duration::from_secs(6);

impl Controller {
    pub(super) async fn sweep_for_ever(self: Arc<Self>, period: Duration) -> Infallible {
        self.memory.reload();
        self.holds.reindex();
        self.nodes.begin_term(self.last_fence().unwrap_or_default().max(self.last_order.load(Ordering::Relaxed)));
        self.grants.begin_term();
        self.notices.clear();
        let sweep_all = async || {
            while let Err(fault) = self.sweep_all().await {
                tracing::debug!(%fault, "cannot sweep");
                tokio::time::sleep(period.min(Duration::from_secs(1))).await;
            }
        };
        let nodes = async {
            sweep_all().await;
            let again = async {
                loop {
                    tokio::time::sleep(period).await;
                    sweep_all().await;
                }
            };
            futures::join!(again, self.wait_for_latecomers()).0
        };
        let releases = async {
            loop {
                let _ = tokio::time::timeout(period, self.releases_found.notified()).await;
                let _ = self.finish_releases().await.inspect_err(|fault| tracing::debug!(%fault, "cannot sweep"));
            }
        };
        // Apart, since a plugin can take minutes over this.
        let plugin = async {
            loop {
                tokio::time::sleep(period).await;
                let _ = self.report_attachments().await.inspect_err(|fault| tracing::debug!(%fault, "cannot sweep"));
            }
        };
        tokio::select! {
            biased;
            never = self.greet_nodes() => never,
            never = nodes => never,
            never = releases => never,
            never = plugin => never,
        }
    }

    /// A NATS that has just come back may have been restored, and a node that holds a volume may still be connecting.
    async fn wait_for_latecomers(&self) {
        let is_missed =
            || self.memory.record().is_ok_and(|all| all.roster.keys().any(|node| !self.nodes.is_heard(node)));
        while self.nodes.nats_uptime() < (if is_missed() { RECONNECT_UNWARNED } else { RECONNECT })
            || self.nodes.is_greeting_anyone()
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.grants.open();
    }

    async fn greet_nodes(&self) -> Infallible {
        let Ok(mut returns) = self.caller.host.bus.listen(&return_address(&self.plugin, "*")).await else {
            return std::future::pending().await;
        };
        let mut greetings = FuturesUnordered::new();
        loop {
            tokio::select! {
                call = returns.next() => {
                    let node = call.last_token().to_owned();
                    self.caller.has_returned(&node);
                    self.nodes.needs_a_sweep(&node);
                    greetings.push(async move {
                        let _ = self.sweep_if_due(&node).await;
                        self.on_node.wake(&node);
                    });
                }
                Some(()) = greetings.next() => {}
            }
        }
    }

    async fn sweep_all(&self) -> Result<(), Fault> {
        let unasked = |error| Fault::passing(Reason::StateUnavailable, format!("cannot call the roll: {error}"));
        let nodes = self.caller.host.bus.gather::<Segment>(&roll_call_address(&self.plugin), QUIET).await;
        let nodes: BTreeSet<_> = nodes.map_err(unasked)?.iter().map(Segment::to_string).collect();
        let sweeps = futures::stream::iter(&nodes).map(async |node| {
            let _alone = self.nodes.locks.lock(node.as_str()).await;
            self.sweep(node.as_str()).await
        });
        // A node that answers the roll and then nothing more is one that cannot be reached.
        let swept: Vec<_> = sweeps.buffer_unordered(NODES_AT_ONCE).collect().await;
        swept
            .into_iter()
            .filter_map(Result::err)
            .find(|fault| fault.reason == Reason::StateUnavailable)
            .map_or(Ok(()), Err)?;
        self.memory.since().await?;
        let is_gone = |node: &String| self.nodes.silent_for(node) > ROSTER_PATIENCE;
        let answered = self.nodes.heard().into_iter().filter(|(node, _)| nodes.contains(node));
        self.memory
            .change(|record| {
                record.awaited.retain(|node| !self.nodes.is_heard(node));
                record.roster.extend(answered);
                record.roster.retain(|node, _| !is_gone(node) || record.awaited.contains(node));
            })
            .await?;
        self.memory.complete().await?;
        self.memory.prune(|id, name| self.is_astray(id, name)).await
    }

    /// Whether holds under `name` cannot all be found through the specs.
    fn is_astray(&self, id: &str, name: &str) -> bool {
        let Ok(Some(holds)) = self.holds.get(name) else { return self.locks.is_locked(name) };
        let names_it = |(node, claim, _): (&str, &str, _)| {
            let spec = key(Claim::NAME, node, claim).and_then(|claim| self.claims.newest(&claim));
            spec.is_ok_and(|spec| spec.is_some_and(|(_, spec)| spec.volume.as_str() == name))
        };
        !(self.declared(name).is_ok_and(|volume| volume.is_some_and(|volume| volume.id == id))
            && holds.all().all(names_it))
    }

    /// Those who ask at the same time share one sweep, and its failure.
    pub(super) async fn sweep_if_due(&self, node: &str) -> Result<(), Fault> {
        let asked = Instant::now();
        let _alone = self.nodes.locks.lock(node).await;
        if let Some(ended) = self.nodes.swept_since(node, asked) {
            return ended;
        }
        // Boxed, so that a claim's pass does not carry its state.
        Box::pin(self.sweep(node)).await
    }

    async fn sweep(&self, node: &str) -> Result<(), Fault> {
        let began = Instant::now();
        let swept = self.review_node(node).await;
        self.nodes.end_sweep(node, began, swept.clone());
        swept.map(drop)
    }

    /// A claim finishes its own release. These are the ones that a node reported, whose claim is lost or outdated.
    async fn finish_releases(&self) -> Result<(), Fault> {
        let mut orphans = Vec::new();
        for (name, holds) in self.holds.all() {
            for (node, claim, _) in holds.all().filter(|(_, _, hold)| hold.releasing) {
                let claim = key(Claim::NAME, node, claim)?;
                let has_none =
                    matches!(self.claims.newest(&claim), Ok(None)) || self.claims.check_current(&claim).is_err();
                orphans.extend(has_none.then(|| (name.clone(), claim)));
            }
        }
        let finish = async |(name, claim): &(String, pillion_schemas::Key)| loop {
            let lock = self.locks.lock(name).await;
            let holds =
                self.holds.settled(name).await?.filter(|holds| holds.of(claim).is_some_and(|(_, hold)| hold.releasing));
            let Next::Step(step) = plan(claim, &Wish::RELEASE, None, holds.as_ref())? else { return Ok(()) };
            let turn = Turn { claim: claim.clone(), name: name.clone(), holds, assume_detached: false, _lock: lock };
            self.carry_out(&turn, step).await?;
        };
        join_all(orphans.iter().map(finish)).await.into_iter().collect()
    }
}
