//! What all the parts of one running service share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use pillion_bus::{Bus, NatsArgs};
use pillion_schemas::Segment;
use pillion_schemas::kinds::node::NodeResult;
use pillion_sys::Secrets;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::manager::Lease;
use crate::metrics::Metrics;
use crate::{NodeArgs, ServiceArgs, http};

#[derive(Clone)]
pub struct Runtime {
    /// Such as `resolver`.
    pub(crate) name: &'static str,
    /// Tells this process from its replicas.
    pub(crate) instance: Arc<str>,
    pub resync: Duration,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) health: Arc<Health>,
    pub(crate) leases: Arc<Mutex<Vec<Lease>>>,
    pub(crate) own_node: watch::Sender<Option<Arc<NodeResult>>>,
    pub bus: Bus,
    pub secrets: Secrets,
}

impl Runtime {
    pub(crate) async fn start(
        name: &'static str,
        node: Option<&NodeArgs>,
        nats: &NatsArgs,
        args: &ServiceArgs,
    ) -> anyhow::Result<Self> {
        let inbox = pillion_bus::inbox(name, node.map(NodeArgs::name).transpose()?.as_ref().map(Segment::as_str));
        let host = Self {
            name,
            instance: format!("{}-{:016x}", rustix::system::uname().nodename().to_string_lossy(), fastrand::u64(..))
                .into(),
            resync: args.resync,
            metrics: Arc::default(),
            health: Arc::default(),
            leases: Arc::default(),
            own_node: watch::Sender::default(),
            bus: Bus::connect_eventually(nats, &format!("pillion-{name}"), &inbox).await?,
            secrets: Secrets::new(args.secrets_dir.clone()),
        };
        if let Some(address) = args.http {
            let listener =
                TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (--http)"))?;
            tokio::spawn(http::serve(listener, host.clone()));
        }
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "pillion-{name} started");
        Ok(host)
    }

    /// Adds metrics of the service's own, which are read at each scrape.
    pub fn export(&self, collector: impl prometheus_client::collector::Collector + Clone) {
        self.metrics.export(collector);
    }

    /// For a node's other services: what its agent last reported, once that has been heard.
    pub fn own_node(&self) -> watch::Receiver<Option<Arc<NodeResult>>> {
        self.own_node.subscribe()
    }

    /// For the node's agent, which knows the facts first-hand.
    pub fn label_metrics(&self, node: &Segment, facts: &NodeResult) {
        self.metrics.label(node.as_str(), Some(facts));
    }

    /// Says, in the log and at `/readyz`, what the service waits for before it can have a manager.
    pub fn waiting(&self, why: String) {
        if self.health.starting.lock().replace(why.clone()).as_ref() != Some(&why) {
            tracing::warn!("{why}");
        }
    }

    /// For a service that has no manager: what `/readyz` says.
    pub fn report_health(&self, problem: Option<String>) {
        if self.health.set(self.name, problem.clone()) {
            problem.map_or_else(|| tracing::info!("serving"), |problem| tracing::warn!("{problem}"));
        }
    }

    /// For a service that has no reconciler to count them.
    pub fn count_pass(&self, kind: &'static str, took: Duration) {
        self.metrics.pass(kind, took);
    }

    pub(crate) async fn stop(&self) {
        let leases = std::mem::take(&mut *self.leases.lock());
        let released = futures::future::join_all(leases.iter().map(Lease::release));
        let _ = tokio::time::timeout(Duration::from_secs(2), released).await;
        self.bus.flush().await;
    }
}

/// What `/readyz` reports.
#[derive(Default)]
pub(crate) struct Health {
    starting: Mutex<Option<String>>,
    /// For each scope, why it is not being served, if it is not.
    scopes: Mutex<BTreeMap<String, Option<String>>>,
}

impl Health {
    /// Returns whether this is news.
    pub(crate) fn set(&self, scope: &str, problem: Option<String>) -> bool {
        self.scopes.lock().insert(scope.into(), problem.clone()) != Some(problem)
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let scopes = self.scopes.lock();
        if scopes.is_empty() {
            return Some(self.starting.lock().clone().unwrap_or_else(|| "starting".into()));
        }
        scopes.iter().find_map(|(scope, problem)| Some(format!("{scope}: {}", problem.as_ref()?)))
    }
}
