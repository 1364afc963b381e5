//! The controller's calls: to the plugin's controller over gRPC, and to nodes over NATS.

use std::time::Duration;

use pillion_bus::{Bus, Error};
use pillion_csi_spec::{Attach, CONTROLLER_SERVICE, Detach, Nothing, PUBLISH_READONLY, PUBLISH_UNPUBLISH_VOLUME};
use pillion_runtime::Secrets;
use pillion_schemas::{Fault, Key, Reason};
use serde::de::DeserializeOwned;

use super::holds::{Direction, Hold, Layer, OnNode};
use crate::calls::{Action, Context, Effect, Order, Outcome, Placement, Request, Volume, node_address};
use crate::plugin::{Plugin, timed};

/// A node says something well within this, however long its plugin takes.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Caller {
    pub(super) plugin: Plugin,
    pub(super) bus: Bus,
    pub(super) secrets: Secrets,
}

impl Caller {
    /// Where the claim would go, and whether to attach read-only. A node that does not answer gets no hold.
    pub(super) async fn place(&self, claim: &Key, volume: &Volume) -> Result<(Placement, bool), Fault> {
        let plugin = &self.plugin;
        plugin.probe().await?;
        let mut can = pillion_csi_spec::Capabilities::default();
        if plugin
            .ask("GetPluginCapabilities", plugin.identity().get_plugin_capabilities(Nothing {}))
            .await?
            .has(CONTROLLER_SERVICE)
        {
            can = plugin
                .ask("ControllerGetCapabilities", plugin.controller().controller_get_capabilities(Nothing {}))
                .await?;
        }
        let request = Request::Describe {
            volume_id: volume.id.clone(),
            claim: claim.name.to_string(),
            needs_id: can.has(PUBLISH_UNPUBLISH_VOLUME),
        };
        let placement: Result<Placement, Fault> =
            self.ask_node(claim, &request).await.map_err(|failure| failure.fault)?;
        Ok((placement?, volume.is_read_only() && can.has(PUBLISH_READONLY)))
    }

    /// Attaches, which gives the context for the node's calls, or detaches.
    pub(super) async fn controller(&self, call: Direction, volume: &Volume, node: &OnNode) -> Outcome<Option<Context>> {
        let Some(node_id) = node.node_id.as_ref().map(String::from) else { return Ok(None) };
        let (secrets, mut controller) = (volume.secrets(&self.secrets).await?, self.plugin.controller());
        if call == Direction::Down {
            let request = Detach { volume_id: volume.id.clone(), node_id, secrets: secrets.clone() };
            let answer = controller.controller_unpublish_volume(timed(request)).await;
            return self.plugin.judge("ControllerUnpublishVolume", &secrets, answer).map(|_| None);
        }
        let request = Attach {
            volume_id: volume.id.clone(),
            node_id,
            volume_capability: volume.capability(),
            readonly: node.attach_read_only,
            secrets: secrets.clone(),
            volume_context: volume.context.clone(),
        };
        let answer = controller.controller_publish_volume(timed(request)).await;
        self.plugin.judge("ControllerPublishVolume", &secrets, answer).map(|attached| Some(attached.publish_context))
    }

    pub(super) async fn node(
        &self,
        claim: &Key,
        fence: u64,
        call: (Layer, Direction),
        volume: &Volume,
        node: &OnNode,
        hold: &Hold,
    ) -> Outcome {
        let request = Request::Act(Box::new(Order {
            fence,
            action: match call {
                (Layer::Publish, Direction::Up) => Action::Publish,
                (Layer::Publish, Direction::Down) => Action::Unpublish,
                (_, Direction::Up) => Action::Stage,
                (_, Direction::Down) => Action::Unstage,
            },
            volume: volume.clone(),
            publish_context: node.publish_context.clone(),
            staging_path: node.staging_path.clone(),
            target_path: hold.target_path.clone(),
            read_only: hold.read_only,
        }));
        if let Some(outcome) = self.ask_node(claim, &request).await? {
            return outcome;
        }
        // The node's own deadline for the plugin ends this. If it restarts meanwhile, it knows
        // nothing of the first try, so no failure from here on can vouch for that one.
        loop {
            match self.ask_node::<Option<Outcome>>(claim, &request).await.and_then(Option::transpose) {
                Ok(None) => {}
                Ok(Some(())) => return Ok(()),
                Err(failure) if matches!(failure.effect, Effect::Refused | Effect::Partial) => {
                    return Err(Effect::Partial.of(failure.fault));
                }
                Err(failure) => return Err(Effect::Unknown.of(failure.fault)),
            }
        }
    }

    async fn ask_node<T: DeserializeOwned>(&self, claim: &Key, request: &Request) -> Outcome<T> {
        let (plugin, node) = (&self.plugin.id, &claim.scope);
        self.bus.call(&node_address(plugin, node.as_str()), request, NODE_TIMEOUT).await.map_err(|error| {
            let (effect, problem) = match error {
                Error::NoResponders => (Effect::NotSent, format!("no CSI service for `{plugin}` runs on `{node}`")),
                error => (Effect::Unknown, format!("cannot reach the CSI service on `{node}`: {error}")),
            };
            let hint =
                format!("Run `pillion serve csi node --node {node} --plugin {plugin}=unix:///PATH` on that node");
            effect.of(Fault::passing(Reason::NodeUnreachable, problem).with_hint(hint))
        })
    }
}
