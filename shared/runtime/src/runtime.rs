//! What all the parts of one running service share.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::Bus;
use pillion_schemas::Segment;
use pillion_schemas::kinds::node::NodeResult;
use pillion_sys::Secrets;
use tokio::sync::watch;

use crate::health::Health;
use crate::lease::Lease;
use crate::metrics::Metrics;
use crate::{Clock, Environment, Random};

#[derive(Clone)]
pub struct Runtime {
    /// The service's short name, such as `resolver`.
    pub(crate) name: &'static str,
    /// The instance tells this process from its replicas.
    pub(crate) instance: Arc<str>,
    pub resync: Duration,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) health: Arc<Health>,
    pub(crate) leases: Arc<Mutex<Vec<Lease>>>,
    pub(crate) own_node: watch::Sender<Option<Arc<NodeResult>>>,
    pub bus: Bus,
    pub clock: Clock,
    pub random: Random,
    pub secrets: Secrets,
}

impl Runtime {
    pub fn new(name: &'static str, environment: Environment, resync: Duration, secrets: Secrets) -> Self {
        let Environment { bus, clock, random } = environment;
        let machine = rustix::system::uname();
        let instance = format!("{}-{:016x}", machine.nodename().to_string_lossy(), random.fork().u64(..)).into();
        let (metrics, health, leases, own_node) = Default::default();
        Self { name, instance, resync, metrics, health, leases, own_node, bus, clock, random, secrets }
    }

    /// Adds metrics of the service's own, which are read at each scrape.
    pub fn export(&self, collector: impl prometheus_client::collector::Collector + Clone) {
        self.metrics.export(collector);
    }

    /// Gives a node's other services what its agent last reported, once that has been heard.
    pub fn own_node(&self) -> watch::Receiver<Option<Arc<NodeResult>>> {
        self.own_node.subscribe()
    }

    /// Sets the node's labels on all metrics. Only the node's agent calls it, since other services follow its status.
    pub fn label_metrics(&self, node: &Segment, facts: &NodeResult) {
        self.metrics.label(node.as_str(), Some(facts));
    }

    /// Says, in the log and at `/readyz`, what the service waits for before it can have a manager.
    pub fn waiting(&self, why: String) {
        if self.health.set_starting(&why) {
            tracing::warn!("{why}");
        }
    }

    /// Sets what `/readyz` says of a service that has no manager.
    pub fn report_health(&self, problem: Option<String>) {
        if self.health.set(self.name, problem.clone()) {
            match problem {
                Some(problem) => tracing::warn!("{problem}"),
                None => tracing::info!("serving"),
            }
        }
    }

    /// Counts a pass of a service that has no reconciler.
    pub fn count_pass(&self, kind: &'static str, took: Duration) {
        self.metrics.pass(kind, took);
    }

    /// Hands over the leases, so that a standby need not wait for them to run out.
    pub async fn stop(&self) {
        let leases = std::mem::take(&mut *self.leases.lock());
        let released = futures::future::join_all(leases.iter().map(Lease::release));
        let _ = tokio::time::timeout(Duration::from_secs(2), released).await;
        self.bus.flush().await;
    }
}
