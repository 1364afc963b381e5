//! `pillion-resolver`: serves `image`, for every node.
#![doc(hidden)]

mod nodes;
mod plan;

use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;

use pillion_bus::NatsArgs;
use pillion_consul::{AgentCache, Consul, ConsulArgs};
use pillion_runtime::{Goal, Plan, Reconciler, Selector, ServiceArgs, Waker, WrongCall};
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec};

use nodes::Nodes;
use plan::Seen;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    pillion_runtime::run("resolver", nats, &args.service, async |host| {
        let agent = AgentCache::new(Consul::new(&args.consul).map_err(WrongCall)?);
        let mut unit = host.cluster_unit("all");
        let images = unit.resources::<Image>(&Selector::All)?;
        let nodes = Arc::<Nodes>::default();
        unit.reconcile(images, Resolver { agent, nodes: nodes.clone() });
        unit.follow_nodes("*", move |name, facts| nodes.update(name, facts));
        unit.run().await
    })
}

struct Resolver {
    agent: AgentCache,
    nodes: Arc<Nodes>,
}

impl Reconciler for Resolver {
    type Kind = Image;
    type Seen = Seen;
    /// The answer is the status; nothing in the world changes.
    type Step = Infallible;

    async fn observe(&self, goal: &Goal<ImageSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let name = goal.key.scope.as_str();
        let Some(spec) = goal.wanted() else {
            self.nodes.unfollow(name, waker);
            return Ok(Seen { node: None, own_agent: None });
        };
        let mut seen = Seen { node: self.nodes.follow(name, waker), own_agent: None };
        if seen.node.is_none() && spec.versions.is_none() {
            seen.own_agent = Some(self.agent.get().await.map(|agent| agent.facts()));
        }
        Ok(seen)
    }

    fn plan(goal: &Goal<ImageSpec>, seen: &Self::Seen) -> Result<Plan<Infallible, ImageResult>, Fault> {
        let Some(spec) = goal.wanted() else { return Ok(Plan::Gone) };
        let (result, warnings) = plan::resolve(&goal.key.scope, spec, seen)?;
        Ok(Plan::Ready(result, warnings))
    }

    async fn apply(&self, _: &mut Self::Seen, step: Infallible) -> Result<(), Fault> {
        match step {}
    }
}
