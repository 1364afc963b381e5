//! `pillion-rollout` keeps one resource on every node that a `rollout` selects, and changes it a few nodes at a time.
//!
//! A node's resource is the rollout's `child`. Start at `plan`, which decides what to send from a `survey` of the
//! nodes. The survey is made from the `cache`, which follows the bus, and from `pings`. All that is stored is `progress`.
#![doc(hidden)]

mod cache;
mod child;
mod pings;
mod plan;
mod progress;
mod reconciler;
mod sender;
mod survey;

use std::process::ExitCode;
use std::sync::Arc;

use pillion_bus::{Consumer, Grants, NatsArgs, Stream};
use pillion_client::Client;
use pillion_runtime::{Permissions, ROLLOUT, Runtime, Selector, ServiceArgs};
use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::rollout::{Rollout, can_roll_out};
use pillion_schemas::{Kind, kinds};

use cache::Cache;
use reconciler::RolloutReconciler;
use sender::Sender;

const SCOPE: &str = "all";
const PROGRESS: &str = "progress";

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-rollout --nats nats://10.0.0.1:4222 --http 127.0.0.1:9100")]
pub struct Args {
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(nats: &NatsArgs, args: &Args) -> ExitCode {
    pillion_runtime::run(ROLLOUT, None, nats, &args.service, serve)
}

pub async fn serve(runtime: &Runtime) -> anyhow::Result<()> {
    let mut manager = runtime.cluster_manager(SCOPE);
    let client = Client::new(runtime.bus.clone(), |_| {});
    let (rollouts, cache) = (manager.resources::<Rollout>(&Selector::All)?, Arc::<Cache>::default());
    let sender = Sender { client: client.clone(), cache: cache.clone() };
    let reconciler = RolloutReconciler::new(rollouts.clone(), manager.cache(PROGRESS)?, sender, runtime.resync);
    manager.reconcile(rollouts.clone(), reconciler);

    let (for_nodes, for_messages, for_statuses) = (cache.clone(), cache.clone(), cache.clone());
    manager.follow_nodes("*", move |name, facts| for_nodes.take_node(name, facts));
    // Messages come first, since the status of a child that was rejected at once has no label to know it by.
    manager.subscribe(Stream::Desired, ">", move |event| for_messages.take_message(event));
    manager.subscribe(Stream::Status, ">", move |event| for_statuses.take_status(event));
    let resync = runtime.resync;
    manager.background_task(move || pings::forever(client.clone(), cache.clone(), rollouts.clone(), resync));
    manager.run().await
}

pub fn permissions(grants: &mut Grants) {
    let mut manager = Permissions::cluster_manager(grants, ROLLOUT, SCOPE);
    manager.store(PROGRESS);
    manager.resources::<Rollout>(&Selector::All);
    manager.follow_nodes("*");
    for stream in [Stream::Desired, Stream::Status] {
        manager.subscribe(stream, ">");
        manager.grants.read(stream, ">");
    }
    kinds::ALL
        .iter()
        .filter(|kind| can_roll_out(kind))
        .for_each(|kind| grants.write(Stream::Desired, &format!("{}.>", kind.name)));
    grants.watch(Stream::Status, &format!("{}.>", Node::NAME), Consumer::Throwaway);
    grants.discover();
}
