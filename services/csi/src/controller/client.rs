//! Makes the controller's calls to nodes, over NATS.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::Error;
use pillion_runtime::Runtime;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::{Fault, Kind, Reason};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use crate::machine::{Effect, FencedRequest, MachineId};
use crate::plugin::{Failure, Outcome, Plugin};
use crate::protocol::{HEARTBEAT, Remark, Reply, Request, Survey, node_address};

/// A node says something well within this, however long its plugin takes.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) enum Executed {
    Done(Remark),
    /// The request was for another boot than this machine's.
    OtherBoot(MachineId),
}

pub(super) struct Client {
    pub(super) plugin: Plugin,
    pub(super) runtime: Runtime,
    /// A node's return is signalled here, since a call that was sent while it was away will get no answer.
    returns: Mutex<HashMap<String, Arc<Notify>>>,
}

pub(super) enum Presence {
    Service(MachineId),
    /// The node's CSI service is silent, but its node agent is not.
    AgentOnly,
    Silent,
}

impl Client {
    pub(super) fn new(plugin: Plugin, runtime: Runtime) -> Self {
        Self { plugin, runtime, returns: Mutex::default() }
    }

    /// Sends a request until it has ended.
    pub(super) async fn execute(&self, node: &str, request: Request) -> Outcome<Executed> {
        let rebooted = || Fault::passing(Reason::NodeUnreachable, format!("`{node}` has started again"));
        let mut has_begun = false;
        // The node's own deadline for the plugin ends this loop.
        loop {
            match self.ask(node, &request).await {
                Ok(Reply::Working) => has_begun = true,
                Ok(Reply::Ended(Ok(remark))) => return Ok(Executed::Done(remark)),
                Ok(Reply::OtherBoot(machine)) if !has_begun => return Ok(Executed::OtherBoot(machine)),
                Ok(Reply::OtherBoot(_)) => return Err(Effect::Unknown.of(rebooted())),
                Ok(Reply::Ended(Err(failure))) | Err(failure) => {
                    // Only the plugin can vouch for a call that has begun.
                    let is_known = !has_begun || failure.effect.is_an_answer();
                    return Err(if is_known { failure } else { Effect::Unknown.of(failure.fault) });
                }
            }
        }
    }

    /// Sends a request without waiting. If it is lost, the next sweep sends it again.
    pub(super) async fn send(&self, node: &str, request: FencedRequest) {
        self.runtime.bus.tell(&node_address(&self.plugin.id, node), &Request::Act(request.into())).await;
    }

    /// Returns all pages of the node's survey as one.
    pub(super) async fn survey(&self, node: &str, prefix: Option<String>) -> Result<Survey, Fault> {
        let mut whole: Survey = self.query(node, &Request::Survey { after: String::new(), prefix }).await?;
        while let Some(after) = whole.next.take() {
            let page: Survey = self.query(node, &Request::Survey { after, prefix: None }).await?;
            whole.reports.extend(page.reports);
            whole.next = page.next;
        }
        Ok(whole)
    }

    /// Silence counts only if the question got out.
    pub(super) async fn presence(&self, node: &str) -> Result<Presence, Fault> {
        let unasked = |error| self.unreachable(node, error).fault;
        match self.call(node, &Request::Identify, NODE_TIMEOUT).await {
            Err(Error::NoResponders | Error::Timeout) => {}
            answer => return answer.map(Presence::Service).map_err(unasked),
        }
        let has_agent = self.runtime.is_present(Node::NAME, node).await.map_err(unasked)?;
        Ok(if has_agent { Presence::AgentOnly } else { Presence::Silent })
    }

    /// Asks what the node has to ask its plugin, which may be slow. Meanwhile the node must keep showing that it is alive.
    pub(super) async fn query_plugin<T: DeserializeOwned>(&self, node: &str, request: &Request) -> Result<T, Fault> {
        let limit = self.plugin.timeouts.query_timeout + NODE_TIMEOUT;
        let silence = async {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                self.call::<MachineId>(node, &Request::Identify, NODE_TIMEOUT).await?;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = self.call::<Result<T, Fault>>(node, request, limit) => answer,
            silence = silence => silence,
        };
        answer.map_err(|error| self.unreachable(node, error).fault)?
    }

    async fn query<T: DeserializeOwned>(&self, node: &str, request: &Request) -> Result<T, Fault> {
        self.ask::<Result<T, Fault>>(node, request).await.map_err(|failure| failure.fault)?
    }

    pub(super) fn note_return(&self, node: &str) {
        self.returns.lock().remove(node).inspect(|returned| returned.notify_waiters());
    }

    async fn ask<T: DeserializeOwned>(&self, node: &str, request: &Request) -> Outcome<T> {
        self.call(node, request, NODE_TIMEOUT).await.map_err(|error| self.unreachable(node, error))
    }

    async fn call<T: DeserializeOwned>(&self, node: &str, request: &Request, limit: Duration) -> Result<T, Error> {
        let returned = self.returns.lock().entry(node.into()).or_default().clone();
        let address = node_address(&self.plugin.id, node);
        // The wait is for a node that got the call just as it came back.
        let lost = async {
            returned.notified().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        tokio::select! {
            biased;
            answer = self.runtime.bus.call(&address, request, limit) => answer,
            () = lost => Err(Error::Other("it has only just come back".into())),
        }
    }

    fn unreachable(&self, node: &str, error: Error) -> Failure {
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
