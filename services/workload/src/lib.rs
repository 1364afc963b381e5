//! `pillion-workload`: serves `workload` for one node, as a client of the other services.
#![doc(hidden)]

mod dns;
mod drivers;
mod duties;
mod environment;
mod group;
mod inputs;
mod launch;
mod logs;
mod memory;
mod metrics;
mod network;
mod observe;
mod parts;
mod plan;
mod ports;
mod registration;
mod runner;
mod settings;

use std::process::ExitCode;
use std::sync::Arc;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{AgentCache, Consul, ConsulArgs, TenancyArgs};
use pillion_runtime::{Needs, NodeArgs, Selector, ServiceArgs, WrongCall};
use pillion_schemas::Token;
use pillion_schemas::kinds::workload::Workload;

pub use drivers::run_as_shim;

const NAME: &str = "workload";
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(after_help = "Example:
  pillion-workload --node pi4 --driver docker")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    settings: settings::Settings,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    tenancy: TenancyArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print what a task on this node has written, with no NATS
    Logs(logs::Logs),
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    if let Some(Command::Logs(logs)) = args.command {
        return logs.run();
    }
    pillion_runtime::run(NAME, Some(&args.node), nats, &args.service, async |host| {
        let consul = Consul::new(&args.consul).map_err(WrongCall)?.within(&args.tenancy.tenancy());
        let (mut unit, node) = (host.node_unit(&args.node)?, args.node.name()?);
        let (home, settings) = (group::Home::create(&args.node)?, Arc::new(args.settings.completed(&args.node)?));
        let drivers = Arc::new(drivers::Drivers::new(&settings, &home));
        let (groups, figures) =
            (unit.resources::<Workload>(&Selector::Scope(node.clone()))?, metrics::Figures::default());
        let runner = runner::Runner {
            memories: unit.ledger("group")?,
            standing: unit.ledger("standing")?,
            facts: host.own_node(),
            parts: parts::Parts { bus: host.bus.clone() },
            duties: duties::Duties::new(drivers.clone(), consul.clone(), host.secrets.clone()),
            agent: AgentCache::new(consul.clone()),
            secrets: host.secrets.clone(),
            figures: figures.clone(),
            settings: settings.clone(),
            one_at_a_time: Default::default(),
            consul,
            drivers,
            home,
        };
        host.export(figures);
        unit.reconcile(groups.clone(), runner);
        let mut facts = host.own_node();
        let follow_the_node = async {
            while facts.changed().await.is_ok() {
                groups.wake_all();
            }
            std::future::pending().await
        };
        // Not duties of the unit, which would wait for NATS.
        tokio::select! {
            ended = unit.run_with(parts::follow(&host.bus, &node, &groups)) => ended,
            ended = follow_the_node => ended,
            never = dns::follow(&settings, || groups.wake_all()) => match never {},
        }
    })
}

pub fn needs(grants: &mut Grants, node: &Token) {
    Needs::node_unit(grants, NAME, node.as_str()).resources::<Workload>(&Selector::Scope(node.clone()));
    parts::needs(grants, node);
}
