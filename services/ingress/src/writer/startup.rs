//! One scan of all marked entries, before a leader's first pass, since their marks may show what NATS has lost.
//!
//! A writer that is restarted across a rewind has no memory, and its records have gone back with the messages.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use parking_lot::Mutex;
use pillion_bus::{Bus, Stream};
use pillion_consul::{ConfigEntry, Listing};
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::marks::{MessageMark, OWNER};
use pillion_consul_config::{Address, EntryId, list_scope};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::{Fault, Key, Kind, Reason, Severity, Stamp};
use pillion_sys::Watched;
use tokio::sync::Notify;

use super::Writer;
use super::read::empty_if_unsupported;
use crate::declaration::writable_kinds;
use crate::identity::Identity;
use crate::order::Facts;
use crate::plan::protocols::is_only_our_protocol;

const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct StartupScan {
    /// The id of the stream of desired messages.
    pub(super) stream: u64,
    /// The entries that were made for a resource, and may be missing from its record.
    pub(super) unrecorded: Mutex<HashMap<Key, Vec<Identity>>>,
    /// The newest message that an entry shows and the records lacked.
    pub(super) lost: Option<Stamp>,
    /// The resources that had a marked entry. They are kept only if a message was lost.
    pub(super) marked: HashSet<Key>,
}

/// The scan of this term, or why there is none yet.
#[derive(Default)]
pub(super) struct LatestScan {
    result: Watched<Option<Result<Arc<StartupScan>, Fault>>>,
    wanted: Notify,
}

impl LatestScan {
    pub(super) fn clear(&self) {
        self.result.set(None);
    }

    /// All who wait share one new try, so that no pass reports a fault that is over.
    pub(super) async fn get(&self) -> Result<Arc<StartupScan>, Fault> {
        let mut found = self.result.get().clone().filter(Result::is_ok);
        loop {
            if let Some(found) = found {
                return found;
            }
            let changed = self.result.changed();
            self.wanted.notify_one();
            changed.await;
            found = self.result.get().clone();
        }
    }
}

impl Writer {
    /// `recorded` has the stamp of each record, from before any new message was accepted.
    pub(super) async fn run_startup_scan(&self, bus: &Bus, recorded: HashMap<Key, Stamp>) -> Infallible {
        loop {
            let result = self.scan_entries(bus, &recorded).await.map(Arc::new);
            let is_done = result.is_ok();
            self.scan.result.set(Some(result));
            if is_done {
                drop(recorded);
                return std::future::pending().await;
            }
            let _ = tokio::time::timeout(RETRY, self.scan.wanted.notified()).await;
        }
    }

    async fn scan_entries(&self, bus: &Bus, recorded: &HashMap<Key, Stamp>) -> Result<StartupScan, Fault> {
        let stream = bus.incarnation(Stream::Desired).await.map_err(|error| {
            Fault::passing(Reason::StateUnavailable, format!("cannot read the id of NATS's stream: {error}"))
        })?;
        let mut scan = StartupScan { stream: stream.id, ..StartupScan::default() };
        self.scan_scope(&mut scan, recorded, &list_scope(self.cache.consul.tenancy())).await?;

        // Other namespaces are searched only for a resource that has had an entry, and has none here.
        let (owners, mut partitions) = (self.store.owners(&self.cache.primary), BTreeSet::new());
        for key in owners.iter().filter(|key| !scan.marked.contains(*key)) {
            let addresses = self.store.get(key)?.owned.into_iter().filter_map(|owned| owned.address());
            partitions.extend(addresses.map(|address| address.tenancy.partition));
        }
        for partition in partitions {
            let scope = Tenancy::new(partition.as_deref(), Some(Listing::ALL_NAMESPACES));
            match self.scan_scope(&mut scan, recorded, &scope).await {
                Err(fault) if fault.severity == Severity::Passing => return Err(fault),
                Err(fault) => tracing::warn!(%fault, "cannot list the entries of every namespace"),
                Ok(()) => {}
            }
        }
        match scan.lost {
            Some(lost) => self.hold_back_unmarked(&mut scan, recorded, owners, lost).await?,
            None => scan.marked = HashSet::new(),
        }
        // A kill may have left steps that were never begun, or that are over.
        match self.store.change().await? {
            Some(change) => self.set_members(&change.steps),
            None => self.store.clear_change().await.map(|()| self.set_members(&[]))?,
        }
        Ok(scan)
    }

    async fn scan_scope(
        &self,
        scan: &mut StartupScan,
        recorded: &HashMap<Key, Stamp>,
        scope: &Tenancy,
    ) -> Result<(), Fault> {
        let declared =
            self.with_graph(|graph| Vec::from_iter(graph.of_kind(EntryKind::Other).map(|id| id.address().kind)));
        let kinds = BTreeSet::from_iter(writable_kinds().map(String::from).chain(declared));
        let list = async |kind: &String| empty_if_unsupported(self.cache.scan(kind, scope).await.map(Some));
        let lists = try_join_all(kinds.iter().map(list)).await?;
        for entry in lists.into_iter().flatten().flatten() {
            self.add_to_scan(scan, recorded, &entry);
        }
        Ok(())
    }

    fn add_to_scan(&self, scan: &mut StartupScan, recorded: &HashMap<Key, Stamp>, entry: &ConfigEntry) {
        let Some(key) = self.marked_key(entry) else { return };
        let (records, unrecorded) = (self.records.of(&key), scan.unrecorded.get_mut());
        let shown = MessageMark::of(entry).filter(|mark| mark.stream == scan.stream).map(MessageMark::boundary);
        if let Some(shown) = shown {
            let was_behind = recorded.get(&key).is_some_and(|stamp| stamp.precedes(shown));
            let is_on_hold = records.world_shows(&key, shown).is_err();
            if is_on_hold {
                self.withdraw(&key);
            }
            if is_on_hold || was_behind {
                scan.lost = scan.lost.into_iter().chain([shown]).max_by_key(|stamp| stamp.generation);
                let facts = (key.kind.as_str() == Ingress::NAME).then(|| Facts::of(&EntryId::of(entry), entry));
                let defaults = facts.iter().flat_map(Facts::links).map(|service| Identity::Defaults(service.address()));
                unrecorded.entry(key.clone()).or_default().extend(defaults);
            }
        }
        let may_be_ours = shown.is_some() || records.stamp(&key).is_some();
        if may_be_ours && !self.holds(&key, entry).unwrap_or(false) {
            unrecorded.entry(key.clone()).or_default().push(Identity::Entry(Address::of(entry)));
        }
        scan.marked.insert(key);
    }

    /// An entry with no marks may have been orphaned by a lost message, so it no longer counts as drift.
    async fn hold_back_unmarked(
        &self,
        scan: &mut StartupScan,
        recorded: &HashMap<Key, Stamp>,
        owners: Vec<Key>,
        lost: Stamp,
    ) -> Result<(), Fault> {
        let is_behind = |key: &Key| recorded.get(key).is_some_and(|own| own.precedes(lost));
        for key in owners.into_iter().filter(|key| !scan.marked.contains(key) && is_behind(key)) {
            if self.records.of(&key).world_shows(&key, lost).is_err() {
                self.withdraw(&key);
            }
            self.store.set_owned(&key, Vec::new()).await?;
        }
        // Only defaults that pillion created are kept, since the token need not be able to read others by name.
        let defaults = self.search(&[SERVICE_DEFAULTS], OWNER).await?;
        let ours = defaults.iter().filter(|entry| is_only_our_protocol(entry, &self.owner));
        let (ours, implied) = (HashSet::<EntryId>::from_iter(ours.map(EntryId::of)), self.cache.implied_tenancy());
        for identities in scan.unrecorded.get_mut().values_mut() {
            identities
                .retain(|one| !matches!(one, Identity::Defaults(service) if !ours.contains(&implied.id(service))));
        }
        Ok(())
    }
}
