//! The node's half: it takes orders from controllers, and tells them what it holds.

mod desk;
mod existing;
mod survey;
mod targets;
mod work;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::Context;
use pillion_bus::Bus;
use pillion_runtime::{NodeArgs, Runtime, Selector};
use pillion_schemas::Segment;
use pillion_sys::UsageError;
use tokio::task::JoinSet;

use crate::calls::{Request, node_address, return_address, roll_call_address};
use crate::machine::{Machine, Site};
use crate::plugin::Plugin;
use desk::Desk;
use work::Worker;

#[derive(clap::Args)]
pub(crate) struct Places {
    /// Where volumes are staged and published; plugins must see it at the same path [default: <state-dir>/csi-node/volumes]
    #[arg(long, env = "PILLION_ROOT", value_name = "DIR")]
    root: Option<PathBuf>,
    /// Let a claim's `existing` release other programs' mounts under this directory. It can be repeated
    #[arg(long, env = "PILLION_EXISTING_ROOT", value_name = "DIR", value_delimiter = ',')]
    existing_root: Vec<PathBuf>,
    /// A file whose text changes when the machine starts again, and only then
    #[arg(long, env = "PILLION_BOOT_ID_FILE", value_name = "FILE", default_value = "/proc/sys/kernel/random/boot_id")]
    boot_id_file: PathBuf,
}

/// The mount table has paths with their links resolved.
fn resolved(path: &Path, flag: &str) -> anyhow::Result<PathBuf> {
    let path = path.canonicalize().with_context(|| format!("cannot use {} ({flag})", path.display()))?;
    path.to_str().ok_or_else(|| UsageError(format!("{flag} must be UTF-8, as CSI's paths are")))?;
    Ok(path)
}

pub(crate) async fn serve(host: &Runtime, args: &NodeArgs, places: Places, plugins: Vec<Plugin>) -> anyhow::Result<()> {
    let (name, mut manager) = (args.name()?, host.node_manager(args)?);
    let root =
        places.root.map_or_else(|| args.directory_of("csi-node").map(|directory| directory.join("volumes")), Ok)?;
    std::fs::create_dir_all(&root).with_context(|| format!("cannot use {} (--root)", root.display()))?;
    let root = resolved(&root, "--root")?;
    let existing_roots: Vec<_> =
        places.existing_root.iter().map(|path| resolved(path, "--existing-root")).collect::<Result<_, _>>()?;

    let boot = std::fs::read_to_string(&places.boot_id_file);
    let boot = boot.with_context(|| format!("cannot read {} (--boot-id-file)", places.boot_id_file.display()))?;
    // The controller's next order makes a damaged site anew, and until then the mount table speaks for it.
    let (identity, sites) = (manager.cache("machine")?, Arc::new(manager.cache::<Site>("site")?));
    let in_a_site =
        || sites.names().iter().find_map(|name| Some(sites.get(name).ok()??.tenancy?.node.machine.state_id));
    let state_id = identity.get("id")?.or_else(in_a_site).unwrap_or_else(|| fastrand::u64(..));
    identity.put("id", Some(&state_id)).await?;
    let machine = Machine { boot: boot.trim().into(), state_id, node_id: None };

    manager.provide("csi-node", &Selector::Scope(name.clone()));
    let desks = plugins.into_iter().map(|plugin| {
        let (root, existing_roots, secrets) =
            (root.join(plugin.id.as_str()), existing_roots.clone(), host.secrets.clone());
        let desk = Desk::new(Worker { plugin, root, existing_roots, secrets }, machine.clone(), sites.clone());
        attend(Arc::new(desk), &host.bus, &name)
    });
    manager.run_with(async { futures::future::try_join_all(desks).await.map(drop) }).await
}

async fn attend(desk: Arc<Desk>, bus: &Bus, node: &Segment) -> anyhow::Result<()> {
    let plugin = &desk.worker.plugin;
    let mut calls = bus.listen(&node_address(&plugin.id, node.as_str())).await?;
    let mut roll_calls = bus.listen(&roll_call_address(&plugin.id)).await?;
    let greet = async {
        loop {
            let mut session = bus.session().await;
            *desk.connected_at.lock() = Instant::now();
            bus.nudge(&return_address(&plugin.id, node.as_str())).await;
            session.ended().await;
            desk.session.fetch_add(1, Ordering::Relaxed);
        }
    };
    let tell_of_the_plugin = async {
        loop {
            plugin.returned().await;
            bus.nudge(&return_address(&plugin.id, node.as_str())).await;
        }
    };
    let take_calls = async {
        let mut answers = JoinSet::new();
        loop {
            tokio::select! {
                call = calls.next() => drop(answers.spawn(answer(desk.clone(), call))),
                call = roll_calls.next() => call.reply(node).await,
                Some(_) = answers.join_next() => {}
            }
        }
    };
    tokio::select! {
        biased;
        never = greet => never,
        never = tell_of_the_plugin => never,
        never = take_calls => never,
    }
}

async fn answer(desk: Arc<Desk>, call: pillion_bus::Call) {
    match call.request() {
        Ok(Request::Describe { volume_id, claim, needs_id, existing }) => {
            call.reply(&desk.describe(&volume_id, &claim, needs_id, existing.as_ref()).await).await
        }
        Ok(Request::Act(order)) => desk.take(&order, call).await,
        Ok(Request::Survey { after }) => call.reply(&desk.survey(&after).await).await,
        Ok(Request::Identify) => call.reply(&desk.identify().await).await,
        Err(error) => tracing::warn!(%error, "ignoring a call that cannot be read"),
    }
}
