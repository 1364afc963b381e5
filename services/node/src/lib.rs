//! `pillion-node` serves the `node` kind, whose status tells the other services what this node is.
//!
//! It is the shortest service, though its resource is never deleted. Read [`serve`], which hands it to the runtime, then
//! `agent`, which implements `Reconciler`, then `plan`. The other modules only read the host.
#![doc(hidden)]

mod agent;
mod ec2;
mod host;
mod metrics;
mod plan;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{Consul, ConsulArgs, InMemoryAgent};
use pillion_runtime::{NodeArgs, Permissions, Runtime, Selector, ServiceArgs};
use pillion_schemas::kinds::node::{AGENT, Node, check_meta};
use pillion_schemas::{Key, Kind, Segment};
use pillion_sys::UsageError;

use host::Host;
// These parsers are public only for `fuzz/`.
pub use host::HostNetwork;

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-node --node pi4 --meta rack=r1 --host-network default=10.0.0.0/8")]
pub struct Args {
    #[command(flatten)]
    settings: settings::Settings,
    /// Where the host's root is mounted, when this runs in a container
    #[arg(long, env = "PILLION_HOST_ROOT", value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    #[command(flatten)]
    ec2: ec2::Ec2Args,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    pillion_runtime::run(Node::NAME, Some(&args.node), nats, &args.service, async |runtime| {
        serve(runtime, &args, None).await
    })
}

/// Serves until it is dropped. The simulation gives its model of Consul as `in_memory`.
pub async fn serve(runtime: &Runtime, args: &Args, in_memory: Option<InMemoryAgent>) -> anyhow::Result<()> {
    check_meta(&args.settings.meta()).map_err(|invalid| UsageError(format!("--meta: {invalid}")))?;
    let host = Host::new(args.host_root.clone());
    host.memory().map_err(|error| UsageError(format!("{error}; is /proc mounted, and --host-root right?")))?;
    runtime.export(host.clone());

    let name = args.node.name()?;
    let mut manager = runtime.node_manager(&args.node)?;
    let agent = agent::Agent {
        key: Key::new(Node::NAME, name.as_str(), AGENT)?,
        settings: args.settings.clone(),
        host,
        ec2: ec2::Ec2::new(&args.ec2)?,
        consul: Consul::through(in_memory, &args.consul).map_err(UsageError)?,
        store: manager.cache("facts")?,
        runtime: runtime.clone(),
        facts_in_metrics: Default::default(),
    };
    let nodes = manager.resources::<Node>(&Selector::Scope(name))?;
    manager.reconcile(nodes, agent);
    manager.run().await
}

/// Adds what this service needs of NATS to `grants`.
pub fn permissions(grants: &mut Grants, node: &Segment) {
    Permissions::node_manager(grants, Node::NAME, node.as_str()).resources::<Node>(&Selector::Scope(node.clone()));
    // A CSI controller asks whether the node is up, before it believes that it is off.
    grants.reply_to(&pillion_bus::inbox("csi", None));
}
