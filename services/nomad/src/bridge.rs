//! The service's loop: read the nodes, ask the resolver, and pin.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use futures::StreamExt;
use pillion_client::{Fleet, StoredResource};
use pillion_nomad_api::{Node, NodeMeta, NodeStub, Nomad};
use pillion_runtime::Runtime;
use pillion_schemas::kinds::image::Role;
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::failpoint;
use tokio::sync::Notify;

use crate::filter::NodeFilter;
use crate::images::{Images, role_name};
use crate::meta::ImageMeta;
use crate::plan::{PinState, Resolution, Supported, image_spec, plan, resolution};
use crate::states::{NodeState, PinStates};
use crate::versions::Versions;
use crate::{CONCURRENCY, ROLES};

/// Two passes are at least this far apart, however much changes.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Bridge {
    pub(crate) runtime: Runtime,
    pub(crate) nomad: Nomad,
    pub(crate) versions: Versions,
    pub(crate) images: Images,
    /// If this is not set, the bridge only reports.
    pub(crate) may_pin: Option<NodeFilter>,
    pub(crate) states: PinStates,
}

/// What was observed of a node is kept until its index moves, or a resync is due.
struct CachedNode {
    index: u64,
    at: Instant,
    /// This is `None` for a node that runs no proxies.
    seen: Result<Option<Seen>, Fault>,
}

struct Seen {
    node: Node,
    meta: NodeMeta,
    supported: Supported,
}

/// The key is a node's id.
type Cache = BTreeMap<String, CachedNode>;

impl Bridge {
    pub(crate) async fn run(self: Rc<Self>) -> Infallible {
        let nodes_changed = Notify::new();
        tokio::select! {
            never = self.run_passes(&nodes_changed) => never,
            never = self.watch_nodes(&nodes_changed) => never,
        }
    }

    /// Each query is left to finish: Nomad counts an abandoned one against its limit of connections until its wait is over.
    async fn watch_nodes(&self, changed: &Notify) -> Infallible {
        let mut last = 0;
        loop {
            let index = self.nomad.nodes(last).await.map_or(0, |(_, index)| index);
            if std::mem::replace(&mut last, index) != index {
                changed.notify_one();
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn run_passes(&self, nodes_changed: &Notify) -> Infallible {
        let (mut cache, _shown) = (Cache::new(), self.states.while_active());
        loop {
            let changes = self.images.status_changes().await;
            let problem = self.pass(&mut cache).await.err().map(|problem| problem.to_string());
            let changes = changes.ok().filter(|_| problem.is_none());
            self.runtime.report_health(problem.or_else(|| self.states.denial()));
            tokio::time::sleep(PAUSE.min(self.runtime.resync)).await;
            if let Some(mut changes) = changes {
                tokio::select! {
                    () = tokio::time::sleep(self.runtime.resync.saturating_sub(PAUSE)) => {}
                    _ = changes.next() => {}
                    () = nodes_changed.notified() => {}
                }
            }
        }
    }

    async fn pass(&self, cache: &mut Cache) -> anyhow::Result<()> {
        let began = Instant::now();
        let (stubs, _) = self.nomad.nodes(0).await.map_err(|fault| anyhow::anyhow!("{fault}. {}", fault.hint()))?;
        let images = self.images.list().await?;
        let mut earlier = std::mem::take(cache);
        let visits = stubs.iter().filter(|stub| stub.is_ready()).map(|stub| {
            let is_fresh =
                |last: &CachedNode| last.index == stub.modify_index && last.at.elapsed() < self.runtime.resync;
            self.visit(stub, earlier.remove(&stub.id).filter(is_fresh), &images)
        });
        let visited: Vec<_> = futures::stream::iter(visits).buffer_unordered(CONCURRENCY).collect().await;
        let mut states = Vec::new();
        for visit in visited {
            let (id, cached, of_node) = visit?;
            cache.insert(id, cached);
            states.extend(of_node);
        }
        self.states.update(states);
        let node_of = |id: &str| Some(&cache.get(id)?.seen.as_ref().ok()?.as_ref()?.node);
        let listed: BTreeMap<_, _> = stubs.iter().map(|stub| (stub.id.as_str(), node_of(&stub.id))).collect();
        self.images.delete_stale(&images, |id| listed.get(id).copied()).await?;
        self.runtime.count_pass(crate::NAME, began.elapsed());
        Ok(())
    }

    async fn visit(
        &self,
        stub: &NodeStub,
        last: Option<CachedNode>,
        images: &Fleet,
    ) -> Result<(String, CachedNode, Vec<NodeState>), pillion_bus::Error> {
        let mut cached = match last {
            Some(last) => last,
            None => CachedNode { index: stub.modify_index, at: Instant::now(), seen: self.observe(&stub.id).await },
        };
        let mut states = Vec::new();
        for role in ROLES {
            let state = match &mut cached.seen {
                Ok(None) => continue,
                Ok(Some(seen)) => self.reconcile(seen, role, images).await?,
                Err(fault) => PinState::Failed(fault.clone()),
            };
            states.push(NodeState { id: stub.id.clone(), name: stub.name.clone(), role: role_name(role), state });
        }
        Ok((stub.id.clone(), cached, states))
    }

    async fn observe(&self, id: &str) -> Result<Option<Seen>, Fault> {
        let Some(node) = self.nomad.node(id).await?.filter(Node::runs_proxies) else { return Ok(None) };
        Ok(Some(Seen { meta: self.nomad.node_meta(id).await?, supported: self.versions.of(&node).await, node }))
    }

    async fn reconcile(&self, seen: &mut Seen, role: Role, images: &Fleet) -> Result<PinState, pillion_bus::Error> {
        let (key, absent) = (self.images.key(&seen.node, role), StoredResource::default());
        let stored = images.0.get(&key).unwrap_or(&absent);
        let may_pin = self.may_pin.as_ref().is_some_and(|filter| filter.matches(&seen.node));
        if let Err(invalid) = key.parse::<Key>() {
            return Ok(PinState::Failed(Fault::stalled(Reason::InvalidMessage, invalid.to_string())));
        }
        let (mut is_current, mut has_written) = (false, false);
        loop {
            let image = match ImageMeta::read(&seen.meta, role) {
                Ok(image) => image,
                Err(fault) => return Ok(PinState::Failed(fault)),
            };
            let resolved = match image_spec(&seen.node, role, &image, &seen.supported) {
                Err(fault) => Resolution::Failed(fault),
                Ok(spec) => match resolution(stored, &spec, image.pin.as_ref(), SystemTime::now()) {
                    Some(resolved) => resolved,
                    None => {
                        self.images.publish(&seen.node, &spec, stored.generation()).await?;
                        Resolution::Pending
                    }
                },
            };
            let (write, state) = plan(&image, &seen.supported, resolved);
            let Some(write) = write.filter(|_| may_pin) else { return Ok(state) };
            let meta = match (is_current, has_written) {
                // Nomad has no compare-and-set for meta, so the plan is made again on a reading of this instant.
                (false, _) => self.nomad.node_meta(&seen.node.id).await,
                (true, false) => {
                    has_written = true;
                    failpoint("before a node's meta is written");
                    self.nomad.set_node_meta(&seen.node.id, &write).await
                }
                (true, true) => {
                    Err(Fault::stalled(Reason::NotConverging, "the node's meta is not what was just written"))
                }
            };
            match meta {
                Ok(meta) => (seen.meta, is_current) = (meta, true),
                Err(fault) => return Ok(PinState::Failed(fault)),
            }
            if has_written && !matches!(state, PinState::Unpinned(_)) {
                tracing::info!(node = seen.node.name, role = role_name(role), image = image.own, "restored");
            }
        }
    }
}
