//! A manager runs all that one lease, or one state directory, covers: some kinds, their stores and background tasks.

mod announce;
mod cluster;
mod facts;
mod node;
mod presence;
mod sync;

use std::convert::Infallible;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use pillion_bus::{Provider, Stream};
use pillion_schemas::kinds::node::Node;
use pillion_schemas::{Kind, Segment};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, Semaphore, watch};

use crate::engine::{AnyEngine, Engine, History, WatchEvent};
use crate::leadership::{Leadership, Term};
use crate::store::{Backend, Bucket, StateDir, Table};
use crate::{NodeArgs, Reconciler, Resources, Runtime, Store, names};

/// Which resources of a kind a manager serves.
#[derive(Clone)]
pub enum Selector {
    All,
    Scope(Segment),
    /// This selects, in every scope, the names that start with the prefix and a dot.
    NamePrefix(Segment),
}

impl Selector {
    pub(crate) fn filter(&self, kind: &str) -> String {
        match self {
            Self::All => format!("{kind}.*.>"),
            Self::Scope(scope) => format!("{kind}.{scope}.>"),
            Self::NamePrefix(prefix) => format!("{kind}.*.{prefix}.>"),
        }
    }
}

pub struct Manager {
    runtime: Runtime,
    scope: String,
    /// A node keeps its records here. A cluster service has none, and keeps them in NATS.
    directory: Option<Arc<StateDir>>,
    leadership: Leadership,
    recheck: Arc<Notify>,
    tables: Vec<Arc<Table>>,
    engines: Vec<Arc<dyn AnyEngine>>,
    providers: Vec<Provider>,
    /// This is true while the manager serves, and has looked at each resource since it began to.
    is_synced: watch::Sender<bool>,
    subscriptions: Vec<Subscription>,
    background_tasks: Vec<BackgroundTask>,
}

type BackgroundTask = Box<dyn Fn() -> LocalBoxFuture<'static, Infallible>>;

/// A subscription hands the keys of one stream that match its filter to `take`.
struct Subscription {
    stream: Stream,
    filter: String,
    consumer: String,
    take: Box<dyn Fn(WatchEvent)>,
}

impl Runtime {
    /// Makes a manager that any number of replicas may run. The one with the lease for `scope` serves it.
    pub fn cluster_manager(&self, scope: &str) -> Manager {
        Manager::new(self, scope, None, Term::Standby)
    }

    /// Makes a manager that keeps its records on the node, and goes on working while NATS is away.
    pub fn node_manager(&self, args: &NodeArgs) -> anyhow::Result<Manager> {
        let directory = StateDir::lock(&args.directory_of(self.name)?)?;
        let (node, metrics) = (args.name()?, self.metrics.clone());
        let mut manager = Manager::new(self, node.as_str(), Some(directory.into()), Term::Unlimited);
        metrics.label(node.as_str(), None);
        if self.name != Node::NAME {
            let own_node = self.own_node.clone();
            manager.follow_nodes(node.as_str(), move |node, facts| {
                metrics.label(node, facts.as_ref());
                own_node.send_replace(facts.map(Arc::new));
            });
        }
        Ok(manager)
    }
}

impl Manager {
    fn new(runtime: &Runtime, scope: &str, directory: Option<Arc<StateDir>>, term: Term) -> Self {
        runtime.health.set(scope, Some("waiting for NATS".into()));
        runtime.metrics.set_active(scope, false);
        let (recheck, tables, engines, providers, is_synced, subscriptions, background_tasks) = Default::default();
        Self {
            runtime: runtime.clone(),
            scope: scope.into(),
            directory,
            leadership: Leadership::new(term),
            recheck,
            tables,
            engines,
            providers,
            is_synced,
            subscriptions,
            background_tasks,
        }
    }

    /// Declares a kind. It stays idle until it is given to [`Self::reconcile`].
    pub fn resources<K: Kind>(&mut self, selector: &Selector) -> anyhow::Result<Arc<Resources<K>>> {
        let filter = selector.filter(K::NAME);
        let records = self.table(Stream::State, names::record_prefix(K::NAME), &filter)?;
        let statuses = self.table(Stream::Status, "", &filter)?;
        self.provide(K::NAME, selector);
        Ok(Arc::new(Resources::new(records, statuses, filter)))
    }

    pub fn reconcile<R: Reconciler>(&mut self, resources: Arc<Resources<R::Kind>>, reconciler: R) {
        let (filter, consumer) = (resources.filter.clone(), names::desired(R::Kind::NAME, &self.scope));
        let engine = Arc::new(Engine {
            slow_permits: Semaphore::new(R::MOST_SLOW_PASSES).into(),
            reconciler,
            resources,
            history: History::new(self.runtime.bus.clone()),
            runtime: self.runtime.clone(),
            leadership: self.leadership.clone(),
        });
        self.engines.push(engine.clone());
        self.subscriptions.push(Subscription {
            stream: Stream::Desired,
            filter,
            consumer,
            take: Box::new(move |event| engine.take(event)),
        });
    }

    /// Hands `take` the keys of `stream` that match `filter`: all before the first pass, then each change.
    pub fn subscribe(&mut self, stream: Stream, filter: &str, take: impl Fn(WatchEvent) + 'static) {
        let consumer = names::follower(self.runtime.name, &self.scope);
        self.subscriptions.push(Subscription { stream, filter: filter.into(), consumer, take: Box::new(take) });
    }

    /// Runs `task` beside the passes: from when the records are loaded, until they can no longer be trusted.
    pub fn background_task<F: Future<Output = Infallible> + 'static>(&mut self, task: impl Fn() -> F + 'static) {
        self.background_tasks.push(Box::new(move || Box::pin(task())));
    }

    /// Opens the store called `name`, which must not be a kind's.
    pub fn store<T: Serialize + DeserializeOwned>(&mut self, name: &str) -> anyhow::Result<Store<T>> {
        self.open_store(name, false)
    }

    /// Opens a store of values that can be found out again. A damaged one reads as absent.
    pub fn cache<T: Serialize + DeserializeOwned>(&mut self, name: &str) -> anyhow::Result<Store<T>> {
        self.open_store(name, true)
    }

    fn open_store<T: Serialize + DeserializeOwned>(&mut self, name: &str, is_cache: bool) -> anyhow::Result<Store<T>> {
        let prefix = format!("{name}.{}.", self.scope);
        Ok(Store::new(self.table(Stream::State, "", &format!("{prefix}>"))?, prefix, is_cache))
    }

    /// Answers service discovery for `kind`.
    pub fn provide(&mut self, kind: &str, selector: &Selector) {
        let (scope, name_prefix) = match selector {
            Selector::All => ("*".into(), None),
            Selector::Scope(scope) => (scope.to_string(), None),
            Selector::NamePrefix(prefix) => ("*".into(), Some(prefix.to_string())),
        };
        self.providers.push(Provider {
            service: format!("pillion-{}", self.runtime.name),
            version: env!("CARGO_PKG_VERSION").into(),
            instance: self.runtime.instance.to_string(),
            kind: kind.into(),
            scope,
            name_prefix,
            is_standing_by: true,
        });
    }

    /// Serves until dropped, or until another process turns out to serve this node.
    pub async fn run(self) -> anyhow::Result<()> {
        self.run_with(std::future::pending()).await
    }

    /// Serves beside a task that needs no records. On a node the task starts once no rival has answered.
    pub async fn run_with(self, task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        if self.directory.is_some() {
            return self.run_on_node(task).await;
        }
        tokio::select! {
            biased;
            ended = self.run_in_cluster() => ended,
            ended = task => ended,
        }
    }

    fn table(&mut self, stream: Stream, prefix: &'static str, filter: &str) -> anyhow::Result<Arc<Table>> {
        let backend = match &self.directory {
            Some(directory) if stream == Stream::State => Backend::Directory(directory.clone()),
            _ => Backend::Bucket(Bucket::new(
                self.runtime.bus.clone(),
                stream,
                prefix,
                self.leadership.clone(),
                self.recheck.clone(),
            )),
        };
        let table = Table::open(backend, [prefix, filter].concat(), self.runtime.metrics.clone())?;
        self.tables.push(table.clone());
        Ok(table)
    }
}
