//! `pillion-resolver` answers each `image` with an Envoy image that the node's Consul supports and the node can run.
//!
//! Start at `reconciler`. It makes a `query`, lets `fetch` read what the `search` needs, and leaves the choice to
//! `plan`.
#![doc(hidden)]

mod fetch;
mod nodes;
mod plan;
mod query;
mod reconciler;
mod search;
mod verdicts;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{AgentCache, Consul, ConsulArgs, InMemoryAgent};
use pillion_oci::{Inspector, RegistryArgs};
use pillion_runtime::{Permissions, Runtime, Selector, ServiceArgs};
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec};
use pillion_sys::UsageError;

use fetch::Fetcher;
use query::Query;
use reconciler::Resolver;
use verdicts::StoredVerdicts;

const NAME: &str = "resolver";
const SCOPE: &str = "all";
const VERDICTS: &str = "verdict";

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-resolver --nats nats://10.0.0.1:4222 --http 127.0.0.1:9100")]
pub struct Args {
    /// How long a tag is trusted before the registry is asked again, with a HEAD
    #[arg(long, env = "PILLION_RECHECK", value_name = "DURATION", default_value = "5m", value_parser = pillion_sys::period)]
    recheck: Duration,
    #[command(flatten)]
    registries: RegistryArgs,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    pillion_runtime::run(NAME, None, nats, &args.service, async |runtime| serve(runtime, &args, None).await)
}

/// Serves until it is dropped. The simulation gives its model of Consul as `in_memory`.
pub async fn serve(runtime: &Runtime, args: &Args, in_memory: Option<InMemoryAgent>) -> anyhow::Result<()> {
    let agent = AgentCache::new(Consul::through(in_memory, &args.consul).map_err(UsageError)?);
    let mut manager = runtime.cluster_manager(SCOPE);
    let verdicts = Arc::new(StoredVerdicts::new(manager.cache(VERDICTS)?));
    let fetcher = Fetcher::new(Inspector::new(args.registries.clone(), verdicts.clone()), args.recheck);
    manager.background_task(move || verdicts.clone().save_forever());
    let (images, nodes) = (manager.resources::<Image>(&Selector::All)?, Arc::<nodes::NodeCache>::default());
    manager.reconcile(images.clone(), Resolver { agent, nodes: nodes.clone(), images, fetcher });
    manager.follow_nodes("*", move |name, facts| nodes.update(name, facts));
    manager.run().await
}

pub fn permissions(grants: &mut Grants) {
    let mut manager = Permissions::cluster_manager(grants, NAME, SCOPE);
    manager.store(VERDICTS);
    manager.resources::<Image>(&Selector::All);
    manager.follow_nodes("*");
}

/// Returns what the service would answer to each spec, with no NATS, no Consul and no node.
pub async fn check(registries: RegistryArgs, specs: &[ImageSpec]) -> Vec<Result<ImageResult, Fault>> {
    let fetcher = Fetcher::new(Inspector::new(registries, Arc::new(())), Duration::from_secs(3600));
    let answer = async |spec| {
        let seen = fetcher.observe(Query::new("", spec, None, None)?, || None).await?;
        seen.resolve().map(|(result, _)| result)
    };
    futures::future::join_all(specs.iter().map(answer)).await
}
