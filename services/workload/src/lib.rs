//! `pillion-workload`: serves `workload` for one node, as a client of the other services.
#![doc(hidden)]

mod children;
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
mod plan;
mod ports;
mod prepare;
mod registration;
mod runner;
mod salvage;
mod settings;
mod standing;
mod strays;

use std::process::ExitCode;
use std::sync::Arc;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{AgentCache, Consul, ConsulArgs, TenancyArgs};
use pillion_runtime::{NodeArgs, Permissions, Selector, ServiceArgs};
use pillion_schemas::Segment;
use pillion_schemas::kinds::workload::Workload;
use pillion_sys::UsageError;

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
        let consul = Consul::new(&args.consul).map_err(UsageError)?.within(&args.tenancy.tenancy());
        let (mut manager, node) = (host.node_manager(&args.node)?, args.node.name()?);
        let (home, settings) = (group::Home::create(&args.node)?, Arc::new(args.settings.completed(&args.node)?));
        let drivers = Arc::new(drivers::Drivers::new(&settings, &home));
        let (groups, figures) =
            (manager.resources::<Workload>(&Selector::Scope(node.clone()))?, metrics::Figures::default());
        let strays = strays::Strays {
            home: home.clone(),
            memories: Arc::new(manager.store("group")?),
            parts: Arc::new(children::Children::new(host.bus.clone(), node)),
            drivers: drivers.clone(),
            switched_on: settings.driver.iter().copied().collect(),
        };
        let runner = runner::Runner {
            groups: groups.clone(),
            memories: strays.memories.clone(),
            standing: manager.cache("standing")?,
            facts: host.own_node(),
            parts: strays.parts.clone(),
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
        manager.reconcile(groups.clone(), runner);
        let mut facts = host.own_node();
        let follow_the_node = async {
            while facts.changed().await.is_ok() {
                groups.wake_all();
            }
            std::future::pending().await
        };
        let follow_the_parts = async {
            tokio::select! {
                ended = children::follow(&strays.parts, &groups) => ended,
                never = strays.keep_deleting_parts() => match never {},
            }
        };
        // Not duties of the manager, which would wait for NATS.
        tokio::select! {
            ended = manager.run_with(follow_the_parts) => ended,
            never = strays.keep_removing_containers() => match never {},
            ended = follow_the_node => ended,
            never = dns::follow(&settings, || groups.wake_all()) => match never {},
        }
    })
}

pub fn needs(grants: &mut Grants, node: &Segment) {
    Permissions::node_manager(grants, NAME, node.as_str()).resources::<Workload>(&Selector::Scope(node.clone()));
    children::needs(grants, node);
}
