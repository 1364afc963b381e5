//! `pillion-csi` serves `volume` and `claim`. A plugin's `controller` makes every decision and writes every status. A
//! `node` only carries out the calls that have to be made there.
//!
//! Start at `machine`, the state machine that both share, and then read `controller/claims.rs`, which drives it.
#![doc(hidden)]

mod controller;
mod machine;
mod node;
mod paths;
pub mod permissions;
mod plugin;
mod protocol;
mod secrets;

use std::collections::BTreeSet;
use std::process::ExitCode;

use pillion_bus::NatsArgs;
use pillion_runtime::{NodeArgs, Runtime, ServiceArgs};
use pillion_schemas::Segment;
use pillion_sys::UsageError;
use tonic::transport::Channel;

use plugin::{Plugin, PluginArg, Timeouts};

const CONTROLLER: &str = "csi";
const NODE: &str = "csi-node";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    role: Role,
}

#[derive(clap::Subcommand)]
enum Role {
    /// Decide who holds each volume, and attach and detach it. Run one or more for each plugin
    #[command(after_help = "Example:\n  pillion-csi controller --plugin disk=unix:///run/csi.sock")]
    Controller {
        #[command(flatten)]
        plugins: Plugins,
        /// What the plugin's names for new volumes start with. No other installation that shares the storage may use it [default: chosen at random, once]
        #[arg(long, env = "PILLION_VOLUME_PREFIX", value_name = "WORD")]
        volume_prefix: Option<Segment>,
        #[command(flatten)]
        service: ServiceArgs,
    },
    /// Stage and publish volumes on this node, as the controller says
    #[command(after_help = "Example:\n  pillion-csi node --node pi4 --plugin disk=unix:///run/csi.sock")]
    Node {
        #[command(flatten)]
        plugins: Plugins,
        #[command(flatten)]
        paths: node::PathArgs,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        service: ServiceArgs,
    },
}

#[derive(clap::Args)]
struct Plugins {
    /// A plugin's id and socket. Repeat it, or separate several with commas
    #[arg(long, env = "PILLION_PLUGIN", value_name = "ID=unix:///PATH", required = true, value_delimiter = ',')]
    plugin: Vec<PluginArg>,
    #[command(flatten)]
    timeouts: Timeouts,
}

impl Plugins {
    fn connect(&self, secrets: &pillion_sys::Secrets, in_memory: Option<Channel>) -> anyhow::Result<Vec<Plugin>> {
        let mut ids = BTreeSet::new();
        if let Some(twice) = self.plugin.iter().find(|plugin| !ids.insert(&plugin.id)) {
            return Err(UsageError(format!("--plugin names `{}` twice", twice.id)).into());
        }
        self.plugin
            .iter()
            .map(|plugin| Plugin::new(plugin, self.timeouts, secrets.clone(), in_memory.clone()))
            .collect()
    }
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    let (name, node, service) = match &args.role {
        Role::Controller { service, .. } => (CONTROLLER, None, service),
        Role::Node { node, service, .. } => (NODE, Some(node), service),
    };
    pillion_runtime::run(name, node, nats, service, async |runtime| serve(runtime, &args, None).await)
}

/// Serves until it is dropped. The simulation gives a channel to its fake plugin as `in_memory`.
pub async fn serve(runtime: &Runtime, args: &Args, in_memory: Option<Channel>) -> anyhow::Result<()> {
    match &args.role {
        Role::Controller { plugins, volume_prefix, .. } => {
            let collector = controller::WarningCollector::default();
            runtime.export(collector.clone());
            let serve = |plugin| controller::serve(runtime, plugin, volume_prefix.clone(), collector.clone());
            let controllers = plugins.connect(&runtime.secrets, in_memory)?.into_iter().map(serve);
            futures::future::try_join_all(controllers).await.map(drop)
        }
        Role::Node { plugins, paths, node, .. } => {
            node::serve(runtime, node, paths.clone(), plugins.connect(&runtime.secrets, in_memory)?).await
        }
    }
}
