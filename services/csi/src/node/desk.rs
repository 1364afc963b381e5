//! Taking one plugin's orders: one volume's at a time, on record first, and never an old one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_runtime::Store;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{Locks, failpoint};
use tokio::sync::watch;

use super::work::Worker;
use crate::calls::{Effect, Outcome, PROGRESS, Reply, short_hash};
use crate::machine::{Admission, Direction, Layer, Machine, Order, Site};

/// How many volumes that have left keep a fence of their own, at least. A node may see any number come and go.
const REMEMBERED: usize = 64;

type Pending = watch::Receiver<Reply>;

pub(super) struct Desk {
    pub(super) worker: Worker,
    /// Without the plugin's id for it, which has to be asked for.
    pub(super) machine: Machine,
    pub(super) session: AtomicU64,
    pub(super) connected_at: Mutex<Instant>,
    /// Shared by all plugins.
    sites: Arc<Store<Site>>,
    /// Sites with an outcome that is not on disk. Losing one only has a call made again, so a release does not wait for the disk twice.
    newer: Mutex<HashMap<String, Site>>,
    locks: Locks,
    /// Each volume's newest order, so that asking again joins it instead of repeating it.
    latest: Mutex<HashMap<String, (u64, Pending)>>,
    departures: AtomicUsize,
}

impl Desk {
    pub(super) fn new(worker: Worker, machine: Machine, sites: Arc<Store<Site>>) -> Self {
        let (newer, locks, latest, departures) = Default::default();
        let (session, connected_at) = (u64::from(fastrand::u32(..)).into(), Instant::now().into());
        Self { worker, machine, session, connected_at, sites, newer, locks, latest, departures }
    }

    fn own_site(&self, name: &str) -> Result<Option<Site>, Fault> {
        let newer = self.newer.lock().get(name).cloned();
        newer.map_or_else(|| self.sites.get(name), |site| Ok(Some(site)))
    }

    fn site(&self, name: &str) -> Result<Site, Fault> {
        match self.own_site(name)? {
            Some(site) => Ok(site),
            None => Ok(self.sites.get(&self.floor())?.unwrap_or_default()),
        }
    }

    /// The name of the site that stands for every volume without one.
    fn floor(&self) -> String {
        format!("{}.others", self.worker.plugin.id)
    }

    async fn forget_the_oldest(&self) -> Result<(), Fault> {
        let floor = self.floor();
        let _alone = self.locks.lock(&floor).await;
        let Some((fence, names)) = Site::fold(self.sites(), REMEMBERED) else { return Ok(()) };
        let fence = fence.max(self.site(&floor)?.fence);
        self.store(&floor, &Site { fence, ..Site::default() }).await?;
        for name in names.iter().filter(|name| **name != floor) {
            let _turn = self.locks.lock(name).await;
            if self.site(name).is_ok_and(|site| site.tenancy.is_none() && site.fence <= fence) {
                self.sites.put(name, None).await?;
                self.newer.lock().remove(name);
                // A newer order may be waiting for its turn.
                self.latest.lock().retain(|of, (ordered, _)| of != name || *ordered > fence);
            }
        }
        Ok(())
    }

    /// This plugin's, by name.
    pub(super) fn sites(&self) -> Vec<(String, Site)> {
        let (mut names, prefix) = (self.sites.names(), format!("{}.", self.worker.plugin.id));
        names.retain(|name| name.starts_with(&prefix));
        names.sort();
        // One that cannot be read holds up no other volume, and does not pass for one that has left.
        names.into_iter().filter_map(|name| self.own_site(&name).ok()?.map(|site| (name, site))).collect()
    }

    async fn store(&self, name: &str, site: &Site) -> Result<(), Fault> {
        self.sites.put(name, Some(site)).await?;
        self.newer.lock().remove(name);
        Ok(())
    }

    pub(super) async fn take(&self, order: &Order, call: pillion_bus::Call) {
        let name = format!("{}.{}", self.worker.plugin.id, short_hash(&order.tenancy.volume.id));
        let (mut pending, job) = self.join_or_start(&name, order.fence);
        let work = async {
            if let Some(job) = job {
                let _turn = self.locks.lock(&name).await;
                job.send_replace(self.obey(&name, order).await.unwrap_or_else(|failure| Reply::Ended(Err(failure))));
            }
        };
        let report = async {
            let _ = tokio::time::timeout(PROGRESS, pending.wait_for(|reply| !matches!(reply, Reply::Working)))
                .await
                .map(drop);
            let reply = pending.borrow().clone();
            call.reply(&reply).await;
        };
        futures::join!(work, report);
        // The first one counts too, or a service that is often restarted would never get to it.
        if order.tenancy.node.claims.is_empty()
            && self.departures.fetch_add(1, Ordering::Relaxed).is_multiple_of(REMEMBERED)
            && let Err(fault) = Box::pin(self.forget_the_oldest()).await
        {
            tracing::warn!(%fault, "cannot forget the volumes that have left");
        }
    }

    fn join_or_start(&self, name: &str, fence: u64) -> (Pending, Option<watch::Sender<Reply>>) {
        let mut latest = self.latest.lock();
        let known = latest.get(name);
        if let Some((_, pending)) = known.filter(|(known, _)| *known == fence) {
            return (pending.clone(), None);
        }
        let (job, pending) = watch::channel(Reply::Working);
        if known.is_none_or(|(known, _)| *known < fence) {
            latest.insert(name.into(), (fence, pending.clone()));
        }
        (pending, Some(job))
    }

    async fn obey(&self, name: &str, order: &Order) -> Outcome<Reply> {
        let mut site = self.site(name)?;
        let refusal = |effect: Effect, why| Err(effect.of(Fault::passing(Reason::StateUnavailable, why)));
        match site.admit(order, &self.machine.boot) {
            Admission::Obey => {}
            Admission::Moot => return Ok(Reply::Ended(Ok(()))),
            Admission::OtherBoot => return Ok(Reply::NotForMe(self.identify().await)),
            Admission::Stale => return refusal(Effect::NotSent, "the node has had a newer order for this volume"),
            Admission::Repeated => return refusal(Effect::Unknown, "the node's service was restarted during the call"),
        }
        let volume = order.tenancy.volume.id.as_str();
        self.worker.check_paths(&order.tenancy)?;
        for leftover in site.leftovers(order) {
            site.fence = order.fence;
            self.store(name, &site).await?;
            // Whatever became of this, the order's own call has not been made.
            self.worker.clear_away(volume, &leftover).await.map_err(|failure| failure.fault)?;
            tracing::info!(volume, path = leftover.path, "cleared away a mount that the controller has given up");
        }
        site.accept(order);
        self.store(name, &site).await?;
        let Some(task) = &order.task else { return Ok(Reply::Ended(Ok(()))) };

        let outcome = self.worker.carry_out(&order.tenancy, task, &site.mounted).await;
        tracing::info!(volume, ok = outcome.is_ok(), "{}", task.call);
        failpoint("after a step");
        site.tenancy.as_mut().map(|own| own.node.conclude(task, outcome.as_ref().err().map(|failure| failure.effect)));
        site.mounted.extend(outcome.clone().unwrap_or_default());
        self.newer.lock().insert(name.into(), site.clone());
        // This one lasts, and a restarted service must still know what to look after.
        if (task.call.layer, task.call.direction, outcome.is_ok()) == (Layer::Publish, Direction::Up, true) {
            let _ = self.store(name, &site).await;
        }
        Ok(Reply::Ended(outcome.map(drop)))
    }
}
