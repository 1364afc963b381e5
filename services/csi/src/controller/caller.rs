//! The controller's calls: to the plugin's controller over gRPC, and to nodes over NATS.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::Error;
use pillion_csi_spec::{Attach, CONTROLLER_SERVICE, Capabilities, Detach, Nothing};
use pillion_runtime::Runtime;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::{Fault, Kind, Reason};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use crate::calls::{Context, Effect, Outcome, Reply, Request, Survey, Volume, node_address};
use crate::machine::{Direction, Machine, OnNode, Order};
use crate::plugin::{Plugin, timed};

/// A node says something well within this, however long its plugin takes.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Caller {
    pub(super) plugin: Plugin,
    pub(super) host: Runtime,
    /// Rung when a node is back: a question sent while it was away will get no answer.
    returns: Mutex<HashMap<String, Arc<Notify>>>,
}

/// What there is under a node's name.
pub(super) enum Presence {
    Service(Machine),
    /// Its CSI service is silent, but its node agent is not.
    AgentOnly,
    Silent,
}

impl Caller {
    pub(super) fn new(plugin: Plugin, host: Runtime) -> Self {
        Self { plugin, host, returns: Mutex::default() }
    }

    /// Those of the plugin's controller; none if it has no controller.
    pub(super) async fn capabilities(&self) -> Result<Capabilities, Fault> {
        let plugin = &self.plugin;
        plugin.probe().await?;
        let services =
            plugin.ask("GetPluginCapabilities", plugin.identity().get_plugin_capabilities(Nothing {})).await?;
        if !services.has(CONTROLLER_SERVICE) {
            return Ok(Capabilities::default());
        }
        plugin.ask("ControllerGetCapabilities", plugin.controller().controller_get_capabilities(Nothing {})).await
    }

    /// Attaches, which gives the context for the node's calls, or detaches.
    pub(super) async fn attach(
        &self,
        direction: Direction,
        volume: &Volume,
        node: &OnNode,
    ) -> Outcome<Option<Context>> {
        let nameless = || Fault::stalled(Reason::StateUnavailable, "the hold has no node id");
        let node_id = node.machine.node_id.as_ref().map(String::from).ok_or_else(nameless)?;
        let (secrets, mut controller) = (volume.secrets(&self.host.secrets).await?, self.plugin.controller());
        if direction == Direction::Down {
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

    /// Sends an order until it has ended. Gives the machine instead, if that is not the boot that the order is for.
    pub(super) async fn order(&self, node: &str, order: Order) -> Outcome<Option<Machine>> {
        let request = Request::Act(order.into());
        match self.ask(node, &request).await? {
            Reply::NotForMe(machine) => return Ok(Some(machine)),
            Reply::Ended(outcome) => return outcome.map(|()| None),
            Reply::Working => {}
        }
        // The node's own deadline for the plugin ends this. Only the plugin can vouch for what was begun.
        loop {
            let fault = match self.ask(node, &request).await {
                Ok(Reply::Working) => continue,
                Ok(Reply::Ended(Ok(()))) => return Ok(None),
                Ok(Reply::Ended(Err(failure))) if failure.effect.is_an_answer() => return Err(failure),
                Ok(Reply::Ended(Err(failure))) | Err(failure) => failure.fault,
                Ok(Reply::NotForMe(_)) => {
                    Fault::passing(Reason::NodeUnreachable, format!("`{node}` has started again"))
                }
            };
            return Err(Effect::Unknown.of(fault));
        }
    }

    /// An order whose loss the next sweep makes good.
    pub(super) async fn send(&self, node: &str, order: Order) {
        self.host.bus.tell(&node_address(&self.plugin.id, node), &Request::Act(order.into())).await;
    }

    /// All pages as one.
    pub(super) async fn survey(&self, node: &str) -> Result<Survey, Fault> {
        let mut whole: Survey = self.question(node, &Request::Survey { after: String::new() }).await?;
        while let Some(after) = whole.next.take() {
            let page: Survey = self.question(node, &Request::Survey { after }).await?;
            whole.reports.extend(page.reports);
            whole.next = page.next;
        }
        Ok(whole)
    }

    /// Silence counts only if the question got out.
    pub(super) async fn presence(&self, node: &str) -> Result<Presence, Fault> {
        let unasked = |error| self.unreachable(node, error).fault;
        match self.call(node, &Request::Identify).await {
            Err(Error::NoResponders | Error::Timeout) => {}
            answer => return answer.map(Presence::Service).map_err(unasked),
        }
        let has_agent = self.host.is_present(Node::NAME, node).await.map_err(unasked)?;
        Ok(if has_agent { Presence::AgentOnly } else { Presence::Silent })
    }

    pub(super) async fn question<T: DeserializeOwned>(&self, node: &str, request: &Request) -> Result<T, Fault> {
        self.ask::<Result<T, Fault>>(node, request).await.map_err(|failure| failure.fault)?
    }

    pub(super) fn has_returned(&self, node: &str) {
        self.returns.lock().remove(node).inspect(|bell| bell.notify_waiters());
    }

    async fn ask<T: DeserializeOwned>(&self, node: &str, request: &Request) -> Outcome<T> {
        self.call(node, request).await.map_err(|error| self.unreachable(node, error))
    }

    async fn call<T: DeserializeOwned>(&self, node: &str, request: &Request) -> Result<T, Error> {
        let (bell, address) =
            (self.returns.lock().entry(node.into()).or_default().clone(), node_address(&self.plugin.id, node));
        // A moment's grace: the node may have got the question just as it came back.
        let lost = async {
            bell.notified().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        tokio::select! {
            biased;
            answer = self.host.bus.call(&address, request, NODE_TIMEOUT) => answer,
            () = lost => Err(Error::Other("it has only just come back".into())),
        }
    }

    fn unreachable(&self, node: &str, error: Error) -> crate::calls::Failure {
        let plugin = &self.plugin.id;
        let (effect, problem) = match error {
            Error::Denied(denial) => return Effect::Unknown.of(Fault::stalled(Reason::NatsDenied, denial.to_string())),
            Error::NoResponders => (Effect::NotSent, format!("no CSI service for `{plugin}` runs on `{node}`")),
            error => (Effect::Unknown, format!("cannot reach the CSI service on `{node}`: {error}")),
        };
        let hint = format!(
            "Run `pillion serve csi node --node {node} --plugin {plugin}=unix:///PATH` there. If that machine is off for certain, \
             `pillion volume detach {plugin} VOLUME {node} --node-is-off` frees what it holds"
        );
        effect.of(Fault::passing(Reason::NodeUnreachable, problem).with_hint(hint))
    }
}
