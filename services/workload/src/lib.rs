//! `pillion-workload` runs the task groups of one node. It gets their images, registrations and volumes from the other
//! services, by publishing child resources.
//!
//! Start at `plan`, which makes the decisions. `runner` observes for it and applies its steps, and `record` is what is stored.
#![doc(hidden)]

mod children;
mod dns;
mod drivers;
mod faults;
pub mod fuzzing;
mod gc;
mod group;
mod logs;
mod metrics;
mod network;
mod node;
mod plan;
mod ports;
mod record;
mod registration;
mod runner;
mod settings;
mod supervisor;
mod task;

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
    pillion_runtime::run(NAME, Some(&args.node), nats, &args.service, async |runtime| {
        let consul = Consul::new(&args.consul).map_err(UsageError)?.within(&args.tenancy.tenancy());
        let mut manager = runtime.node_manager(&args.node)?;
        let node = args.node.name()?;
        let runner_dir = group::RunnerDir::create(&args.node)?;
        let settings = Arc::new(args.settings);
        let drivers = Arc::new(drivers::Drivers::new(&settings, &runner_dir));
        let groups = manager.resources::<Workload>(&Selector::Scope(node.clone()))?;
        let records = Arc::new(manager.store("group")?);
        let children = Arc::new(children::Children::new(runtime.bus.clone(), node));
        let clients = supervisor::Clients { drivers: drivers.clone(), consul, secrets: runtime.secrets.clone() };
        let runner = runner::Runner {
            runner_dir: runner_dir.clone(),
            volume_root: settings.volume_root(&args.node)?,
            settings: settings.clone(),
            groups: groups.clone(),
            records: records.clone(),
            node: node::NodeCache::new(manager.cache("standing")?, runtime.own_node(), children.clone()),
            children: children.clone(),
            supervisor: supervisor::Supervisor::new(clients.clone()),
            agent: AgentCache::new(clients.consul.clone()),
            drivers: clients.drivers,
            consul: clients.consul,
            secrets: clients.secrets,
            metrics: Default::default(),
            locks: Default::default(),
            preflight_results: Default::default(),
        };
        runtime.export(runner.metrics.clone());
        manager.reconcile(groups.clone(), runner);

        let gc = gc::GarbageCollector { runner_dir, records, children, drivers };
        let mut facts = runtime.own_node();
        let follow_the_node = async {
            while facts.changed().await.is_ok() {
                groups.wake_all();
            }
            std::future::pending().await
        };
        let follow_the_children = async {
            tokio::select! {
                ended = children::follow(&gc.children, &groups) => ended,
                never = gc.keep_deleting_children() => match never {},
            }
        };
        // These are not background tasks of the manager, since those wait for NATS.
        tokio::select! {
            ended = manager.run_with(follow_the_children) => ended,
            never = gc.keep_removing_containers(), if gc.drivers.is_docker_enabled => match never {},
            ended = follow_the_node => ended,
            never = dns::follow(&settings, || groups.wake_all()) => match never {},
        }
    })
}

/// Adds what this service needs of NATS to `grants`.
pub fn permissions(grants: &mut Grants, node: &Segment) {
    Permissions::node_manager(grants, NAME, node.as_str()).resources::<Workload>(&Selector::Scope(node.clone()));
    children::permissions(grants, node);
}
