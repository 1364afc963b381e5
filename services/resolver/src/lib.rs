//! `pillion-resolver`: serves `image`, for every node.
#![doc(hidden)]

mod plan;

use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;

use pillion_bus::NatsArgs;
use pillion_consul::{Agent, AgentCache, Consul, ConsulArgs};
use pillion_runtime::{Goal, Plan, Reconciler, Selector, ServiceArgs, Waker, WrongCall};
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec};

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
        unit.reconcile(images, Resolver { agent });
        unit.run().await
    })
}

struct Resolver {
    agent: AgentCache,
}

impl Reconciler for Resolver {
    type Kind = Image;
    /// The agent, if the spec leaves the versions to it.
    type Seen = Option<Result<Arc<Agent>, Fault>>;
    /// The answer is the status; nothing in the world changes.
    type Step = Infallible;

    async fn observe(&self, goal: &Goal<ImageSpec>, _: &Waker) -> Result<Self::Seen, Fault> {
        match goal.wanted() {
            Some(spec) if spec.versions.is_none() => Ok(Some(self.agent.get().await)),
            _ => Ok(None),
        }
    }

    fn plan(goal: &Goal<ImageSpec>, seen: &Self::Seen) -> Result<Plan<Infallible, ImageResult>, Fault> {
        let Some(spec) = goal.wanted() else { return Ok(Plan::Gone) };
        let (result, warnings) = plan::resolve(&goal.key.scope, spec, seen.as_ref().map(Result::as_deref))?;
        Ok(Plan::Ready(result, warnings))
    }

    async fn apply(&self, _: &mut Self::Seen, step: Infallible) -> Result<(), Fault> {
        match step {}
    }
}
