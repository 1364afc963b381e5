//! The controller of one plugin reconciles its `volumes` and `claims`, which share a record for each volume in `store`.
//!
//! A claim's pass carries out `steps`, once `grants` has made sure that no silent node may have the volume. A volume's
//! pass carries out those in `provisioning`. Beside the passes, `sweep` asks the nodes what they hold, and `repair` corrects the records or the node.

mod calls;
mod claims;
mod client;
mod grants;
mod holds;
mod listing;
mod metadata;
mod namesakes;
mod nodes;
mod provisioning;
mod repair;
mod steps;
mod store;
mod sweep;
mod validation;
mod volumes;
mod warnings;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use pillion_runtime::{Resources, Runtime, Selector, Store, Waiters};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Fault, Key, Kind, Reason, Segment};
use pillion_sys::Locks;
use tokio::sync::Notify;

use crate::machine::VolumeSettings;
use crate::plugin::Plugin;
pub(crate) use warnings::WarningCollector;

/// Claims that wait for the plugin's controller use this topic, which is no node's name.
const PLUGIN: &str = "*";

/// The passes of both kinds and the sweep share this state. A volume goes by the name of its `volume` resource.
struct Controller {
    plugin: Segment,
    /// The operator has chosen this prefix for the names of new volumes.
    volume_prefix: Option<Segment>,
    client: client::Client,
    volumes: Arc<Resources<Volume>>,
    claims: Arc<Resources<Claim>>,
    store: store::VolumeStore,
    /// A volume's lock is held from reading its record until the call that was planned from it has ended.
    locks: Locks,
    receipts: Store<steps::Receipt>,
    /// An attachment that ended without its node has its id here until the node has cleared it away.
    written_off: Store<bool>,
    metadata: metadata::MetadataStore,
    /// This process has given out no higher fence.
    last_request: AtomicU64,
    nodes: nodes::NodeTracker,
    grants: grants::GrantGuard,
    namesakes: namesakes::Namesakes,
    sweep_queue: sweep::SweepQueue,
    /// The sweep signals here that a node's report has put a release on record that may have no claim to finish it.
    releases_found: Notify,
    /// These claims have displaced another's hold since the last resync. Once is all, or two would take turns at once.
    displacers: Mutex<HashSet<Key>>,
    /// A claim waits for room on each of these nodes.
    full_nodes: Mutex<HashSet<String>>,
    warnings: WarningCollector,
    on_volume: Waiters,
    on_node: Waiters,
}

fn claim_key(node: &str, name: &str) -> Result<Key, Fault> {
    key(Claim::NAME, node, name)
}

fn key(kind: &str, scope: &str, name: &str) -> Result<Key, Fault> {
    Key::new(kind, scope, name).map_err(|invalid| Fault::stalled(Reason::InvalidMessage, invalid.to_string()))
}

impl Controller {
    fn volume_key(&self, name: &str) -> Result<Key, Fault> {
        key(Volume::NAME, self.plugin.as_str(), name)
    }

    /// Returns the `volume` resource's settings, if it is there and may be claimed.
    fn declared(&self, name: &str) -> Result<Option<VolumeSettings>, Fault> {
        let key = self.volume_key(name)?;
        let live = self.volumes.live(&key)?.filter(|_| self.volumes.check_current(&key).is_ok());
        let Some(live) = live else { return Ok(None) };
        let record = if live.spec.create.is_some() { self.store.get(name)? } else { None };
        let made = record.as_ref().and_then(|record| record.provision.as_ref()?.usable());
        Ok(Some(VolumeSettings::of(&live.spec, made)).filter(|volume| live.held.contains(&volume.id)))
    }
}

pub(crate) async fn serve(
    runtime: &Runtime,
    plugin: Plugin,
    volume_prefix: Option<Segment>,
    collector: WarningCollector,
) -> anyhow::Result<()> {
    let id = plugin.id.clone();
    let mut manager = runtime.cluster_manager(id.as_str());
    let controller = Arc::new(Controller {
        client: client::Client::new(plugin, runtime.clone()),
        volumes: manager.resources(&Selector::Scope(id.clone()))?,
        claims: manager.resources(&Selector::NamePrefix(id.clone()))?,
        // The nodes' first reports and a repeated create make a damaged record anew. Its claims speak for silent nodes.
        store: store::VolumeStore::new(manager.cache("holds")?),
        locks: Locks::default(),
        receipts: manager.store("receipt")?,
        written_off: manager.store("written-off")?,
        metadata: metadata::MetadataStore::new(&mut manager)?,
        last_request: AtomicU64::default(),
        nodes: nodes::NodeTracker::default(),
        grants: grants::GrantGuard::default(),
        namesakes: namesakes::Namesakes::default(),
        sweep_queue: sweep::SweepQueue::new(),
        releases_found: Notify::new(),
        warnings: collector,
        on_volume: Waiters::default(),
        on_node: Waiters::default(),
        displacers: Mutex::default(),
        full_nodes: Mutex::default(),
        plugin: id,
        volume_prefix,
    });
    manager.reconcile(controller.volumes.clone(), volumes::Volumes::new(controller.clone()));
    manager.reconcile(controller.claims.clone(), claims::Claims(controller.clone()));
    let (sweeper, period) = (controller.clone(), runtime.resync);
    manager.background_task(move || sweeper.clone().sweep_forever(period));
    let wake_when_the_plugin_returns = async {
        loop {
            controller.client.plugin.returned().await;
            controller.on_node.wake(PLUGIN);
        }
    };
    manager.run_with(wake_when_the_plugin_returns).await
}
