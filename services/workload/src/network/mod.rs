//! A group's own network namespace.

mod cni;
mod lost;

use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sched::{CloneFlags, unshare};
use pillion_schemas::kinds::workload::{Driver, Mapping, Mode, WorkloadSpec};
use pillion_schemas::{Fault, Reason};
use pillion_sys::{failpoint, files, mounts};
use serde_json::{Value, json};

use crate::drivers::HOLDER;
use crate::group::{Group, short_hash};
use crate::launch::drivers;
use crate::memory::Attachment;
use crate::observe::Seen;
use crate::ports::Ports;
use crate::runner::Runner;
use cni::Cni;

pub(crate) struct Wanted {
    pub(crate) signature: String,
    /// Docker can put a container only into the namespace of another.
    pub(crate) has_holder: bool,
    mode: Mode,
    ports: Vec<Mapping>,
}

impl Wanted {
    /// `None` in the host's network.
    pub(crate) fn of(spec: &WorkloadSpec, ports: &Ports) -> Option<Self> {
        let has_holder = drivers(spec).any(|driver| driver == Driver::Docker);
        let (mode, ports) = (spec.network.mode.clone(), Vec::from_iter(ports.values().copied()));
        spec.network.is_isolated().then(|| Self {
            signature: short_hash(&(&mode, has_holder, &ports)),
            has_holder,
            mode,
            ports,
        })
    }
}

impl Runner {
    pub(crate) async fn network_configuration(&self, group: &Group, mode: &Mode) -> Result<Value, Fault> {
        let cni = Cni { settings: &self.settings.network, group };
        let configuration = match mode {
            Mode::Cni(name) => cni.named(name).await?,
            _ => cni.bridge(&self.home.path.join("addresses")),
        };
        cni.find_plugins(&configuration).map(|()| configuration)
    }

    /// If this is cut short, all of it is torn down before the next try: a plugin need not take the same ADD twice.
    pub(crate) async fn connect(
        &self,
        seen: &mut Seen,
        Wanted { signature, has_holder, mode, ports }: Wanted,
    ) -> Result<(), Fault> {
        let group = seen.group.clone();
        let cni = Cni { settings: &self.settings.network, group: &group };
        let configuration = self.network_configuration(&group, &mode).await?;
        let mut attachment = Attachment { signature, has_holder, configuration, ports, ..Attachment::default() };
        self.remember(seen, |memory| memory.network = Some(attachment.clone())).await?;
        let holder = if has_holder { Some(self.drivers.engine.hold_network(&group).await?) } else { None };
        files::attempt("mount a network namespace on", &group.namespace(), move |path| pin_namespace(holder, path))
            .await
            .map_err(|fault| {
                Fault::stalled(Reason::NetworkError, fault.message())
                    .with_hint("Run the runner as root, on the host itself")
            })?;

        // The reference plugins race with each other over the chains that all groups share.
        let _alone = self.one_at_a_time.lock("cni").await;
        cni.call(
            "ADD",
            &json!({"type": "loopback"}),
            &Attachment { configuration: json!({"cniVersion": "0.4.0", "name": "loopback"}), ..Attachment::default() },
        )
        .await?;
        for plugin in cni::plugins(&attachment.configuration.clone()) {
            failpoint("before a CNI plugin");
            attachment.result = Some(cni.call("ADD", plugin, &attachment).await?);
            attachment.added += 1;
            self.remember(seen, |memory| memory.network = Some(attachment.clone())).await?;
        }
        if mode == Mode::Bridge {
            cni.admit_mapped_ports().await?;
        }
        let (address, dns) = cni::outcome(attachment.result.as_ref())?;
        self.remember(seen, |memory| memory.network = Some(Attachment { address: Some(address), dns, ..attachment }))
            .await
    }

    pub(crate) async fn disconnect(&self, seen: &mut Seen) -> Result<(), Fault> {
        let group = seen.group.clone();
        if let Some(attachment) = seen.memory.network.clone() {
            // So that a group which is wanted again after all does not take what is left for whole.
            self.remember(seen, |memory| memory.network = Some(Attachment { address: None, ..attachment.clone() }))
                .await?;
            let (cni, _alone) =
                (Cni { settings: &self.settings.network, group: &group }, self.one_at_a_time.lock("cni").await);
            for (index, plugin) in cni::plugins(&attachment.configuration).iter().enumerate().rev() {
                match cni.call("DEL", plugin, &attachment).await {
                    // What made its ADD fail, such as a mistake in the configuration, will make this fail for ever.
                    Err(fault) if index >= attachment.added => tracing::warn!("{fault}; it had not finished its ADD"),
                    undone => drop(undone?),
                }
                failpoint("after a CNI plugin");
            }
        }
        files::attempt("unmount", &group.namespace(), |path| {
            mounts::detach_all(path).and_then(|()| files::ignore_missing(fs::remove_file(path)))
        })
        .await?;
        if seen.instances.contains_key(HOLDER) {
            self.drivers.remove(&group, HOLDER, Driver::Docker, Default::default()).await?;
        }
        self.remember(seen, |memory| memory.network = None).await
    }
}

/// Mounts the namespace of the process `holder`, or a new one, so that it outlives the runner.
fn pin_namespace(holder: Option<i64>, path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::File::create(path)?;
    let pin = |namespace: PathBuf| Ok(rustix::mount::mount_bind(namespace, path)?);
    match holder {
        Some(pid) => pin(format!("/proc/{pid}/ns/net").into()),
        // On a thread of its own, which ends inside the new namespace.
        None => std::thread::scope(|scope| {
            let made = scope.spawn(|| {
                unshare(CloneFlags::CLONE_NEWNET)
                    .map_err(io::Error::from)
                    .and_then(|()| pin("/proc/thread-self/ns/net".into()))
            });
            made.join().unwrap_or_else(|_| Err(io::Error::other("the thread has failed")))
        }),
    }
}
