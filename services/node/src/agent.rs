//! The reconciler of the `node` kind: what it reads, and how it applies a step. [`crate::plan`] makes the decisions.

use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::Consul;
use pillion_runtime::{Goal, Plan, Reconciler, Runtime, Store, Waker};
use pillion_schemas::kinds::node::{ConsulFacts, Node, NodeResult, NodeSpec};
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::files;

use crate::ec2::Ec2;
use crate::host::Host;
use crate::plan::{self, Seen, Step};
use crate::settings::Settings;

/// A drain must not wait for a Consul that hangs. The call needs no leader, so a live agent answers quickly.
const CONSUL_TIMEOUT: Duration = Duration::from_secs(3);
const CONSUL_RECORD: &str = "consul";

pub(crate) struct Agent {
    pub(crate) key: Key,
    pub(crate) settings: Settings,
    pub(crate) host: Host,
    pub(crate) ec2: Ec2,
    pub(crate) consul: Consul,
    /// The store keeps Consul's last answer, for a start while Consul is away.
    pub(crate) store: Store<ConsulFacts>,
    pub(crate) runtime: Runtime,
    pub(crate) facts_in_metrics: Mutex<Option<NodeResult>>,
}

impl Reconciler for Agent {
    type Kind = Node;
    type Seen = Seen;
    type Step = Step;

    /// A node reports its facts even if nobody has published a spec for it.
    fn implicit(&self) -> Option<(Key, NodeSpec)> {
        Some((self.key.clone(), NodeSpec::default()))
    }

    async fn observe(&self, _: &Goal<NodeSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let host = self.host.clone();
        let hardware = files::blocking(move || host.hardware()).await;
        let hardware = hardware.map_err(|error| Fault::stalled(Reason::FileError, error.to_string()))?;
        let (consul, instance) = tokio::join!(self.ask_consul(), self.ec2.instance(hardware.instance_type.as_deref()));
        let seen = Seen {
            settings: self.settings.clone(),
            hardware,
            instance,
            consul,
            stored_consul: self.store.get(CONSUL_RECORD).unwrap_or_default(),
            facts_in_metrics: self.facts_in_metrics.lock().clone(),
        };
        // What is missing may be about to come, as Consul or an address does after a boot.
        if !seen.warnings().is_empty() {
            waker.look_again_soon();
        }
        Ok(seen)
    }

    fn plan(goal: &Goal<NodeSpec>, seen: &Seen) -> Result<Plan<Step, NodeResult>, Fault> {
        plan::plan(goal, seen)
    }

    async fn apply(&self, _: &mut Seen, step: Step) -> Result<(), Fault> {
        match step {
            Step::StoreConsulFacts(facts) => self.store.put(CONSUL_RECORD, Some(&facts)).await,
            Step::LabelMetrics(facts) => {
                self.runtime.label_metrics(&self.key.scope, &facts);
                *self.facts_in_metrics.lock() = Some(*facts);
                Ok(())
            }
        }
    }
}

impl Agent {
    async fn ask_consul(&self) -> Result<ConsulFacts, Fault> {
        match tokio::time::timeout(CONSUL_TIMEOUT, self.consul.agent()).await {
            Ok(agent) => Ok(agent?.facts()),
            Err(_) => Err(Fault::passing(Reason::ConsulUnreachable, "no answer from Consul in time")),
        }
    }
}
