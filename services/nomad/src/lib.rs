//! `pillion-nomad`, the bridge, puts the resolver to work for an unmodified Nomad: it publishes an `image` for each
//! node, and pins the verified result in the node's meta.
//!
//! Start at `bridge`, whose pass observes each node and applies what `plan` decides. `meta` says whose value a node's
//! meta holds, and `images` publishes the resources.
#![doc(hidden)]

mod bridge;
mod filter;
mod images;
pub mod meta;
pub mod plan;
mod states;
mod undo;
pub mod versions;

use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::ConsulArgs;
use pillion_nomad_api::{Node, Nomad, NomadArgs, image_key};
use pillion_runtime::{Permissions, Selector, ServiceArgs};
use pillion_schemas::Segment;
use pillion_schemas::kinds::image::Role;
use pillion_sys::UsageError;

const NAME: &str = "nomad";
pub const ROLES: [Role; 2] = [Role::Sidecar, Role::Gateway];
/// This many nodes are dealt with at a time.
const CONCURRENCY: usize = 16;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Example:
  pillion-nomad --pin --nomad-addr http://10.0.0.1:4646")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Write each verified image into its node's meta. Without this, nothing in Nomad is changed
    #[arg(long, env = "PILLION_PIN", value_parser = pillion_sys::boolean)]
    pin: bool,
    #[command(flatten)]
    filter: filter::NodeFilter,
    /// Tells this Nomad region from others that share the same NATS
    #[arg(long, env = "PILLION_CLUSTER", value_name = "NAME", default_value = "main")]
    cluster: Segment,
    #[command(flatten)]
    versions: versions::VersionArgs,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    nomad: NomadArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give each pinned node its own image back, with no NATS. Stop pinning first
    Undo(undo::Undo),
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    if let Some(Command::Undo(undo)) = args.command {
        return undo.run();
    }
    pillion_runtime::run(NAME, None, nats, &args.service, async |runtime| {
        let bridge = Rc::new(bridge::Bridge {
            nomad: Nomad::new(&args.nomad).map_err(UsageError)?,
            versions: versions::Versions::new(&args.consul, args.versions).map_err(UsageError)?,
            images: images::Images::new(runtime.bus.clone(), args.cluster.clone()),
            may_pin: args.pin.then_some(args.filter),
            states: states::PinStates::default(),
            runtime: runtime.clone(),
        });
        runtime.export(bridge.states.clone());
        let mut manager = runtime.cluster_manager(args.cluster.as_str());
        manager.provide(NAME, &Selector::Scope(args.cluster));
        manager.background_task(move || bridge.clone().run());
        manager.run().await
    })
}

pub fn permissions(grants: &mut Grants, cluster: &Segment) {
    images::permissions(Permissions::cluster_manager(grants, NAME, cluster.as_str()).grants, cluster);
}

/// Waits until the servers' copy of a node's meta has this image, which takes some seconds. It gives up after a while,
/// since the image may have been replaced meanwhile.
pub async fn until_shown(nomad: &Nomad, node_id: &str, role: Role, image: &str) {
    let is_behind = |node: Node| node.meta.get(image_key(role)).is_none_or(|shown| shown != image);
    let wait = async {
        while nomad.node(node_id).await.ok().flatten().is_some_and(is_behind) {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(15), wait).await;
}
