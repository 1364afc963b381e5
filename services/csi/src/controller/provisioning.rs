//! Carries out a volume's own steps, which make, grow and destroy it. Each call is checkpointed, like a claim's.

use futures::future::join_all;
use pillion_csi_spec::{controller_can, plugin_can};
use pillion_schemas::kinds::Size;
use pillion_schemas::kinds::volume::VolumeSpec;
use pillion_schemas::{Fault, Reason};
use pillion_sys::failpoint;

use super::Controller;
use super::client::Executed;
use super::steps::{Done, view};
use crate::machine::{Effect, FencedRequest, Made, Order, VolumeRecord, VolumeSettings, VolumeStep, check_mode};
use crate::paths::short_hash;
use crate::plugin::Outcome;
use crate::protocol::Request;

fn not_made() -> Fault {
    Fault::passing(Reason::StateUnavailable, "the volume is not on record as made")
}

fn effect_of<T: Clone>(outcome: &Outcome<T>) -> Result<T, Effect> {
    outcome.as_ref().cloned().map_err(|failure| failure.effect)
}

/// Some plugins allow a name no more than 63 bytes, of lower-case letters, digits and hyphens. The hash keeps names
/// apart that look the same once they fit that.
fn name_in_plugin(prefix: &str, plugin: &str, name: &str) -> String {
    let plain = |text: &str, most| -> String {
        text.chars().take(most).map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }).collect()
    };
    format!("{}-{}-{}", plain(prefix, 20), plain(name, 28), &short_hash(&format!("{prefix}.{plugin}.{name}"))[..12])
}

impl Controller {
    /// The caller holds the volume's lock.
    pub(super) async fn provide(
        &self,
        name: &str,
        spec: &VolumeSpec,
        stored: Option<&VolumeRecord>,
        step: VolumeStep,
    ) -> Done {
        let volume = VolumeSettings::of(spec, stored.and_then(VolumeRecord::made));
        let mut record = VolumeRecord::for_hold(stored, &volume);
        match step {
            VolumeStep::Create(order) => self.create(name, record, &volume, order).await,
            VolumeStep::Expand(size) => {
                self.expand(name, record, &volume, size).await.map_err(|fault| taken_back(fault, stored))
            }
            VolumeStep::ExpandOn { node, .. } => {
                // The node's call needs the secret that the spec names now.
                (record.volume.secret, record.volume.secrets) = (volume.secret, volume.secrets);
                self.expand_if_due(name, record, &node).await.map_err(|fault| taken_back(fault, stored))
            }
            VolumeStep::Note(made) => {
                *record.made_mut().ok_or_else(not_made)? = made;
                self.save(name, &record).await
            }
            VolumeStep::Destroy => self.destroy(name, record, &volume).await,
            VolumeStep::Forget => self.forget(name, record).await,
        }
    }

    pub(super) async fn forget(&self, name: &str, mut record: VolumeRecord) -> Done {
        if let Some(provision) = &record.provision {
            let id = provision.made.as_ref().map(|made| &made.id);
            tracing::warn!(name = provision.name, id, "leaving a volume that pillion has asked the plugin to make");
        }
        if let Some((id, growth)) = record.made().and_then(|made| Some((made.id.clone(), made.unfinished_growth()?))) {
            self.metadata.change(|metadata| drop(metadata.unfinished.insert(id, growth))).await?;
        }
        record.forget();
        self.save(name, &record).await
    }

    /// The prefix keeps two installations that share a storage from making, and destroying, each other's volumes.
    pub(super) fn prefix(&self) -> Result<Option<String>, Fault> {
        Ok(self.volume_prefix.as_ref().map(ToString::to_string).or(self.metadata.get()?.volume_prefix.clone()))
    }

    /// Chooses a prefix if there is none, and no node remembers one. It sweeps, so the caller must hold no volume's lock.
    pub(super) async fn ensure_prefix(&self) -> Done {
        if self.prefix()?.is_some() {
            return Ok(());
        }
        self.grants.until_open().await?;
        let chosen = format!("pillion-{:08x}", fastrand::u32(..));
        self.metadata.change(|metadata| _ = metadata.volume_prefix.get_or_insert(chosen)).await?;
        join_all(self.nodes.reported().iter().map(|(node, _)| self.sweep_again(node))).await;
        Ok(())
    }

    async fn create(&self, name: &str, mut record: VolumeRecord, volume: &VolumeSettings, order: Order) -> Done {
        let (can, unable) = (self.client.announced().await?, |what| Err(Fault::stalled(Reason::PluginUnable, what)));
        if !can.controller.has(controller_can::CREATE_DELETE_VOLUME) {
            return unable("the plugin cannot make volumes; give the `external_id` of one that exists");
        }
        if !order.create.topology.0.is_empty() && !can.plugin.has(plugin_can::VOLUME_ACCESSIBILITY_CONSTRAINTS) {
            return unable("the plugin knows no topology; remove `create.topology`");
        }
        check_mode(volume, can.controller.has(controller_can::SINGLE_NODE_MULTI_WRITER))?;
        let prefix =
            self.prefix()?.ok_or_else(|| Fault::passing(Reason::StateUnavailable, "there is no prefix yet"))?;
        let before = record.begin_create(name_in_plugin(&prefix, self.plugin.as_str(), name), order);
        self.save(name, &record).await?;
        let provision = record.provision.take().ok_or_else(not_made)?;
        let outcome = self.client.create(&provision, volume).await;
        failpoint("after a call");
        record.provision = provision.after_create(before, effect_of(&outcome));
        let metadata = self.metadata.get()?;
        let unfinished = record.made().and_then(|made| metadata.unfinished.get_key_value(&made.id));
        if let Some((made, (_, growth))) = record.made_mut().zip(unfinished) {
            made.resume(growth.clone());
        }
        self.save(name, &record).await?;
        if let Some((id, _)) = unfinished {
            self.metadata.change(|metadata| drop(metadata.unfinished.remove(id))).await?;
        }
        outcome.map(drop).map_err(|failure| failure.fault)
    }

    async fn expand(&self, name: &str, mut record: VolumeRecord, volume: &VolumeSettings, size: Size) -> Done {
        record.calls += 1;
        record.made_mut().ok_or_else(not_made)?.is_uneven = true;
        self.save(name, &record).await?;
        let outcome = self.client.expand(volume, size).await;
        failpoint("after a call");
        record.made_mut().ok_or_else(not_made)?.after_expand(size, effect_of(&outcome));
        self.save(name, &record).await?;
        outcome.map(drop).map_err(|failure| failure.fault)
    }

    /// Has the node do its part of an expansion, if that is still to do. The caller holds the volume's lock.
    pub(super) async fn expand_if_due(&self, name: &str, mut record: VolumeRecord, node: &str) -> Done {
        let Some(VolumeStep::ExpandOn { claim, .. }) = record.expansion_due_on(node) else { return Ok(()) };
        self.nodes.check_reported(node)?;
        record.calls += 1;
        self.save(name, &record).await?;
        let (attachment, size) =
            (&record.nodes[node], record.made().and_then(Made::on_nodes).ok_or_else(not_made)?.size());
        let view = view(name, &record.volume, attachment.clone())?;
        let request = FencedRequest { fence: self.fence(name)?, view, operation: None }.into();
        let outcome = match self.client.execute(node, Request::Expand { request, claim, size }).await {
            Ok(Executed::Done(_)) => Ok(()),
            Ok(Executed::OtherBoot(machine)) => Err(self.other_boot(node, attachment, &machine)),
            Err(failure) => Err(failure.fault),
        };
        failpoint("after a call");
        record.made_mut().ok_or_else(not_made)?.after_expand_on(node, outcome.is_err());
        self.save(name, &record).await?;
        outcome
    }

    async fn destroy(&self, name: &str, mut record: VolumeRecord, volume: &VolumeSettings) -> Done {
        let volume = &VolumeSettings { id: record.made().ok_or_else(not_made)?.id.clone(), ..volume.clone() };
        let before = record.begin_destroy().ok_or_else(not_made)?;
        self.save(name, &record).await?;
        let outcome = self.client.destroy(volume).await;
        failpoint("after a call");
        record.provision = record.provision.take().and_then(|it| it.after_destroy(before, effect_of(&outcome).err()));
        self.save(name, &record).await?;
        if record.provision.is_none() {
            tracing::warn!(id = volume.id, "destroyed a volume and its data, as `on_delete` says");
            return Ok(());
        }
        outcome.map_err(|failure| failure.fault)
    }
}

/// Adds the way out of an expansion that does not end.
fn taken_back(fault: Fault, record: Option<&VolumeRecord>) -> Fault {
    let Some(made) = record.and_then(VolumeRecord::made).filter(|_| fault.reason != Reason::NodeUnreachable) else {
        return fault;
    };
    let hint = format!(
        "{}. Or give up by setting `capacity` back to {}; the storage may have grown all the same",
        fault.hint(),
        made.asked
    );
    fault.with_hint(hint)
}
