//! The node's service carries out the controller's requests, and reports what the node holds.

mod conditions;
mod executor;
mod existing;
mod mounter;
mod survey;
mod targets;
mod unmounter;
mod views;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use pillion_runtime::{NodeArgs, Runtime, Selector};
use pillion_schemas::Segment;
use pillion_sys::UsageError;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::NODE;
use crate::machine::{MachineId, NodeRecord};
use crate::plugin::Plugin;
use crate::protocol::{Request, node_address, return_address, roll_call_address};
use executor::NodeExecutor;
use mounter::Mounter;
use views::PluginPath;

#[derive(Clone, clap::Args)]
pub(crate) struct PathArgs {
    /// Where volumes are staged and published; plugins must see it too [default: <state-dir>/csi-node/volumes]
    #[arg(long, env = "PILLION_ROOT", value_name = "DIR")]
    root: Option<PathBuf>,
    /// Let a claim's `existing` release other programs' mounts under this directory. It can be repeated
    #[arg(long, env = "PILLION_EXISTING_ROOT", value_name = "DIR", value_delimiter = ',')]
    existing_root: Vec<PathBuf>,
    /// A directory of the node that a plugin sees at another path, such as disk=/opt/nomad/client/csi/node/disk:/local/csi. It can be repeated
    #[arg(long, env = "PILLION_PLUGIN_PATH", value_name = "ID=/DIR:/PLUGIN_DIR", value_delimiter = ',')]
    plugin_path: Vec<PluginPath>,
    /// A file whose text changes when the machine starts again, and only then
    #[arg(long, env = "PILLION_BOOT_ID_FILE", value_name = "FILE", default_value = "/proc/sys/kernel/random/boot_id")]
    boot_id_file: PathBuf,
}

/// The mount table has paths with their links resolved.
fn resolved(path: &Path, flag: &str) -> Result<PathBuf> {
    let path = path.canonicalize().with_context(|| format!("cannot use {} ({flag})", path.display()))?;
    path.to_str().ok_or_else(|| UsageError(format!("{flag} must be UTF-8, as CSI's paths are")))?;
    Ok(path)
}

pub(crate) async fn serve(runtime: &Runtime, args: &NodeArgs, mut paths: PathArgs, plugins: Vec<Plugin>) -> Result<()> {
    let (name, mut manager) = (args.name()?, runtime.node_manager(args)?);
    let root = match paths.root {
        Some(root) => root,
        None => args.directory_of(NODE)?.join("volumes"),
    };
    std::fs::create_dir_all(&root).with_context(|| format!("cannot use {} (--root)", root.display()))?;
    let root = resolved(&root, "--root")?;
    let existing_roots: Vec<_> =
        paths.existing_root.iter().map(|path| resolved(path, "--existing-root")).collect::<Result<_>>()?;

    for mapping in &mut paths.plugin_path {
        if plugins.iter().all(|plugin| plugin.id != mapping.plugin) {
            return Err(UsageError(format!("--plugin-path names `{}`, and no --plugin does", mapping.plugin)).into());
        }
        mapping.on_node = resolved(&mapping.on_node, "--plugin-path")?;
    }

    let boot = std::fs::read_to_string(&paths.boot_id_file);
    let boot = boot.with_context(|| format!("cannot read {} (--boot-id-file)", paths.boot_id_file.display()))?;
    // The controller's next request makes a damaged record anew, and until then the mount table speaks for it.
    let (identity, records) = (manager.cache("machine")?, Arc::new(manager.cache::<NodeRecord>("site")?));
    let in_a_record =
        || records.names().iter().find_map(|name| Some(records.get(name).ok()??.view?.attachment.machine.state_id));
    let state_id =
        identity.get("id")?.or(identity.get("copy")?).or_else(in_a_record).unwrap_or_else(|| fastrand::u64(..));
    identity.put("id", Some(&state_id)).await?;
    // Without its id, a machine that has started again would be taken for a replacement. A full disk can do without the copy.
    let _ = identity.put("copy", Some(&state_id)).await;
    let machine = MachineId { boot: boot.trim().into(), state_id, node_id: None };

    let prefixes = Arc::new(manager.cache("prefix")?);
    manager.provide(NODE, &Selector::Scope(name.clone()));
    let executors = plugins.into_iter().map(|plugin| {
        let root = root.join(plugin.id.as_str());
        let plugin_paths = paths.plugin_path.iter().filter(|mapping| mapping.plugin == plugin.id).cloned().collect();
        let existing_roots = existing_roots.clone();
        let mounter = Mounter { plugin, root, existing_roots, plugin_paths, ignored: Default::default() };
        let executor = NodeExecutor::new(mounter, machine.clone(), records.clone(), prefixes.clone());
        serve_plugin(Arc::new(executor), runtime, &name)
    });
    manager.run_with(async { futures::future::try_join_all(executors).await.map(drop) }).await
}

async fn serve_plugin(executor: Arc<NodeExecutor>, runtime: &Runtime, node: &Segment) -> Result<()> {
    let (plugin, bus) = (&executor.mounter.plugin, &runtime.bus);
    let mut calls = bus.listen(&node_address(&plugin.id, node.as_str())).await?;
    let mut roll_calls = bus.listen(&roll_call_address(&plugin.id)).await?;
    let announce_node = async {
        loop {
            let mut session = bus.session().await;
            *executor.connected_at.lock() = Instant::now();
            bus.nudge(&return_address(&plugin.id, node.as_str())).await;
            session.ended().await;
            executor.session.fetch_add(1, Ordering::Relaxed);
        }
    };
    let announce_plugin = async {
        loop {
            plugin.returned().await;
            bus.nudge(&return_address(&plugin.id, node.as_str())).await;
        }
    };
    let take_calls = async {
        let mut answers = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                call = calls.next() => drop(answers.spawn(answer(executor.clone(), call))),
                call = roll_calls.next() => call.reply(node).await,
                Some(_) = answers.join_next() => {}
            }
        }
    };
    futures::join!(announce_node, announce_plugin, take_calls, executor.watch_conditions(runtime.resync)).0
}

async fn answer(executor: Arc<NodeExecutor>, call: pillion_bus::Call) {
    match call.request() {
        Ok(Request::Describe { volume_id, claim, needs_id, existing }) => {
            call.reply(&executor.describe(&volume_id, &claim, needs_id, existing.as_ref()).await).await
        }
        Ok(Request::Act(request)) => executor.handle(&request, None, call).await,
        Ok(Request::Expand { request, claim, size }) => executor.handle(&request, Some((&claim, size)), call).await,
        Ok(Request::Survey { after, prefix }) => call.reply(&executor.survey(&after, prefix).await).await,
        Ok(Request::Identify) => call.reply(&executor.identify().await).await,
        Err(error) => tracing::warn!(%error, "ignoring a call that cannot be read"),
    }
}
