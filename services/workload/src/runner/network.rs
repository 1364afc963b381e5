//! The steps that set a group's network up and tear it down.

use std::fs;
use std::time::Duration;

use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::{Driver, Mode};
use pillion_sys::{failpoint, files, mounts};
use serde_json::json;

use super::Runner;
use crate::drivers::PAUSE;
use crate::faults::network_error;
use crate::network::{NetworkRequest, cni, namespace, result};
use crate::plan::Seen;
use crate::record::NetworkRecord;

impl Runner {
    /// If this is cut short, all of it is torn down before the next try: a plugin need not take the same ADD twice.
    pub(super) async fn connect(&self, seen: &mut Seen, request: NetworkRequest) -> Result<(), Fault> {
        let NetworkRequest { signature, has_pause_container, mode, ports } = request;
        let group = seen.group.clone();
        let cni = self.cni(&group);
        let configuration = cni.configuration(&mode).await?;
        let mut network = NetworkRecord { signature, has_pause_container, configuration, ports, ..Default::default() };
        self.save(seen, |record| record.network = Some(network.clone())).await?;
        let pid = if has_pause_container { Some(self.drivers.docker.start_pause(&group).await?) } else { None };
        files::attempt("mount a network namespace on", &group.namespace(), move |path| namespace::pin(pid, path))
            .await
            .map_err(|fault| network_error(fault.message()).with_hint("Run the runner as root, on the host itself"))?;

        // The reference plugins race with each other over the chains that all groups share.
        let _guard = self.locks.lock("cni").await;
        let configuration = json!({"cniVersion": "0.4.0", "name": "loopback"});
        cni.call("ADD", &json!({"type": "loopback"}), &NetworkRecord { configuration, ..Default::default() }).await?;
        for plugin in cni::plugins(&network.configuration) {
            failpoint("before a CNI plugin");
            network.result = Some(cni.call("ADD", plugin, &network).await?);
            network.added += 1;
            self.save(seen, |record| record.network = Some(network.clone())).await?;
        }
        if mode == Mode::Bridge {
            cni.admit_mapped_ports().await?;
        }
        let address = result::address(network.result.as_ref())?;
        self.save(seen, |record| record.network = Some(NetworkRecord { address: Some(address), ..network })).await
    }

    pub(super) async fn disconnect(&self, seen: &mut Seen) -> Result<(), Fault> {
        let group = seen.group.clone();
        if let Some(mut network) = seen.record.network.clone() {
            // The address goes first, so that a group which is wanted again does not take what is left for whole.
            network.address = None;
            self.save(seen, |record| record.network = Some(network.clone())).await?;
            let _guard = self.locks.lock("cni").await;
            for (index, plugin) in cni::plugins(&network.configuration).iter().enumerate().rev() {
                match self.cni(&group).call("DEL", plugin, &network).await {
                    // What made a plugin's ADD fail, such as a mistake in the configuration, will make this fail for ever.
                    Err(fault) if index >= network.added => tracing::warn!("{fault}; it had not finished its ADD"),
                    undone => drop(undone?),
                }
                failpoint("after a CNI plugin");
            }
        }
        let unpin = |path: &_| mounts::detach_all(path).and_then(|()| files::ignore_missing(fs::remove_file(path)));
        files::attempt("unmount", &group.namespace(), unpin).await?;
        if seen.instances.contains_key(PAUSE) {
            self.drivers.remove(&group, PAUSE, Driver::Docker, Duration::ZERO).await?;
        }
        self.save(seen, |record| record.network = None).await
    }
}
