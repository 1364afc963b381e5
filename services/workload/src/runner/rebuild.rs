//! Makes a group's damaged record anew, from what runs and what NATS holds. It only reads; a step stores the result.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use pillion_runtime::Goal;
use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::{Mapping, Mode, WorkloadSpec};
use pillion_sys::files;
use serde_json::json;

use super::Runner;
use crate::children::ChildState;
use crate::drivers::{Instance, PAUSE};
use crate::group::Group;
use crate::network::{NetworkRequest, cni, namespace};
use crate::record::{ChildRecord, GroupRecord, NetworkRecord, TaskRecord, Time};
use crate::task::KILL_TIMEOUT;

impl Runner {
    /// A task keeps the signature that it was started with, so the next plan replaces only one that is not as wanted.
    pub(super) async fn rebuild_record(&self, goal: &Goal<WorkloadSpec>, group: &Group) -> Result<GroupRecord, Fault> {
        let mut record = GroupRecord::default();
        let mut volumes = BTreeMap::new();
        for (key, snapshot) in self.children.list().await?.into_iter().filter(|(key, _)| group.owns(key)) {
            let sent = Some((snapshot.generation(), Time::now()));
            let mut child = ChildRecord { spec: snapshot.spec(), sent, ..ChildRecord::default() };
            if let ChildState::Ready(result, revision) = snapshot.state(&group.name, &key, &child) {
                (child.result, child.revision) = (Some(result), revision);
            }
            record.children.insert(key.clone(), child);
            if key.starts_with("claim.") {
                volumes.extend(record.result(&key, "path").map(|path| (key, PathBuf::from(path))));
            }
        }
        let mut instances = self.drivers.list(group, self.drivers.is_docker_enabled).await?;
        record.is_admitted = !instances.is_empty();
        let has_pause_container = instances.remove(PAUSE).is_some();
        for (name, Instance { driver, signature, .. }) in instances {
            // Until its launch is known again, a task may have any of the volumes.
            let volumes = volumes.clone();
            let (is_proxy, kill_timeout) = (name.starts_with("connect-"), KILL_TIMEOUT);
            let is_relayed = group.xds_socket(&name).exists();
            let task =
                TaskRecord { driver, signature, is_proxy, is_relayed, kill_timeout, volumes, ..Default::default() };
            record.tasks.insert(name, task);
        }
        let mut reported_address = None;
        if let Some(last) = self.groups.last_result(&goal.key) {
            record.ports = last.ports;
            reported_address = last.address.filter(|_| self.groups.is_ready(&goal.key));
        }
        let wanted = goal.last_spec().and_then(|spec| NetworkRequest::of(spec, &record.ports));
        if wanted.is_some() || has_pause_container || group.namespace().exists() {
            let network = self.rebuild_network(group, wanted, reported_address).await;
            record.network = Some(NetworkRecord { has_pause_container, ..network });
        }
        Ok(record)
    }

    /// `reported` is the address in a status that is `ready` for this very spec. A bridge network that still has it is
    /// kept. For any other, the record holds only what it takes to tear it down.
    async fn rebuild_network(
        &self,
        group: &Group,
        wanted: Option<NetworkRequest>,
        reported: Option<IpAddr>,
    ) -> NetworkRecord {
        let address = files::attempt("enter", &group.namespace(), namespace::address_in).await.ok().flatten();
        let is_bridged = address.is_some_and(|address| self.settings.network.bridge_subnet.contains(&address));
        let mode = match &wanted {
            Some(wanted) if !is_bridged => &wanted.mode,
            _ => &Mode::Bridge,
        };
        let configuration = self.cni(group).configuration(mode).await.unwrap_or_else(|_| json!({"plugins": []}));
        // The firewall plugin finds its rules by the address.
        let result = address.map(|address| {
            json!({"cniVersion": configuration["cniVersion"], "ips": [{"version": "4", "address": format!("{address}/32")}]})
        });
        let (address, added) = (address.map(IpAddr::from), cni::plugins(&configuration).len());
        let found = NetworkRecord { configuration, result, ..NetworkRecord::default() };
        match wanted {
            Some(NetworkRequest { mode: Mode::Bridge, signature, ports, .. }) if is_bridged && address == reported => {
                NetworkRecord { signature, ports, added, address, ..found }
            }
            // The port mapper removes all of a group's rules, but only if it is given some port.
            _ => NetworkRecord { ports: vec![Mapping { ip: Ipv4Addr::UNSPECIFIED.into(), port: 1, to: 1 }], ..found },
        }
    }
}
