//! Executes one plugin's fenced requests: one at a time for each volume, on record first, and never a stale one.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use pillion_runtime::Store;
use pillion_schemas::kinds::Size;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{Locks, failpoint};
use tokio::sync::watch;
use tokio::time::Instant;

use super::mounter::Mounter;
use crate::machine::{Admission, Direction, Effect, FencedRequest, Layer, MachineId, NodeRecord};
use crate::paths::short_hash;
use crate::plugin::Outcome;
use crate::protocol::{HEARTBEAT, Reply};

/// At least this many volumes that have left keep a fence of their own. A node may see any number come and go.
const KEPT_FENCES: usize = 64;

type PendingReply = watch::Receiver<Reply>;

struct LatestRequest {
    fence: u64,
    /// A rewind of NATS can give one fence to two requests, and the second must not get the first one's reply.
    digest: u64,
    reply: PendingReply,
}

pub(super) struct NodeExecutor {
    pub(super) mounter: Mounter,
    /// The plugin's id for the node is left out here, since it has to be asked for.
    pub(super) machine: MachineId,
    pub(super) session: AtomicU64,
    pub(super) connected_at: Mutex<Instant>,
    /// The plugin last said these words of the volumes in a bad condition. Each goes by its short hash.
    pub(super) abnormal: Mutex<BTreeMap<String, String>>,
    /// The store has each plugin's prefix for new volumes, so that it outlasts a loss of NATS.
    pub(super) prefixes: Arc<Store<String>>,
    /// All plugins share this store.
    records: Arc<Store<NodeRecord>>,
    /// These outcomes are not on disk. Losing one only repeats a call, so a release need not wait for the disk twice.
    unsaved: Mutex<HashMap<String, NodeRecord>>,
    locks: Locks,
    /// Each volume's newest request is kept, so that asking again joins it instead of repeating it.
    latest: Mutex<HashMap<String, LatestRequest>>,
    departures: AtomicUsize,
}

impl NodeExecutor {
    pub(super) fn new(
        mounter: Mounter,
        machine: MachineId,
        records: Arc<Store<NodeRecord>>,
        prefixes: Arc<Store<String>>,
    ) -> Self {
        let (abnormal, unsaved, locks, latest, departures) = Default::default();
        let (session, connected_at) = (u64::from(fastrand::u32(..)).into(), Instant::now().into());
        Self {
            mounter,
            machine,
            session,
            connected_at,
            abnormal,
            prefixes,
            records,
            unsaved,
            locks,
            latest,
            departures,
        }
    }

    fn own_record(&self, name: &str) -> Result<Option<NodeRecord>, Fault> {
        let unsaved = self.unsaved.lock().get(name).cloned();
        unsaved.map_or_else(|| self.records.get(name), |record| Ok(Some(record)))
    }

    fn record(&self, name: &str) -> Result<NodeRecord, Fault> {
        match self.own_record(name)? {
            Some(record) => Ok(record),
            None => Ok(self.records.get(&self.others_name())?.unwrap_or_default()),
        }
    }

    /// The record with this name stands for every volume that has none of its own.
    fn others_name(&self) -> String {
        format!("{}.others", self.mounter.plugin.id)
    }

    async fn compact_records(&self) -> Result<(), Fault> {
        let others_name = self.others_name();
        let _lock = self.locks.lock(&others_name).await;
        let Some((fence, names)) = NodeRecord::compact(self.records_after(""), KEPT_FENCES) else { return Ok(()) };
        let fence = fence.max(self.record(&others_name)?.fence);
        self.store(&others_name, &NodeRecord { fence, ..NodeRecord::default() }).await?;
        for name in names.iter().filter(|name| **name != others_name) {
            let _lock = self.locks.lock(name).await;
            if self.record(name).is_ok_and(|record| record.view.is_none() && record.fence <= fence) {
                self.records.put(name, None).await?;
                self.unsaved.lock().remove(name);
                // A newer request may be waiting for the lock.
                self.latest.lock().retain(|of, newest| of != name || newest.fence > fence);
            }
        }
        Ok(())
    }

    /// Returns this plugin's records whose names come after this one, in order. Each is decoded only when it is reached.
    pub(super) fn records_after(&self, after: &str) -> impl Iterator<Item = (String, NodeRecord)> + use<'_> {
        let (mut names, prefix) = (self.records.names(), format!("{}.", self.mounter.plugin.id));
        names.retain(|name| name.starts_with(&prefix) && name.as_str() > after);
        names.sort();
        // A record that cannot be read holds up no other volume, and does not pass for one that has left.
        names.into_iter().filter_map(|name| self.own_record(&name).ok()?.map(|record| (name, record)))
    }

    pub(super) fn is_at_work_on(&self, name: &str) -> bool {
        self.locks.is_locked(name)
    }

    async fn store(&self, name: &str, record: &NodeRecord) -> Result<(), Fault> {
        self.records.put(name, Some(record)).await?;
        self.unsaved.lock().remove(name);
        Ok(())
    }

    /// With an `expansion`, the request's work is to grow the volume to that size, at that claim's target.
    pub(super) async fn handle(
        &self,
        request: &FencedRequest,
        expansion: Option<(&str, Size)>,
        call: pillion_bus::Call,
    ) {
        let name = format!("{}.{}", self.mounter.plugin.id, short_hash(&request.view.volume.id));
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one((request, expansion));
        let (mut pending, job) = self.join_or_start(&name, request.fence, digest);
        let work = async {
            if let Some(job) = job {
                let _lock = self.locks.lock(&name).await;
                let reply = self.execute(&name, request, expansion).await;
                job.send_replace(reply.unwrap_or_else(|failure| Reply::Ended(Err(failure))));
            }
        };
        let report = async {
            let ended = pending.wait_for(|reply| !matches!(reply, Reply::Working));
            drop(tokio::time::timeout(HEARTBEAT, ended).await);
            let reply = pending.borrow().clone();
            call.reply(&reply).await;
        };
        futures::join!(work, report);
        // The first departure counts too, or a service that is often restarted would never compact.
        if request.view.attachment.claims.is_empty()
            && self.departures.fetch_add(1, Ordering::Relaxed).is_multiple_of(KEPT_FENCES)
            && let Err(fault) = Box::pin(self.compact_records()).await
        {
            tracing::warn!(%fault, "cannot forget the volumes that have left");
        }
    }

    fn join_or_start(&self, name: &str, fence: u64, digest: u64) -> (PendingReply, Option<watch::Sender<Reply>>) {
        let mut latest = self.latest.lock();
        let known = latest.get(name);
        if let Some(known) = known.filter(|known| known.digest == digest) {
            return (known.reply.clone(), None);
        }
        let (job, pending) = watch::channel(Reply::Working);
        if known.is_none_or(|known| known.fence <= fence) {
            latest.insert(name.into(), LatestRequest { fence, digest, reply: pending.clone() });
        }
        (pending, Some(job))
    }

    async fn execute(&self, name: &str, request: &FencedRequest, expansion: Option<(&str, Size)>) -> Outcome<Reply> {
        let mut record = self.record(name)?;
        let refusal = |effect: Effect, why| Err(effect.of(Fault::passing(Reason::StateUnavailable, why)));
        match record.admit(request, &self.machine.boot) {
            Admission::Accept => {}
            Admission::Obsolete if expansion.is_none() => return Ok(Reply::Ended(Ok(None))),
            Admission::Obsolete => return refusal(Effect::NotSent, "the node has no record of the volume"),
            Admission::OtherBoot => return Ok(Reply::OtherBoot(self.identify().await)),
            Admission::Stale => return refusal(Effect::NotSent, "the node has had a newer order for this volume"),
            Admission::Repeated => {
                return refusal(Effect::Unknown, "the node's service was restarted during the call, or NATS went back");
            }
        }
        let volume = request.view.volume.id.as_str();
        self.mounter.check_paths(&request.view)?;
        let is_forced = request.operation.as_ref().is_some_and(|operation| operation.is_forced);
        for leftover in record.leftovers(request) {
            record.fence = request.fence;
            self.store(name, &record).await?;
            // However this ends, the request's own call has not been made.
            self.mounter.remove_leftover(&request.view, &leftover, is_forced).await.map_err(|failure| failure.fault)?;
            tracing::info!(volume, path = leftover.path, "cleared away a mount that the controller has given up");
        }
        record.accept(request);
        self.store(name, &record).await?;
        if let Some((claim, size)) = expansion {
            let outcome = self.mounter.expand(&request.view, claim, size).await;
            tracing::info!(volume, ok = outcome.is_ok(), "expand");
            failpoint("after a step");
            return Ok(Reply::Ended(outcome.map(|()| None)));
        }
        let Some(operation) = &request.operation else { return Ok(Reply::Ended(Ok(None))) };

        let outcome = self.mounter.carry_out(&request.view, operation, &record.mounted).await;
        tracing::info!(volume, ok = outcome.is_ok(), "{}", operation.call);
        failpoint("after a step");
        if let Some(view) = &mut record.view {
            view.attachment.record_outcome(operation, outcome.as_ref().err().map(|failure| failure.effect));
            view.attachment.record_remark(operation, outcome.as_ref().is_ok_and(|done| done.remark.is_some()));
        }
        record.mounted.extend(outcome.iter().flat_map(|done| done.mounted.clone()));
        self.unsaved.lock().insert(name.into(), record.clone());
        // A published volume lasts, and a restarted service must still know what to look after.
        if (operation.call.layer, operation.call.direction, outcome.is_ok()) == (Layer::Publish, Direction::Up, true) {
            let _ = self.store(name, &record).await;
        }
        Ok(Reply::Ended(outcome.map(|done| done.remark)))
    }
}
