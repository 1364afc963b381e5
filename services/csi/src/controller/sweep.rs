//! Comparing the records with what the nodes hold: at each resync, and whenever a node is back.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use pillion_runtime::Locks;
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::{Fault, Kind, Reason, Token, Warning};

use super::notices::Notice;
use super::steps::Turn;
use super::{Controller, key};
use crate::calls::{return_address, roll_call_address, short_hash};
use crate::machine::{Findings, Holds, Machine, Next, Order, Report, Review, Wish, plan};

/// A roll call ends when no node has answered for this long.
const QUIET: Duration = Duration::from_millis(300);
/// How long one volume may hold up a node's sweep, and so its other volumes.
const PATIENCE: Duration = Duration::from_secs(3);
const NODES_AT_ONCE: usize = 16;

enum Standing {
    /// In this session of the node's.
    Swept(u64),
    /// It has been out of touch, so it cleans up before anything else.
    Due(Instant),
    Failed(Instant, Fault),
}

/// How each node stands, in this term.
#[derive(Default)]
pub(super) struct Nodes {
    standings: Mutex<HashMap<String, Standing>>,
    locks: Locks,
}

impl Nodes {
    pub(super) fn needs_a_sweep(&self, node: &str) {
        self.standings.lock().insert(node.into(), Standing::Due(Instant::now()));
    }

    /// A new hold is never taken without a sweep. A release must not wait for one of a node that is dead.
    pub(super) fn is_due(&self, node: &str, for_a_new_hold: bool) -> bool {
        match self.standings.lock().get(node) {
            Some(Standing::Swept(_)) => false,
            Some(Standing::Due(_)) => true,
            Some(Standing::Failed(..)) | None => for_a_new_hold,
        }
    }

    /// Whether nobody has tried to sweep it since this term began, or since it came back.
    pub(super) fn is_unasked(&self, node: &str) -> bool {
        matches!(self.standings.lock().get(node), None | Some(Standing::Due(_)))
    }

    pub(super) fn check_session(&self, node: &str, session: u64) -> Result<(), Fault> {
        if matches!(self.standings.lock().get(node), Some(Standing::Swept(swept)) if *swept == session) {
            return Ok(());
        }
        self.needs_a_sweep(node);
        Err(Fault::passing(
            Reason::NodeUnreachable,
            format!("`{node}` has only just come back, and is looked over first"),
        ))
    }
}

impl Controller {
    pub(super) async fn sweep_for_ever(self: Arc<Self>, period: Duration) -> Infallible {
        self.holds.reindex();
        self.nodes.standings.lock().clear();
        self.notices.clear();
        let nodes = async {
            loop {
                let failed =
                    self.sweep_all().await.inspect_err(|fault| tracing::debug!(%fault, "cannot sweep")).is_err();
                tokio::time::sleep(if failed { period.min(Duration::from_secs(1)) } else { period }).await;
            }
        };
        // Apart, since a plugin can take minutes over either.
        let plugin = async {
            loop {
                tokio::time::sleep(period).await;
                let (listed, finished) = futures::join!(self.report_attachments(), self.finish_releases());
                let _ = listed.and(finished).inspect_err(|fault| tracing::debug!(%fault, "cannot sweep"));
            }
        };
        tokio::select! {
            biased;
            never = self.greet_nodes() => never,
            never = nodes => never,
            never = plugin => never,
        }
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
        let nodes: Vec<Token> =
            self.caller.host.bus.gather(&roll_call_address(&self.plugin), QUIET).await.map_err(unasked)?;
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
        match self.nodes.standings.lock().get(node) {
            Some(Standing::Swept(_)) => return Ok(()),
            Some(Standing::Failed(at, fault)) if *at >= asked => return Err(fault.clone()),
            _ => {}
        }
        // Boxed, so that a claim's pass does not carry its state.
        Box::pin(self.sweep(node)).await
    }

    async fn sweep(&self, node: &str) -> Result<(), Fault> {
        let began = Instant::now();
        let swept = self.review_node(node).await;
        let mut standings = self.nodes.standings.lock();
        // If it has come back again meanwhile, it is still due.
        if !matches!(standings.get(node), Some(Standing::Due(since)) if *since > began) {
            let standing = swept.clone().map_or_else(|fault| Standing::Failed(Instant::now(), fault), Standing::Swept);
            standings.insert(node.into(), standing);
        }
        swept.map(drop)
    }

    /// Gives the node's session.
    async fn review_node(&self, node: &str) -> Result<u64, Fault> {
        // The records come first, so that one which changes while the node answers is seen to have.
        let known = self.holds.on_node(node);
        let (memory, survey) = (self.memory.since().await?, self.caller.survey(node).await?);
        let mut volumes = Vec::new();
        for report in &survey.reports {
            volumes.push((self.name_for(node, report)?, Some(report)));
        }
        let reported: BTreeSet<_> = volumes.iter().map(|(name, _)| name.clone()).collect();
        volumes.extend(known.keys().filter(|name| !reported.contains(*name)).map(|name| (name.clone(), None)));

        let reviews = volumes.iter().map(|(name, report)| {
            let review = self.review_volume(node, &survey.machine, name, *report, (memory, known.get(name).copied()));
            tokio::time::timeout(PATIENCE, review)
        });
        let mut notices = Vec::new();
        for review in join_all(reviews).await.into_iter().flatten() {
            notices.extend(review?);
        }
        notices.extend(survey.strays.iter().map(|path| Notice {
            volume: path.rsplit('/').next().unwrap_or_default().into(),
            warning: Warning::new(
                Reason::UnexplainedMount,
                format!("no claim explains the mount at {path} on `{node}`"),
            ),
        }));
        if self.notices.post(node, notices) {
            self.volumes.wake_all();
        }
        Ok(survey.session)
    }

    /// The name that the node knows, unless that has since been given to another volume.
    fn name_for(&self, node: &str, Report { tenancy, .. }: &Report) -> Result<String, Fault> {
        let (name, id) = (tenancy.name.as_str(), &tenancy.volume.id);
        let spare = format!("lost-{}", short_hash(id));
        let is_taken = self.holds.get(name)?.is_some_and(|holds| holds.volume.id != *id);
        let is_there = self.holds.get(&spare)?.is_some_and(|holds| holds.nodes.contains_key(node));
        Ok(if is_taken || is_there { spare } else { name.into() })
    }

    /// Gives a notice if the node cannot clear away what it should.
    async fn review_volume(
        &self,
        node: &str,
        machine: &Machine,
        name: &str,
        report: Option<&Report>,
        (memory, revision): (u64, Option<u64>),
    ) -> Result<Option<Notice>, Fault> {
        let declared_off = |claim: &str| self.declared_off(&key(Claim::NAME, node, claim).ok()?);
        let stay_id = report.map(|report| report.tenancy.node.id.to_string());
        let review = |holds: Option<&Holds>| {
            let is_current = revision == Some(self.holds.revision(name));
            let is_written_off = stay_id.as_ref().is_some_and(|id| !matches!(self.written_off.get(id), Ok(None)));
            Review { node, machine, report, memory, is_written_off, is_current, declared_off: &declared_off }.of(holds)
        };
        // Nearly always there is nothing, and then a slow call on this volume is no reason to wait.
        if review(self.holds.get(name)?.as_ref()) == Findings::default() {
            return Ok(None);
        }
        let _lock = self.locks.lock(name).await;
        let stored = self.holds.settled(name).await?;
        let Findings { holds, adopted, tidy } = review(stored.as_ref());
        if let Some(holds) = &holds {
            if adopted {
                tracing::warn!(volume = name, node, "the node holds a volume that the records had lost");
                self.memory.adopt(&holds.volume.id, name).await?;
            }
            self.record(name, holds).await?;
            for (at, claim, _) in holds.all() {
                self.claims.wake(&key(Claim::NAME, at, claim)?);
            }
        }
        let Some(tenancy) = tidy else { return Ok(None) };
        // A write, even of an empty record, proves that this view is the newest, and gives the fence.
        let mut holds = holds.or(stored).unwrap_or_else(|| Holds::new(tenancy.volume.clone()));
        holds.calls += 1;
        self.holds.put(name, Some(&holds)).await?;
        let (fence, volume) = (self.holds.revision(name), short_hash(&tenancy.volume.id));
        self.record(name, &holds).await?;
        let failure = self.caller.order(node, Order { fence, tenancy, task: None }).await.err();
        if let (None, Some(id)) = (&failure, &stay_id) {
            self.written_off.put(id, None).await?;
        }
        Ok(failure.map(|failure| Notice {
            volume,
            warning: Warning::new(
                Reason::UnexplainedMount,
                format!("`{node}` cannot clear away an old mount: {}", failure.fault.message()),
            ),
        }))
    }

    /// A claim finishes its own release. These are the ones that a node reported, and that have no claim.
    async fn finish_releases(&self) -> Result<(), Fault> {
        let mut orphans = Vec::new();
        for (name, holds) in self.holds.all() {
            for (node, claim, _) in holds.all().filter(|(_, _, hold)| hold.releasing) {
                let claim = key(Claim::NAME, node, claim)?;
                orphans.extend(self.claims.newest(&claim)?.is_none().then(|| (name.clone(), claim)));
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
