//! `pillion-bootstrap`: serves `proxy` for one node, or does the same once, with no NATS.
#![doc(hidden)]

mod aftermath;
mod bound;
pub mod doctor;
mod link;
mod observe;
mod once;
mod output;
mod patrol;
mod plan;
mod ports;
mod readiness;
mod registration;
mod runner;
mod survey;
mod tokens;
mod unmark;
mod wanted;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{Consul, ConsulArgs, GrpcArgs, TenancyArgs};
use pillion_runtime::{NodeArgs, Permissions, Selector, ServiceArgs};
use pillion_schemas::Segment;
use pillion_schemas::kinds::proxy::Proxy;
use pillion_sys::UsageError;

pub use once::parse_arguments;

const NAME: &str = "bootstrap";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Example:
  pillion-bootstrap --node pi4 --output-dir /run/envoy --secrets-dir /etc/pillion/secrets")]
pub struct Args {
    #[command(subcommand)]
    command: Option<once::Command>,
    /// Write DIR/<name>/envoy-bootstrap.json [default: <state-dir>/bootstrap/proxies]
    #[arg(long, env = "PILLION_OUTPUT_DIR", value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Write this service's own Consul token into the bootstrap of each proxy that names none
    #[arg(long, env = "PILLION_SHARE_TOKEN", value_parser = pillion_consul::boolean)]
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
    pillion_runtime::run(NAME, Some(&args.node), nats, &args.service, async |host| {
        let consul = Consul::new(&args.consul).map_err(UsageError)?;
        let output_dir = match args.output_dir {
            Some(given) => std::path::absolute(given)?,
            None => args.node.directory_of(NAME)?.join("proxies"),
        };
        let (node, mut manager) = (args.node.name()?, host.node_manager(&args.node)?);
        let tokens = tokens::Tokens { own: consul.clone(), secrets: host.secrets.clone() };
        let aftermath = Arc::new(aftermath::Aftermath::new(manager.cache("removed")?, tokens.clone()));
        let patrol = Arc::<patrol::Patrol>::default();
        let runner = runner::Runner {
            consul,
            tenancy: args.tenancy.tenancy(),
            shares_token: args.share_token,
            assigned: manager.cache("assigned")?,
            claims: Default::default(),
            choosing_a_port: Default::default(),
            writes: Default::default(),
            tokens,
            output_dir,
            owner: args.output.output_owner,
            grpc: args.grpc,
            environment: pillion_envoy::bootstrap::environment(),
            patrol: patrol.clone(),
            aftermath: aftermath.clone(),
        };
        let proxies = manager.resources::<Proxy>(&Selector::Scope(node.clone()))?;
        manager.reconcile(proxies, runner);
        // Not a duty of the manager, which would wait for NATS.
        tokio::select! {
            ended = manager.run() => ended,
            never = patrol.run() => match never {},
            never = aftermath.run(&node, &patrol) => match never {},
        }
    })
}

pub fn needs(grants: &mut Grants, node: &Segment) {
    Permissions::node_manager(grants, NAME, node.as_str()).resources::<Proxy>(&Selector::Scope(node.clone()));
}
