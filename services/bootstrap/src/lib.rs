//! `pillion-bootstrap` registers a node's services with Consul, and writes the bootstrap file of each one's Envoy.
//!
//! It has three entry points: `reconciler` serves `proxy` resources from the bus, `standalone` does the same work
//! with no NATS, and `doctor` only checks. Start at `reconciler/plan`. The three share `registration`, `ports`,
//! `readiness` and `output`. The file's contents, the xDS probe and the relay are in `pillion-envoy`.
#![doc(hidden)]

pub mod doctor;
mod output;
mod ports;
mod readiness;
mod reconciler;
mod registration;
mod standalone;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{Consul, ConsulArgs, GrpcArgs, InMemoryAgent, TenancyArgs};
use pillion_runtime::{NodeArgs, Permissions, Runtime, Selector, ServiceArgs};
use pillion_schemas::Segment;
use pillion_schemas::kinds::proxy::Proxy;
use pillion_sys::UsageError;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use reconciler::{DeregistrationGuard, DriftPoller, ProxyReconciler, Tokens};
pub use standalone::parse_arguments;

const NAME: &str = "bootstrap";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Example:
  pillion-bootstrap --node pi4 --output-dir /run/envoy --secrets-dir /etc/pillion/secrets")]
pub struct Args {
    #[command(subcommand)]
    command: Option<standalone::Command>,
    /// Write DIR/<name>/envoy-bootstrap.json [default: <state-dir>/bootstrap/proxies]
    #[arg(long, env = "PILLION_OUTPUT_DIR", value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Write this service's own Consul token into the bootstrap of each proxy that names none
    #[arg(long, env = "PILLION_SHARE_TOKEN", value_parser = pillion_sys::boolean)]
    share_token: bool,
    #[command(flatten)]
    output: output::OutputArgs,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    tenancy: TenancyArgs,
    #[command(flatten)]
    grpc: GrpcArgs,
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    if let Some(command) = args.command {
        return command.run();
    }
    pillion_runtime::run(NAME, Some(&args.node), nats, &args.service, async |runtime| serve(runtime, &args, None).await)
}

/// Serves until it is dropped. The simulation gives its model of Consul as `in_memory`.
pub async fn serve(runtime: &Runtime, args: &Args, in_memory: Option<InMemoryAgent>) -> anyhow::Result<()> {
    let consul = Consul::through(in_memory, &args.consul).map_err(UsageError)?;
    let output_dir = match &args.output_dir {
        Some(given) => std::path::absolute(given)?,
        None => args.node.directory_of(NAME)?.join("proxies"),
    };
    // Each relayed proxy takes three descriptors or more, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let node = args.node.name()?;
    let mut manager = runtime.node_manager(&args.node)?;
    let tokens = Tokens { own: consul, secrets: runtime.secrets.clone() };
    let guard = Arc::new(DeregistrationGuard::new(manager.cache("removed")?, tokens.clone()));
    let poller = Arc::<DriftPoller>::default();
    let reconciler = ProxyReconciler {
        tokens,
        tenancy: args.tenancy.tenancy(),
        shares_token: args.share_token,
        output_dir,
        owner: args.output.output_owner,
        grpc: args.grpc.clone(),
        assignments: manager.cache("assigned")?,
        reservations: Default::default(),
        inventories: Default::default(),
        round_caches: Default::default(),
        choosing_a_port: Default::default(),
        writes: Default::default(),
        relays: Default::default(),
        poller: poller.clone(),
        guard: guard.clone(),
    };
    let proxies = manager.resources::<Proxy>(&Selector::Scope(node.clone()))?;
    manager.reconcile(proxies, reconciler);
    // These two are not background tasks of the manager, since those wait for NATS.
    tokio::select! {
        biased;
        ended = manager.run() => ended,
        never = poller.run() => match never {},
        never = guard.run(&node, &poller) => match never {},
    }
}

pub fn permissions(grants: &mut Grants, node: &Segment) {
    Permissions::node_manager(grants, NAME, node.as_str()).resources::<Proxy>(&Selector::Scope(node.clone()));
}
