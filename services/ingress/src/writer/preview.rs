//! Answering `pillion diff` from the writer's own planner.

use std::convert::Infallible;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use pillion_bus::Bus;
use pillion_consul_config::defaults::{PROXY_DEFAULTS, SERVICE_DEFAULTS, proxy_defaults_address, service_protocol};
use pillion_consul_config::marks;
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::{Change, Desired, Fault, Invalid, Key, Reason};

use super::Writer;
use super::read::Source;
use crate::gateway::Service;
use crate::history::Refusals;
use crate::identity::Identity;
use crate::plan::Seen;
use crate::plan::simulate::simulate;
use crate::preview::{Preview, PreviewRequest, address};
use crate::store::RollbackState;

const MOST_AT_ONCE: usize = 16;

impl Writer {
    pub(super) async fn serve_previews(&self, bus: &Bus) -> Infallible {
        let Ok(mut calls) = bus.listen(&address(self.cache.primary.as_str())).await else {
            return std::future::pending().await;
        };
        let mut answers = FuturesUnordered::new();
        loop {
            tokio::select! {
                call = calls.next(), if answers.len() < MOST_AT_ONCE => answers.push(async move {
                    let Ok(request) = call.request() else { return };
                    let failed = |fault| Preview { writes: Vec::new(), obstacle: Some(fault) };
                    call.reply(&self.preview(request).await.unwrap_or_else(failed)).await;
                }),
                Some(()) = answers.next() => {}
            }
        }
    }

    async fn preview(&self, PreviewRequest { key, body, beside }: PreviewRequest) -> Result<Preview, Fault> {
        let invalid = |invalid: Invalid| Fault::stalled(Reason::InvalidMessage, invalid.to_string());
        let key: Key = key.parse().map_err(invalid)?;
        let change = Desired::decode::<Ingress>(&key, body.as_bytes()).map_err(invalid)?.change;
        let (last, held) = self.resources.live(&key)?.map(|live| (live.spec, live.held)).unzip();
        let held = held.unwrap_or_default();
        let (stale, want) = match change {
            Change::Apply(spec) => {
                (&held - &Identity::all(&key, &spec, &self.cache.implied_tenancy()), Want::Present(spec))
            }
            Change::Delete => (held, Want::Gone(last)),
            Change::Orphan => return Ok(Preview::default()),
        };
        let goal = Goal { key, want, stale };
        let mut seen = self.read(&goal, Source::Consul, &Refusals::default()).await?;
        let is_beside = |name: &str| beside.iter().any(|other| other == name);
        seen.peers.values_mut().for_each(|peers| peers.retain(|peer| !is_beside(peer.resource.name.as_str())));
        seen.peers.values_mut().flatten().for_each(|peer| peer.is_prepared = true);
        seen.nearby.gateways.retain(|gateway| !marks::resource_of(gateway, &self.owner).is_some_and(is_beside));
        seen.stored.rollback = RollbackState::default();
        let mut preview = simulate(goal.wanted(), &mut seen);
        if let Some(spec) = goal.wanted().filter(|_| !preview.writes.is_empty()) {
            self.cache.check(&seen.gateway(spec, spec.entry.clone())).await?;
            if !spec.manage_protocols && preview.obstacle.is_none() {
                preview.obstacle = self.foreseen_mismatch(&seen).await;
            }
        }
        Ok(preview)
    }

    /// The planner leaves this check to Consul, since the token need not be able to read services' defaults.
    async fn foreseen_mismatch(&self, seen: &Seen) -> Option<Fault> {
        for Service { address, protocol: wanted } in seen.services.values() {
            let global = self.get(Source::Cache, PROXY_DEFAULTS, &proxy_defaults_address(address, &seen.implied)).await;
            let defaults = self.get(Source::Cache, SERVICE_DEFAULTS, address).await;
            let actual = service_protocol(defaults.ok().flatten().as_ref(), global.ok().flatten().as_ref());
            if actual != wanted.to_string() {
                let problem = format!(
                    "the listener for `{}`{} is {wanted}, and as far as the token can read, that service is {actual}",
                    address.name, address.tenancy
                );
                return Some(Fault::stalled(Reason::ProtocolMismatch, problem));
            }
        }
        None
    }
}
