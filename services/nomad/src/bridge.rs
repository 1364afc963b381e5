//! The service's loop: read the nodes, ask the resolver, and pin.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use pillion_nomad_api::{Node, NodeMeta, NodeStub, Nomad};
use pillion_runtime::Runtime;
use pillion_schemas::kinds::image::Role;
use pillion_schemas::{Fault, Reason};
use pillion_sys::failpoint;
use tokio::sync::Notify;

use crate::filter::Filter;
use crate::images::{Images, Published, role_name};
use crate::plan::{Answer, Standing, Supported, plan, question};
use crate::report::{Report, Row};
use crate::setting::Setting;
use crate::versions::Versions;
use crate::{AT_ONCE, ROLES};

/// Between two sweeps, however much changes.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Bridge {
    pub(crate) host: Runtime,
    pub(crate) nomad: Nomad,
    pub(crate) versions: Versions,
    pub(crate) images: Images,
    /// With none, it only reports.
    pub(crate) may_pin: Option<Filter>,
    pub(crate) report: Report,
}

/// One reading of a node. It serves until the node's index moves, or a resync is due.
struct Reading {
    index: u64,
    at: Instant,
    /// With none, the node runs no proxies.
    seen: Result<Option<Seen>, Fault>,
}

struct Seen {
    node: Node,
    meta: NodeMeta,
    supported: Supported,
}

/// By node id.
type Readings = BTreeMap<String, Reading>;

impl Bridge {
    pub(crate) async fn attend(self: Rc<Self>) -> Infallible {
        let nodes_changed = Notify::new();
        tokio::select! {
            never = self.keep_sweeping(&nodes_changed) => never,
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

    async fn keep_sweeping(&self, nodes_changed: &Notify) -> Infallible {
        let (mut readings, _shown) = (Readings::new(), self.report.while_active());
        loop {
            let changes = self.images.changes().await;
            let problem = self.sweep(&mut readings).await.err().map(|problem| problem.to_string());
            let changes = changes.ok().filter(|_| problem.is_none());
            self.host.report_health(problem.or_else(|| self.report.denial()));
            tokio::time::sleep(PAUSE.min(self.host.resync)).await;
            if let Some(mut changes) = changes {
                tokio::select! {
                    () = tokio::time::sleep(self.host.resync.saturating_sub(PAUSE)) => {}
                    _ = changes.next() => {}
                    () = nodes_changed.notified() => {}
                }
            }
        }
    }

    async fn sweep(&self, readings: &mut Readings) -> anyhow::Result<()> {
        let began = Instant::now();
        let (stubs, _) = self.nomad.nodes(0).await.map_err(|fault| anyhow::anyhow!("{fault}. {}", fault.hint()))?;
        let (published, mut earlier) = (self.images.read().await?, std::mem::take(readings));
        let visits = stubs.iter().filter(|stub| stub.is_ready()).map(|stub| {
            let is_fresh = |last: &Reading| last.index == stub.modify_index && last.at.elapsed() < self.host.resync;
            self.visit(stub, earlier.remove(&stub.id).filter(is_fresh), &published)
        });
        let visited: Vec<_> = futures::stream::iter(visits).buffer_unordered(AT_ONCE).collect().await;
        let mut rows = Vec::new();
        for visit in visited {
            let (id, reading, more) = visit?;
            readings.insert(id, reading);
            rows.extend(more);
        }
        self.report.update(rows);
        let listed = |stub: &'_ NodeStub| {
            readings.get(&stub.id).and_then(|reading| Some(&reading.seen.as_ref().ok()?.as_ref()?.node))
        };
        let listed: BTreeMap<_, _> = stubs.iter().map(|stub| (stub.id.as_str(), listed(stub))).collect();
        self.images.tidy(&published, |id| listed.get(id).copied()).await?;
        self.host.count_pass(crate::NAME, began.elapsed());
        Ok(())
    }

    async fn visit(
        &self,
        stub: &NodeStub,
        last: Option<Reading>,
        published: &Published,
    ) -> Result<(String, Reading, Vec<Row>), pillion_bus::Error> {
        let mut reading = match last {
            Some(last) => last,
            None => Reading { index: stub.modify_index, at: Instant::now(), seen: self.look(&stub.id).await },
        };
        let mut rows = Vec::new();
        for role in ROLES {
            let standing = match &mut reading.seen {
                Ok(None) => continue,
                Ok(Some(seen)) => self.settle(seen, role, published).await?,
                Err(fault) => Standing::Failed(fault.clone()),
            };
            rows.push(Row { id: stub.id.clone(), name: stub.name.clone(), role: role_name(role), standing });
        }
        Ok((stub.id.clone(), reading, rows))
    }

    async fn look(&self, id: &str) -> Result<Option<Seen>, Fault> {
        let Some(node) = self.nomad.node(id).await?.filter(Node::runs_proxies) else { return Ok(None) };
        Ok(Some(Seen { meta: self.nomad.node_meta(id).await?, supported: self.versions.of(&node).await, node }))
    }

    async fn settle(&self, seen: &mut Seen, role: Role, published: &Published) -> Result<Standing, pillion_bus::Error> {
        let (mut is_current, mut has_written) = (false, false);
        loop {
            let setting = match Setting::read(&seen.meta, role) {
                Ok(setting) => setting,
                Err(fault) => return Ok(Standing::Failed(fault)),
            };
            let answer = match question(&seen.node, role, &setting, &seen.supported) {
                Ok(spec) => self.images.ask(published, &seen.node, spec, setting.pin.as_ref()).await?,
                Err(fault) => Answer::Failed(fault),
            };
            let (write, standing) = plan(&setting, &seen.supported, answer);
            let Some(write) = write.filter(|_| self.may_pin.as_ref().is_some_and(|filter| filter.takes(&seen.node)))
            else {
                return Ok(standing);
            };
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
                Err(fault) => return Ok(Standing::Failed(fault)),
            }
            if has_written && !matches!(standing, Standing::Unpinned(_)) {
                tracing::info!(node = seen.node.name, role = role_name(role), image = setting.own, "restored");
            }
        }
    }
}
