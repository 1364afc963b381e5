//! The node's half: it takes orders from controllers, one volume's at a time, and never an old one.

mod work;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use pillion_bus::{Bus, Call};
use pillion_runtime::{Host, Ledger, Locks, NodeArgs, Selector, WrongCall};
use pillion_schemas::{Fault, Reason, Token};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::calls::{Order, Outcome, PROGRESS, Request, node_address, return_address};
use crate::plugin::Plugin;
use work::Worker;

pub(crate) async fn serve(
    host: &Host,
    args: &NodeArgs,
    root: Option<PathBuf>,
    plugins: Vec<Plugin>,
) -> anyhow::Result<()> {
    let (name, mut unit) = (args.name()?, host.node_unit(args)?);
    let root = root.map_or_else(|| args.directory_of("csi-node").map(|directory| directory.join("volumes")), Ok)?;
    // The mount table has paths with their links resolved.
    let resolved = std::fs::create_dir_all(&root).and_then(|()| root.canonicalize());
    let root = resolved.with_context(|| format!("cannot use {} (--root)", root.display()))?;
    root.to_str().ok_or_else(|| WrongCall("--root must be UTF-8, as CSI's paths are".into()))?;

    unit.provide("csi-node", &Selector::Scope(name.clone()));
    let fences = Arc::new(unit.ledger("fence")?);
    let desks = plugins.into_iter().map(|plugin| {
        let worker = Worker { root: root.join(plugin.id.as_str()), plugin, secrets: host.secrets.clone() };
        Arc::new(Desk { worker, fences: fences.clone(), locks: Locks::default(), latest: Mutex::default() })
            .serve(&host.bus, &name)
    });
    unit.run_with(async { futures::future::try_join_all(desks).await.map(drop) }).await
}

type Pending = watch::Receiver<Option<Outcome>>;

/// Takes one plugin's orders.
struct Desk {
    worker: Worker,
    /// The highest fence obeyed for each volume. It is kept for good: a stale order may come at any time.
    fences: Arc<Ledger<u64>>,
    locks: Locks,
    /// Each volume's newest order, so that asking again joins it instead of repeating it.
    latest: Mutex<HashMap<String, (u64, Pending)>>,
}

impl Desk {
    async fn serve(self: Arc<Self>, bus: &Bus, node: &Token) -> anyhow::Result<()> {
        let plugin = &self.worker.plugin.id;
        let mut calls = bus.listen(&node_address(plugin, node.as_str())).await?;
        let greet = async {
            loop {
                let mut session = bus.session().await;
                bus.nudge(&return_address(plugin, node.as_str())).await;
                session.ended().await;
            }
        };
        let answer = async {
            let mut answers = JoinSet::new();
            loop {
                tokio::select! {
                    call = calls.next() => drop(answers.spawn(self.clone().answer(call))),
                    Some(_) = answers.join_next() => {}
                }
            }
        };
        tokio::select! {
            never = greet => never,
            never = answer => never,
        }
    }

    async fn answer(self: Arc<Self>, call: Call) {
        match call.request() {
            Ok(Request::Describe { volume_id, claim, needs_id }) => {
                call.reply(&self.worker.describe(&volume_id, &claim, needs_id).await).await
            }
            Ok(Request::Act(order)) => {
                let volume = format!("{}.{}", self.worker.plugin.id, work::short_hash(&order.volume.id));
                let (mut pending, job) = self.join_or_start(&volume, order.fence);
                let work = async {
                    if let Some(job) = job {
                        job.send_replace(Some(self.obey(&volume, &order).await));
                    }
                };
                let report = async {
                    let _ = tokio::time::timeout(PROGRESS, pending.wait_for(Option::is_some)).await.map(drop);
                    let outcome = pending.borrow().clone();
                    call.reply(&outcome).await;
                };
                futures::join!(work, report);
            }
            Err(error) => tracing::warn!(%error, "ignoring a call that cannot be read"),
        }
    }

    fn join_or_start(&self, volume: &str, fence: u64) -> (Pending, Option<watch::Sender<Option<Outcome>>>) {
        let mut latest = self.latest.lock();
        let known = latest.get(volume);
        if let Some((_, pending)) = known.filter(|(known, _)| *known == fence) {
            return (pending.clone(), None);
        }
        let (job, pending) = watch::channel(None);
        if known.is_none_or(|(known, _)| *known < fence) {
            latest.insert(volume.into(), (fence, pending.clone()));
        }
        (pending, Some(job))
    }

    async fn obey(&self, volume: &str, order: &Order) -> Outcome {
        let _turn = self.locks.lock(volume).await;
        if self.fences.get(volume)?.is_some_and(|highest| order.fence < highest) {
            return Err(
                Fault::passing(Reason::StateUnavailable, "the node has had a newer order for this volume").into()
            );
        }
        self.fences.put(volume, Some(&order.fence)).await?;
        let outcome = self.worker.carry_out(order).await;
        tracing::info!(volume = order.volume.id, ok = outcome.is_ok(), "{:?}", order.action);
        pillion_runtime::boundary("after a step");
        outcome
    }
}
