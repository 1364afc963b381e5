//! Prometheus metrics. Labels name kinds and outcomes, never single resources.

use std::time::Duration;

use parking_lot::Mutex;
use pillion_schemas::State;
use pillion_schemas::kinds::node::{NodeResult, NodeState};
use prometheus_client::collector::Collector;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub(crate) struct Metrics {
    messages: Family<Labels<2>, Counter>,
    steps: Family<Labels<2>, Counter>,
    passes: Family<Labels<1>, Histogram, fn() -> Histogram>,
    writes: Family<Labels<1>, Counter>,
    damaged: Counter,
    resources: Family<Labels<2>, Gauge>,
    active: Family<[(&'static str, String); 1], Gauge>,
    /// The labels of a node service are added when rendering, so no series outlives a change in them.
    node: Mutex<Vec<(&'static str, String)>>,
    extra: Mutex<Vec<MakeCollector>>,
}

type MakeCollector = Box<dyn Fn() -> Box<dyn Collector> + Send>;

impl Default for Metrics {
    fn default() -> Self {
        Self {
            messages: Family::default(),
            steps: Family::default(),
            passes: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9))),
            writes: Family::default(),
            damaged: Counter::default(),
            resources: Family::default(),
            active: Family::default(),
            node: Mutex::default(),
            extra: Mutex::default(),
        }
    }
}

impl Metrics {
    pub(crate) fn message(&self, kind: &'static str, valid: bool) {
        self.messages.get_or_create(&[("kind", kind), ("outcome", if valid { "valid" } else { "invalid" })]).inc();
    }

    pub(crate) fn step(&self, kind: &'static str, ok: bool) {
        self.steps.get_or_create(&[("kind", kind), ("outcome", if ok { "ok" } else { "failed" })]).inc();
    }

    pub(crate) fn pass(&self, kind: &'static str, took: Duration) {
        self.passes.get_or_create(&[("kind", kind)]).observe(took.as_secs_f64());
    }

    pub(crate) fn write(&self, store: &'static str) {
        self.writes.get_or_create(&[("store", store)]).inc();
    }

    pub(crate) fn damage(&self) {
        self.damaged.inc();
    }

    pub(crate) fn resources(&self, kind: &'static str, state: State) -> Gauge {
        self.resources.get_or_create(&[("kind", kind), ("state", state.as_str())]).clone()
    }

    pub(crate) fn set_active(&self, scope: &str, active: bool) {
        self.active.get_or_create(&[("scope", scope.into())]).set(active.into());
    }

    /// `facts` is `None` until the node's agent has reported.
    pub(crate) fn label(&self, node: &str, facts: Option<&NodeResult>) {
        const UNKNOWN: &str = "unknown";
        let labels = [
            ("node", node),
            ("datacenter", facts.and_then(|facts| facts.consul.as_ref()).map_or(UNKNOWN, |consul| &consul.datacenter)),
            ("node_class", facts.map_or(UNKNOWN, |facts| facts.class.as_deref().unwrap_or("none"))),
            (
                "node_status",
                facts.map_or(UNKNOWN, |facts| if facts.status == NodeState::Draining { "draining" } else { "ready" }),
            ),
            (
                "node_scheduling_eligibility",
                facts.map_or(UNKNOWN, |facts| if facts.eligible { "eligible" } else { "ineligible" }),
            ),
        ];
        *self.node.lock() = labels.map(|(name, value)| (name, value.into())).into();
    }

    pub(crate) fn export(&self, collector: impl Collector + Clone) {
        self.extra.lock().push(Box::new(move || Box::new(collector.clone())));
    }

    pub(crate) fn render(&self) -> String {
        let labels = self.node.lock().clone().into_iter().map(|(name, value)| (name.into(), value.into()));
        let mut registry = Registry::with_prefix_and_labels("pillion", labels);
        self.extra.lock().iter().for_each(|make| registry.register_collector(make()));
        registry.register("messages", "Desired-state messages read", self.messages.clone());
        registry.register("steps", "Steps applied to the world", self.steps.clone());
        registry.register("pass_duration_seconds", "Time taken by one pass over one resource", self.passes.clone());
        registry.register("writes", "Records and statuses written", self.writes.clone());
        registry.register("damaged_records", "Records that were found damaged", self.damaged.clone());
        registry.register("resources", "Resources by state", self.resources.clone());
        registry.register(
            "active",
            "1 while this process serves the scope, 0 while it stands by or waits",
            self.active.clone(),
        );
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::prometheus_text::encode(&mut text, &registry);
        text
    }
}
