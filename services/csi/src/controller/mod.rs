//! The controller of one plugin: its volumes, their claims, and the record of holds between them.

mod caller;
mod claims;
mod holds;
mod plan;
mod volumes;

use std::sync::Arc;

use pillion_runtime::{Host, Ledger, Locks, Resources, Selector, Waiters};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Fault, Key, Kind, Name, Reason, Token};

use crate::calls::return_address;
use crate::plugin::Plugin;
use holds::Holds;

/// What the passes of both kinds share. All of it goes by the `volume`'s name.
struct Shared {
    plugin: Token,
    volumes: Arc<Resources<Volume>>,
    holds: Ledger<Holds>,
    /// Held from reading the record until the call that was planned from it has ended.
    locks: Locks,
    on_volume: Waiters,
    on_node: Waiters,
}

impl Shared {
    fn volume_key(&self, name: &Name) -> Result<Key, Fault> {
        let key = Key::new(Volume::NAME, self.plugin.as_str(), name.as_str());
        key.map_err(|invalid| Fault::stalled(Reason::InvalidMessage, invalid.to_string()))
    }
}

pub(crate) async fn serve(host: &Host, plugin: Plugin) -> anyhow::Result<()> {
    let id = plugin.id.clone();
    let mut unit = host.cluster_unit(id.as_str());
    let volumes = unit.resources::<Volume>(&Selector::Scope(id.clone()))?;
    let claims = unit.resources::<Claim>(&Selector::NamePrefix(id.clone()))?;
    let shared = Arc::new(Shared {
        plugin: id.clone(),
        volumes: volumes.clone(),
        holds: unit.ledger("holds")?,
        locks: Locks::default(),
        on_volume: Waiters::default(),
        on_node: Waiters::default(),
    });
    let caller = caller::Caller { plugin, bus: host.bus.clone(), secrets: host.secrets.clone() };
    unit.reconcile(volumes, volumes::Volumes(shared.clone()));
    unit.reconcile(claims, claims::Claims { shared: shared.clone(), caller });

    let mut returns = host.bus.listen(&return_address(&id, "*")).await?;
    unit.run_with(async {
        loop {
            shared.on_node.wake(returns.next().await.last_token());
        }
    })
    .await
}
