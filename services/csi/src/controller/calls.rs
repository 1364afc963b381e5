//! Makes the controller's calls to the plugin's controller, over gRPC.

use pillion_csi_spec as csi;
use pillion_csi_spec::{Capabilities, Capacity, Nothing, controller_can, expands, plugin_can};
use pillion_schemas::kinds::Size;
use pillion_schemas::kinds::volume::{SecretUse, Topology};
use pillion_schemas::{Fault, Reason};
use tonic::Code;

use super::client::Client;
use crate::machine::{Attachment, Context, Direction, Effect, Growth, Made, Provision, VolumeSettings, check_place};
use crate::plugin::{Failure, Outcome, size_given, size_reached};

/// A plugin announces these capabilities as a whole, and for its controller.
pub(super) struct Announced {
    pub(super) plugin: Capabilities,
    pub(super) controller: Capabilities,
}

impl Announced {
    /// The hostpath driver, for one, grows volumes and does not say when. If it cannot online, it will refuse.
    pub(super) fn growth(&self) -> Growth {
        let is_online = self.plugin.has_expansion(expands::ONLINE);
        match self.controller.has(controller_can::EXPAND_VOLUME) {
            true if self.plugin.has_expansion(expands::OFFLINE) && !is_online => Growth::Offline,
            true => Growth::Online,
            false if is_online => Growth::OnNodes,
            false => Growth::Never,
        }
    }
}

fn topology(places: Vec<csi::Topology>) -> Topology {
    Topology(places.into_iter().map(|place| place.segments).filter(|segments| !segments.is_empty()).collect())
}

fn advise_on_kept_volume(failure: Failure) -> Failure {
    if failure.code != Some(Code::AlreadyExists) {
        return failure;
    }
    let hint = "If the volume was kept, apply it with its old size and settings, and then grow it. For a new one, use another name";
    Failure { fault: failure.fault.with_hint(hint), ..failure }
}

impl Client {
    /// A plugin with no controller announces nothing for it.
    pub(super) async fn announced(&self) -> Result<Announced, Fault> {
        let (plugin, mut identity) = (&self.plugin, self.plugin.identity());
        let services = plugin.ask("GetPluginCapabilities", identity.get_plugin_capabilities(Nothing {}));
        let (probed, services) = futures::join!(plugin.probe(), services);
        let (services, mut controller) = (probed.and(services)?, Capabilities::default());
        if services.has(plugin_can::CONTROLLER_SERVICE) {
            controller = plugin
                .ask("ControllerGetCapabilities", plugin.controller().controller_get_capabilities(Nothing {}))
                .await?;
        }
        Ok(Announced { plugin: services, controller })
    }

    /// An attach gives the context for the node's calls, and a detach gives none.
    pub(super) async fn attach(
        &self,
        to: Direction,
        volume: &VolumeSettings,
        attachment: &Attachment,
        is_forced: bool,
    ) -> Outcome<Option<Context>> {
        let nameless = || Fault::stalled(Reason::StateUnavailable, "the hold has no node id");
        let node_id = attachment.machine.node_id.as_ref().map(String::from).ok_or_else(nameless)?;
        let (plugin, mut controller) = (&self.plugin, self.plugin.controller());
        let secrets = self.plugin.secrets.for_call(volume, SecretUse::Attach).await?;
        let outcome = if to == Direction::Down {
            let request = csi::Detach { volume_id: volume.id.clone(), node_id, secrets };
            let call = controller.controller_unpublish_volume(plugin.timed(request, is_forced));
            plugin.send("ControllerUnpublishVolume", attachment.id, call).await.map(|_| None)
        } else {
            let request = csi::Attach {
                volume_id: volume.id.clone(),
                node_id,
                volume_capability: volume.capability(),
                readonly: attachment.attach_read_only,
                secrets,
                volume_context: volume.context.clone(),
            };
            let call = controller.controller_publish_volume(plugin.timed(request, is_forced));
            let attached = plugin.send("ControllerPublishVolume", attachment.id, call).await;
            attached.map(|attached| Some(attached.publish_context))
        };
        // The call is needless if the plugin, since the hold was taken, has stopped announcing it.
        let is_withdrawn = |can: Announced| !can.controller.has(controller_can::PUBLISH_UNPUBLISH_VOLUME);
        match outcome {
            Err(failure) if failure.is_unimplemented() && self.announced().await.is_ok_and(is_withdrawn) => Ok(None),
            outcome => outcome,
        }
    }

    pub(super) async fn create(&self, provision: &Provision, volume: &VolumeSettings) -> Outcome<Made> {
        let asked = provision.order.create.capacity;
        match self.create_at_least(asked, provision, volume).await {
            // The name may be this volume's own from when it was asked for smaller, by a create whose answer or record
            // was lost. Any size will then do, since the volume is grown next.
            Err(taken) if taken.code == Some(Code::AlreadyExists) => {
                let found = self.create_at_least(Size(1), provision, volume).await;
                let found = found.map_err(|failure| if failure.effect == Effect::Unknown { failure } else { taken })?;
                Ok(Made { asked: asked.min(found.capacity), ..found })
            }
            outcome => outcome,
        }
    }

    async fn create_at_least(
        &self,
        asked: Size,
        Provision { name, order, .. }: &Provision,
        volume: &VolumeSettings,
    ) -> Outcome<Made> {
        let (plugin, mut controller) = (&self.plugin, self.plugin.controller());
        let secrets = self.plugin.secrets.for_call(volume, SecretUse::Create).await?;
        let places = Vec::from_iter(order.create.topology.0.iter().cloned().map(|segments| csi::Topology { segments }));
        let placing = csi::Placing { requisite: places.clone(), preferred: places };
        let as_ordered = VolumeSettings { attachment_mode: order.attachment_mode, ..volume.clone() };
        let request = csi::NewVolume {
            name: name.clone(),
            capacity_range: Capacity::at_least(asked.0),
            volume_capabilities: Vec::from_iter(as_ordered.capability()),
            parameters: order.create.parameters.clone(),
            secrets,
            accessibility_requirements: Some(placing).filter(|placing| !placing.requisite.is_empty()),
        };
        let call = controller.create_volume(plugin.timed(request, false));
        let made =
            plugin.send("CreateVolume", name, call).await.map_err(advise_on_kept_volume)?.volume.unwrap_or_default();
        if made.volume_id.is_empty() {
            return Err(Effect::Partial.of(Fault::stalled(Reason::PluginError, "CreateVolume said OK, but gave no id")));
        }
        // A volume that is smaller than was asked for is grown next.
        let capacity = size_given(made.capacity_bytes, asked);
        let topology = topology(made.accessible_topology);
        check_place(&order.create.topology, &topology).map_err(|fault| Effect::Partial.of(fault))?;
        Ok(Made {
            id: made.volume_id,
            context: made.volume_context,
            topology,
            asked: asked.min(capacity),
            capacity,
            expansion: None,
            is_uneven: false,
        })
    }

    /// Returns the new size, and whether the nodes have to grow the volume too.
    pub(super) async fn expand(&self, volume: &VolumeSettings, size: Size) -> Outcome<(Size, bool)> {
        let (plugin, mut controller) = (&self.plugin, self.plugin.controller());
        let secrets = self.plugin.secrets.for_call(volume, SecretUse::Expand).await?;
        let request = csi::Expand {
            volume_id: volume.id.clone(),
            capacity_range: Capacity::at_least(size.0),
            secrets,
            volume_capability: volume.capability(),
        };
        let call = controller.controller_expand_volume(plugin.timed(request, false));
        let expanded = plugin.send("ControllerExpandVolume", &volume.id, call).await?;
        let given = size_reached("ControllerExpandVolume", expanded.capacity_bytes, size)?;
        Ok((given, expanded.node_expansion_required))
    }

    pub(super) async fn destroy(&self, volume: &VolumeSettings) -> Outcome {
        let (plugin, mut controller) = (&self.plugin, self.plugin.controller());
        let secrets = self.plugin.secrets.for_call(volume, SecretUse::Create).await?;
        let request = csi::Destroy { volume_id: volume.id.clone(), secrets };
        plugin.send("DeleteVolume", &volume.id, controller.delete_volume(plugin.timed(request, false))).await.map(drop)
    }

    pub(super) async fn validate(&self, volume: &VolumeSettings) -> Outcome<csi::Validation> {
        let secrets = self.plugin.secrets.for_call(volume, SecretUse::Create).await?;
        let request = csi::Validate {
            volume_id: volume.id.clone(),
            volume_context: volume.context.clone(),
            volume_capabilities: Vec::from_iter(volume.capability()),
            secrets,
        };
        let mut controller = self.plugin.controller();
        let call = controller.validate_volume_capabilities(request);
        let answer = self.plugin.query("ValidateVolumeCapabilities", call).await?;
        Ok(csi::Validation { message: self.plugin.secrets.hide(&answer.message), ..answer })
    }

    pub(super) async fn look_up(&self, volume_id: &str) -> Result<csi::Entry, Fault> {
        let request = csi::Lookup { volume_id: volume_id.into() };
        self.plugin.ask("ControllerGetVolume", self.plugin.controller().controller_get_volume(request)).await
    }

    /// Returns where the volume is. If its spec does not say, the plugin may.
    pub(super) async fn topology_of(&self, volume: &VolumeSettings, can: &Announced) -> Topology {
        let can_tell = can.plugin.has(plugin_can::VOLUME_ACCESSIBILITY_CONSTRAINTS)
            && can.controller.has(controller_can::GET_VOLUME);
        if !can_tell || !volume.topology.0.is_empty() {
            return volume.topology.clone();
        }
        let found = self.look_up(&volume.id).await.ok().and_then(|entry| entry.volume);
        topology(found.unwrap_or_default().accessible_topology)
    }
}
