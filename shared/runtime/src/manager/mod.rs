//! A manager is what one lease, or one state directory, covers: some kinds and their checkpoints.

mod announce;
mod cluster;
mod facts;
mod lease;
mod node;
mod presence;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{LocalBoxFuture, select_all};
use pillion_bus::{Consumer, Error, Event, Provider, Stream, Watch};
use pillion_schemas::kinds::node::Node;
use pillion_schemas::{Kind, Segment};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

pub(crate) use lease::{Lease, Tenure};

use crate::engine::{AnyEngine, Delivery, Engine, backoff};
use crate::store::{Home, StateDir, Table};
use crate::{NodeArgs, Reconciler, Resources, Runtime, Store, names};

/// How often the buckets are checked for having been made anew or put back, when nothing suggests it.
const CHECK_BUCKETS: Duration = Duration::from_secs(30);
/// A name that is over stays in memory for one or two resyncs, and no less than this.
const SHORTEST_MEMORY: Duration = Duration::from_secs(5);

/// Which resources of a kind a manager serves.
#[derive(Clone)]
pub enum Selector {
    All,
    Scope(Segment),
    /// In every scope, the names that start with this and a dot.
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
    host: Runtime,
    scope: String,
    /// Where records are kept.
    home: Home,
    tenure: Tenure,
    doubt: Arc<Notify>,
    tables: Vec<Arc<Table>>,
    engines: Vec<Arc<dyn AnyEngine>>,
    providers: Vec<Provider>,
    /// Whether it serves, and has looked at each resource since it began to.
    vouches: watch::Sender<bool>,
    feeds: Vec<Feed>,
    background_tasks: Vec<BackgroundTask>,
}

type BackgroundTask = Box<dyn Fn() -> LocalBoxFuture<'static, Infallible>>;

/// Keys of one stream, and who takes them.
struct Feed {
    stream: Stream,
    filter: String,
    consumer: String,
    take: Box<dyn Fn(Delivery)>,
}

impl Runtime {
    /// A manager that any number of replicas may run. The one with the lease for `scope` serves it.
    pub fn cluster_manager(&self, scope: &str) -> Manager {
        let doubt = Arc::<Notify>::default();
        let home = Home::Bucket { bus: self.bus.clone(), stream: Stream::State, doubt: doubt.clone() };
        Manager::new(self, scope, home, Tenure::vacant(), doubt)
    }

    /// A manager that keeps its records on the node, and goes on working while NATS is away.
    pub fn node_manager(&self, args: &NodeArgs) -> anyhow::Result<Manager> {
        let directory = StateDir::lock(&args.directory_of(self.name)?)?;
        let (node, metrics) = (args.name()?, self.metrics.clone());
        let mut manager =
            Manager::new(self, node.as_str(), Home::Directory(directory.into()), Tenure::unlimited(), Arc::default());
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
    fn new(host: &Runtime, scope: &str, home: Home, tenure: Tenure, doubt: Arc<Notify>) -> Self {
        host.health.set(scope, Some("waiting for NATS".into()));
        host.metrics.set_active(scope, false);
        let (tables, engines, providers, vouches, feeds, background_tasks) = Default::default();
        Self {
            host: host.clone(),
            scope: scope.into(),
            home,
            tenure,
            doubt,
            tables,
            engines,
            providers,
            vouches,
            feeds,
            background_tasks,
        }
    }

    fn tenure(&self) -> Tenure {
        self.tenure.clone()
    }

    /// Declares a kind. It stays idle until it is given to [`Self::reconcile`].
    pub fn resources<K: Kind>(&mut self, selector: &Selector) -> anyhow::Result<Arc<Resources<K>>> {
        let filter = selector.filter(K::NAME);
        let status_home =
            Home::Bucket { bus: self.host.bus.clone(), stream: Stream::Status, doubt: self.doubt.clone() };
        let records = self.table(self.home.clone(), &filter)?;
        let statuses = self.table(status_home, &filter)?;
        self.provide(K::NAME, selector);
        Ok(Arc::new(Resources::new(records, statuses, filter)))
    }

    pub fn reconcile<R: Reconciler>(&mut self, resources: Arc<Resources<R::Kind>>, reconciler: R) {
        let (filter, consumer) = (resources.filter.clone(), names::feed(R::Kind::NAME, &self.scope));
        let engine = Arc::new(Engine { reconciler, resources, host: self.host.clone(), tenure: self.tenure() });
        self.engines.push(engine.clone());
        self.feeds.push(Feed {
            stream: Stream::Desired,
            filter,
            consumer,
            take: Box::new(move |delivery| engine.take(delivery)),
        });
    }

    /// Runs `background_task` beside the passes: from when the records are loaded, until they can no longer be trusted.
    pub fn background_task<F: Future<Output = Infallible> + 'static>(
        &mut self,
        background_task: impl Fn() -> F + 'static,
    ) {
        self.background_tasks.push(Box::new(move || Box::pin(background_task())));
    }

    /// Opens the checkpoints called `name`, which must not be a kind's.
    pub fn store<T: Serialize + DeserializeOwned>(&mut self, name: &str) -> anyhow::Result<Store<T>> {
        self.open_store(name, false)
    }

    /// Like [`Self::store`], for values that can be found out again. A damaged one reads as absent.
    pub fn cache<T: Serialize + DeserializeOwned>(&mut self, name: &str) -> anyhow::Result<Store<T>> {
        self.open_store(name, true)
    }

    fn open_store<T: Serialize + DeserializeOwned>(&mut self, name: &str, is_cache: bool) -> anyhow::Result<Store<T>> {
        let prefix = format!("{name}.{}.", self.scope);
        Ok(Store::new(self.table(self.home.clone(), &format!("{prefix}>"))?, prefix, is_cache))
    }

    /// Answers service discovery for `kind`.
    pub fn provide(&mut self, kind: &str, selector: &Selector) {
        let (scope, name_prefix) = match selector {
            Selector::All => ("*".into(), None),
            Selector::Scope(scope) => (scope.to_string(), None),
            Selector::NamePrefix(prefix) => ("*".into(), Some(prefix.to_string())),
        };
        self.providers.push(Provider {
            service: format!("pillion-{}", self.host.name),
            version: env!("CARGO_PKG_VERSION").into(),
            instance: self.host.instance.to_string(),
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

    /// Like [`Self::run`], with a duty of the service's own. On a node it starts once no rival has answered.
    pub async fn run_with(self, duty: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        match self.home {
            Home::Directory(_) => self.run_on_node(duty).await,
            Home::Bucket { .. } => tokio::select! {
                ended = self.run_in_cluster() => ended,
                ended = duty => ended,
            },
        }
    }

    fn table(&mut self, home: Home, filter: &str) -> anyhow::Result<Arc<Table>> {
        let table = Table::open(home, filter.into(), self.tenure(), self.host.metrics.clone())?;
        self.tables.push(table.clone());
        Ok(table)
    }

    /// Runs `attempt` again and again, each time on one unbroken connection.
    async fn keep_trying(&self, mut attempt: impl AsyncFnMut() -> Result<Infallible, Error>) -> Infallible {
        let mut failures = 0;
        loop {
            let mut session = self.host.bus.session().await;
            let began = Instant::now();
            let Err(error) = tokio::select! {
                ended = attempt() => ended,
                () = session.ended() => Err(Error::Disconnected),
            };
            self.vouches.send_replace(false);
            self.feeds.iter().for_each(|feed| (feed.take)(Delivery::Broken));
            self.host.metrics.set_active(&self.scope, false);
            if self.host.health.set(&self.scope, Some(error.to_string())) {
                tracing::warn!(scope = self.scope, "{error}; trying again");
            }
            failures = if began.elapsed() > Duration::from_secs(10) { 1 } else { (failures + 1).min(6) };
            tokio::time::sleep(backoff(failures)).await;
        }
    }

    async fn load_tables(&self) -> Result<(), Error> {
        let load =
            async |table: &Arc<Table>| table.load(&names::table(self.host.name, &self.scope, &table.filter)).await;
        futures::future::join_all(self.tables.iter().map(load)).await.into_iter().collect()
    }

    /// Loads what is stored, then reads every desired message there is.
    async fn catch_up(&self) -> Result<Vec<Watch>, Error> {
        self.load_tables().await?;
        let mut watches = Vec::new();
        for Feed { stream, filter, consumer, take } in &self.feeds {
            take(Delivery::Begun(self.host.bus.ensure(*stream).await?));
            let mut watch = self.host.bus.watch(*stream, filter, Consumer::Named(consumer)).await?;
            while let Event::Stored(message) = watch.next().await? {
                take(Delivery::Message(message));
            }
            take(Delivery::CaughtUp);
            watches.push(watch);
        }
        self.host.health.set(&self.scope, None);
        self.host.metrics.set_active(&self.scope, true);
        tracing::info!(scope = self.scope, "serving");
        Ok(watches)
    }

    /// Passes on new messages until a watch breaks or a bucket is replaced.
    async fn follow(&self, watches: Vec<Watch>) -> Result<Infallible, Error> {
        let mut tasks: Vec<LocalBoxFuture<'_, Result<Infallible, Error>>> =
            vec![Box::pin(self.check_buckets()), Box::pin(self.retire_names()), Box::pin(self.vouch())];
        for (feed, mut watch) in self.feeds.iter().zip(watches) {
            tasks.push(Box::pin(async move {
                loop {
                    if let Event::Stored(message) = watch.next().await? {
                        (feed.take)(Delivery::Message(message));
                    }
                }
            }));
        }
        select_all(tasks).await.0
    }

    async fn check_buckets(&self) -> Result<Infallible, Error> {
        loop {
            let _ = tokio::time::timeout(CHECK_BUCKETS, self.doubt.notified()).await;
            // An unanswered question proves nothing, and is asked again.
            if self.tables.iter().any(|table| table.is_suspect()) || self.outlived_a_bucket().await.unwrap_or(false) {
                return Err(Error::WatchBroken("a bucket was removed, or has gone back"));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn outlived_a_bucket(&self) -> Result<bool, Error> {
        for table in &self.tables {
            if table.outlived_its_bucket().await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn retire_names(&self) -> Result<Infallible, Error> {
        loop {
            tokio::time::sleep(self.host.resync.max(SHORTEST_MEMORY)).await;
            // While its record cannot be removed, only the `deleted` status says that a tombstone is finished.
            let retire = |table: &Arc<Table>| {
                table.retire(|key| {
                    self.tables.iter().any(|other| !Arc::ptr_eq(other, table) && other.get(key).is_some())
                })
            };
            let count: usize = self.tables.iter().map(retire).sum();
            if count > 0 {
                tracing::debug!(count, "forgot names that are over");
            }
        }
    }

    async fn drive(&self) -> Infallible {
        let background_tasks =
            futures::future::join_all(self.background_tasks.iter().map(|background_task| background_task()));
        futures::join!(
            background_tasks,
            futures::future::join_all(self.engines.iter().map(|engine| engine.clone().drive()))
        );
        std::future::pending().await
    }
}
