//! The controller of one plugin: its volumes, their claims, and the record of holds between them.

mod attachments;
mod book;
mod caller;
mod claims;
mod grants;
mod memory;
mod nodes;
mod notices;
mod review;
mod steps;
mod sweep;
mod volumes;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use pillion_runtime::{Resources, Runtime, Selector, Store, Waiters};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Fault, Key, Kind, Reason, Segment};
use pillion_sys::Locks;
use tokio::sync::Notify;

use crate::plugin::Plugin;
pub(crate) use notices::Boards;

/// The topic of the claims that wait for the plugin's controller. No node has this name.
const PLUGIN: &str = "*";

/// What the passes of both kinds, and the sweep, share. Volumes go by the `volume` resource's name.
struct Controller {
    plugin: Segment,
    caller: caller::Caller,
    volumes: Arc<Resources<Volume>>,
    claims: Arc<Resources<Claim>>,
    holds: book::Book,
    /// Held from reading a volume's record until the call that was planned from it has ended.
    locks: Locks,
    receipts: Store<steps::Receipt>,
    /// By id, the stays that ended without their node, until it has cleared them away.
    written_off: Store<bool>,
    memory: memory::Memory,
    /// The highest fence that this process has given out.
    last_order: AtomicU64,
    nodes: nodes::Nodes,
    grants: grants::Grants,
    /// Rung when a node's word has put a release on record that may have no claim to finish it.
    releases_found: Notify,
    notices: notices::Notices,
    on_volume: Waiters,
    on_node: Waiters,
}

fn key(kind: &str, scope: &str, name: &str) -> Result<Key, Fault> {
    Key::new(kind, scope, name).map_err(|invalid| Fault::stalled(Reason::InvalidMessage, invalid.to_string()))
}

impl Controller {
    fn volume_key(&self, name: &str) -> Result<Key, Fault> {
        key(Volume::NAME, self.plugin.as_str(), name)
    }

    /// The `volume` resource, if it is there and may be claimed.
    fn declared(&self, name: &str) -> Result<Option<crate::calls::Volume>, Fault> {
        let key = self.volume_key(name)?;
        let live = self.volumes.live(&key)?.filter(|_| self.volumes.check_current(&key).is_ok());
        Ok(live.filter(|live| live.held.contains(&live.spec.external_id)).map(|live| live.spec.into()))
    }
}

pub(crate) async fn serve(host: &Runtime, plugin: Plugin, boards: Boards) -> anyhow::Result<()> {
    let id = plugin.id.clone();
    let mut manager = host.cluster_manager(id.as_str());
    let controller = Arc::new(Controller {
        caller: caller::Caller::new(plugin, host.clone()),
        volumes: manager.resources(&Selector::Scope(id.clone()))?,
        claims: manager.resources(&Selector::NamePrefix(id.clone()))?,
        // The nodes' first words make a damaged one anew, and its claims speak for those that are silent.
        holds: book::Book::new(manager.cache("holds")?),
        locks: Locks::default(),
        receipts: manager.store("receipt")?,
        written_off: manager.store("written-off")?,
        memory: memory::Memory::new(&mut manager)?,
        last_order: AtomicU64::default(),
        nodes: nodes::Nodes::new(),
        grants: grants::Grants::default(),
        releases_found: Notify::new(),
        notices: notices::Notices { boards, plugin: id.clone() },
        on_volume: Waiters::default(),
        on_node: Waiters::default(),
        plugin: id,
    });
    manager.reconcile(controller.volumes.clone(), volumes::Volumes::new(controller.clone()));
    manager.reconcile(controller.claims.clone(), claims::Claims(controller.clone()));
    let (sweeper, period) = (controller.clone(), host.resync);
    manager.background_task(move || sweeper.clone().sweep_for_ever(period));
    manager
        .run_with(async {
            loop {
                controller.caller.plugin.returned().await;
                controller.on_node.wake(PLUGIN);
            }
        })
        .await
}
