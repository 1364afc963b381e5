//! The reads behind a `node`.

use std::time::Duration;

use pillion_consul::Consul;
use pillion_runtime::{Goal, Plan, Reconciler, Runtime, Store, Waker};
use pillion_schemas::kinds::node::{ConsulFacts, Node, NodeResult, NodeSpec};
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::files;

use crate::ec2::Ec2;
use crate::host::Machine;
use crate::plan::{Remember, Seen, Settings, plan};

/// A drain must not wait out a Consul that hangs. This call needs no leader, so a live agent is quick.
const CONSUL_TIMEOUT: Duration = Duration::from_secs(3);
const CONSUL: &str = "consul";

pub(crate) struct Agent {
    pub(crate) key: Key,
    pub(crate) settings: Settings,
    pub(crate) machine: Machine,
    pub(crate) ec2: Ec2,
    pub(crate) consul: Consul,
    /// What Consul last said, for a start while it is away.
    pub(crate) remembered: Store<ConsulFacts>,
    pub(crate) host: Runtime,
}

impl Reconciler for Agent {
    type Kind = Node;
    type Seen = Seen;
    type Step = Remember;

    fn implicit(&self) -> Option<(Key, NodeSpec)> {
        Some((self.key.clone(), NodeSpec::default()))
    }

    async fn observe(&self, goal: &Goal<NodeSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let machine = self.machine.clone();
        let hardware = files::blocking(move || machine.hardware()).await;
        let hardware = hardware.map_err(|error| Fault::stalled(Reason::FileError, error.to_string()))?;
        let consul = async {
            let silent = || Fault::passing(Reason::ConsulUnreachable, "no answer from Consul in time");
            tokio::time::timeout(CONSUL_TIMEOUT, self.consul.agent()).await.unwrap_or_else(|_| Err(silent()))
        };
        let (consul, instance) = tokio::join!(consul, self.ec2.instance(hardware.instance_type.as_deref()));
        let seen = Seen {
            settings: self.settings.clone(),
            hardware,
            instance,
            consul: consul.map(|agent| agent.facts()),
            remembered: self.remembered.get(CONSUL).unwrap_or_default(),
        };
        if let Ok(Plan::Ready(facts, warnings)) = plan(goal, &seen) {
            // Other services take their labels from the status. These must be right with NATS away too.
            self.host.label_metrics(&self.key.scope, &facts);
            // What is missing may be about to come, as Consul or an address does after a boot.
            if !warnings.is_empty() {
                waker.look_again_soon();
            }
        }
        Ok(seen)
    }

    fn plan(goal: &Goal<NodeSpec>, seen: &Seen) -> Result<Plan<Remember, NodeResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, _: &mut Seen, Remember(facts): Remember) -> Result<(), Fault> {
        self.remembered.put(CONSUL, Some(&facts)).await
    }
}
