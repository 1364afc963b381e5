//! One scan of all marked gateways, before a leader's first pass, since their marks may show what NATS has lost.
//!
//! A writer that is restarted across a rewind has no memory, and its records have gone back with the messages.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::{Bus, Stream};
use pillion_consul::{ConfigEntry, Listing, empty_if_enterprise_only};
use pillion_consul_config::marks::{self, MessageMark};
use pillion_consul_config::{Address, entry_id, list_scope};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::{Fault, Name, Reason, Severity, Stamp};
use tokio::sync::{Notify, watch};

use super::Writer;
use crate::gateway::{is_only_our_protocol, routes};
use crate::identity::Identity;

const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct StartupScan {
    /// The id of the stream of desired messages.
    pub(super) stream: u64,
    /// The entries that were made for a resource, and may be missing from its record.
    pub(super) unrecorded: Mutex<HashMap<Name, Vec<Identity>>>,
    /// The newest message that a gateway shows and the records lacked.
    pub(super) lost: Option<Stamp>,
    /// The resources that had a marked gateway. They are kept only if a message was lost.
    pub(super) marked: HashSet<Name>,
}

/// The scan of this term, or why there is none yet.
#[derive(Default)]
pub(super) struct LatestScan {
    result: watch::Sender<Option<Result<Arc<StartupScan>, Fault>>>,
    wanted: Notify,
}

impl LatestScan {
    pub(super) fn clear(&self) {
        self.result.send_replace(None);
    }

    /// All who wait share one new try, so that no pass reports a fault that is over.
    pub(super) async fn get(&self) -> Result<Arc<StartupScan>, Fault> {
        let mut result = self.result.subscribe();
        let mut found = result.borrow_and_update().clone().filter(Result::is_ok);
        loop {
            if let Some(found) = found {
                return found;
            }
            self.wanted.notify_one();
            let _ = result.changed().await;
            found = result.borrow_and_update().clone();
        }
    }
}

impl Writer {
    /// `recorded` has the stamp of each record, from before any new message was accepted.
    pub(super) async fn run_startup_scan(&self, bus: &Bus, recorded: HashMap<Name, Stamp>) -> Infallible {
        loop {
            let result = self.scan_gateways(bus, &recorded).await.map(Arc::new);
            let is_done = result.is_ok();
            self.scan.result.send_replace(Some(result));
            if is_done {
                drop(recorded);
                return std::future::pending().await;
            }
            let _ = tokio::time::timeout(RETRY, self.scan.wanted.notified()).await;
        }
    }

    async fn scan_gateways(&self, bus: &Bus, recorded: &HashMap<Name, Stamp>) -> Result<StartupScan, Fault> {
        let stream = bus.incarnation(Stream::Desired).await.map_err(|error| {
            Fault::passing(Reason::StateUnavailable, format!("cannot read the id of NATS's stream: {error}"))
        })?;
        let mut scan = StartupScan { stream: stream.id, ..StartupScan::default() };
        let gateways = self.cache.scan(ENTRY_KIND, &list_scope(self.cache.consul.tenancy())).await;
        for gateway in empty_if_enterprise_only(gateways.map(Some))?.into_iter().flatten() {
            self.add_to_scan(&mut scan, recorded, &gateway);
        }

        // Other namespaces are searched only for a resource that has had an entry, and has none here.
        let mut partitions = BTreeSet::new();
        for name in self.store.owners().iter().filter(|name| !scan.marked.contains(*name)) {
            let ids = self.store.get(name)?.owned.into_iter().filter_map(|owned| owned.id);
            partitions.extend(ids.map(|id| Tenancy::split(&id).0.partition));
        }
        for partition in partitions {
            let scope = Tenancy::new(partition.as_deref(), Some(Listing::ALL_NAMESPACES));
            match self.cache.scan(ENTRY_KIND, &scope).await {
                Ok(gateways) => gateways.for_each(|gateway| self.add_to_scan(&mut scan, recorded, &gateway)),
                Err(fault) if fault.severity == Severity::Passing => return Err(fault),
                Err(fault) => tracing::warn!(%fault, "cannot list the gateways of every namespace"),
            }
        }
        let Some(lost) = scan.lost else { return Ok(StartupScan { marked: HashSet::new(), ..scan }) };

        // An entry with no marks may have been orphaned by a lost message, so it no longer counts as drift.
        let is_behind = |name: &Name| recorded.get(name).is_some_and(|own| own.precedes(lost));
        let unmarked = self.store.owners().into_iter().filter(|name| !scan.marked.contains(name) && is_behind(name));
        for key in unmarked.filter_map(|name| self.key_of(name.as_str())) {
            if self.resources.world_shows(&key, lost).is_err() {
                self.leave_peers(&key);
            }
            self.store.set_owned(&key.name, Vec::new()).await?;
        }
        // Only defaults that pillion created are kept, since the token need not be able to read others by name.
        let (_, defaults) = self.list_everything().await?;
        let ours = defaults.iter().filter(|entry| is_only_our_protocol(entry, &self.owner));
        let ours: HashSet<_> = ours.map(entry_id).collect();
        for identities in scan.unrecorded.get_mut().values_mut() {
            identities.retain(|one| !matches!(one, Identity::Defaults(service) if !ours.contains(&service.identity())));
        }
        Ok(scan)
    }

    fn add_to_scan(&self, scan: &mut StartupScan, recorded: &HashMap<Name, Stamp>, gateway: &ConfigEntry) {
        let Some(key) = marks::resource_of(gateway, &self.owner).and_then(|name| self.key_of(name)) else { return };
        let unrecorded = scan.unrecorded.get_mut();
        let shown = MessageMark::of(gateway).filter(|mark| mark.stream == scan.stream).map(MessageMark::boundary);
        if let Some(shown) = shown {
            let was_behind = recorded.get(&key.name).is_some_and(|stamp| stamp.precedes(shown));
            let is_on_hold = self.resources.world_shows(&key, shown).is_err();
            if is_on_hold {
                self.leave_peers(&key);
            }
            if is_on_hold || was_behind {
                scan.lost = scan.lost.into_iter().chain([shown]).max_by_key(|stamp| stamp.generation);
                let defaults = routes(gateway).map(|(service, _)| Identity::Defaults(Address::parse(&service)));
                unrecorded.entry(key.name.clone()).or_default().extend(defaults);
            }
        }
        let may_be_ours = shown.is_some() || self.resources.stamp(&key).is_some();
        if may_be_ours && !self.holds(&key, gateway).unwrap_or(false) {
            unrecorded.entry(key.name.clone()).or_default().push(Identity::Gateway(Address::of(gateway)));
        }
        scan.marked.insert(key.name);
    }
}
