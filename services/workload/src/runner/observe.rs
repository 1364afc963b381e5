//! Reads all that a plan needs.

use std::collections::BTreeMap;

use futures::future::join_all;
use pillion_runtime::{Goal, Waker};
use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::kinds::workload::{Driver, WorkloadSpec};
use pillion_sys::{files, mounts};

use super::Runner;
use crate::dns::HostDns;
use crate::network::result;
use crate::plan::Seen;
use crate::record::{GroupRecord, Time};
use crate::task::{FileChanges, FileSources, TaskSpec};

impl Runner {
    pub(super) async fn observe_group(&self, goal: &Goal<WorkloadSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let mut seen = self.observe_state(goal, waker).await?;
        if let Some(spec) = goal.wanted() {
            seen.blocker = Box::pin(self.check_spec(&mut seen, spec)).await.err();
        }
        // While the newest spec is blocked, the group is kept as the spec in its record has it.
        let kept = if seen.blocker.is_some() { seen.record.spec.clone() } else { None };
        let tasks = kept.as_ref().or(goal.last_spec()).map(TaskSpec::all).unwrap_or_default();
        seen.instances = self.drivers.list(&seen.group, self.uses_docker(&seen.record, &tasks)).await?;
        if let Some(spec) = kept.as_ref().or(goal.wanted()) {
            if spec.network.is_isolated() && tasks.iter().any(|task| task.proxy_of.is_some()) {
                seen.grpc = Some(self.grpc_address().await);
            }
            let host_dns = HostDns::read(&self.settings).await;
            let cni_dns = result::dns(seen.record.network.as_ref().and_then(|network| network.result.as_ref()));
            let chosen = [(&spec.network.dns).into(), cni_dns];
            let resolv_conf = |is_isolated| host_dns.render(&chosen, is_isolated);
            let has_instance = |task: &str| seen.instances.contains_key(task);
            seen.files = self.file_sources(&seen).compare(&tasks, resolv_conf, has_instance).await?;
        }
        if goal.wanted().is_none() && seen.record.is_empty() && seen.workers.is_empty() {
            self.supervisor.unregister(&seen.group);
        }
        self.metrics.update(&seen, goal.wanted().map(|_| &tasks[..]));
        Ok(seen)
    }

    /// Reads what is the same whichever spec is in force.
    async fn observe_state(&self, goal: &Goal<WorkloadSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let preflight_results = self.preflight_results.lock().remove(&goal.key.name).unwrap_or_default();
        let group = self.runner_dir.group(&goal.key.name);
        let is_record_rebuilt = self.records.is_damaged(group.name.as_str());
        let record = match is_record_rebuilt {
            true => Box::pin(self.rebuild_record(goal, &group)).await?,
            false => self.records.settled(group.name.as_str()).await?.unwrap_or_default(),
        };
        let (node, is_node_unsaved) = self.node.read(waker).await?;
        let states = join_all(record.children.iter().map(|(key, child)| self.children.state(&group.name, key, child)));
        let children = record.children.keys().cloned().zip(states.await).collect();
        let root = self.volume_root.clone();
        let (has_directory, volume_root, mounts) = files::attempt("read", &group.directory, move |directory| {
            Ok((directory.try_exists()?, root.canonicalize().unwrap_or(root), mounts::table()?))
        })
        .await?;
        Ok(Seen {
            now: Time::now(),
            workers: self.supervisor.register(&group, waker),
            group,
            record,
            is_record_rebuilt,
            node,
            is_node_unsaved,
            enabled_drivers: self.settings.driver.clone(),
            consul: self.consul.endpoint(),
            has_directory,
            volume_root,
            mount_points: mounts.iter().map(|mount| mount.point.clone()).collect(),
            children,
            grpc: None,
            instances: BTreeMap::new(),
            files: FileChanges::default(),
            missing_images: BTreeMap::new(),
            preflights: Vec::new(),
            preflight_results,
            blocker: None,
        })
    }

    /// A group that has nothing to do with Docker must go on working while Docker is down.
    fn uses_docker(&self, record: &GroupRecord, tasks: &[TaskSpec<'_>]) -> bool {
        (self.drivers.is_docker_enabled && tasks.iter().any(|task| task.settings.driver == Driver::Docker))
            || record.tasks.values().any(|task| task.driver == Driver::Docker)
            || record.network.as_ref().is_some_and(|network| network.has_pause_container)
    }

    pub(super) fn file_sources<'a>(&'a self, Seen { group, record, consul, .. }: &'a Seen) -> FileSources<'a> {
        FileSources { group, record, secrets: &self.secrets, consul }
    }

    async fn grpc_address(&self) -> Result<XdsAddress, Fault> {
        match self.settings.grpc.given_address().await? {
            Some(given) => Ok(given),
            None => self.settings.grpc.address_of(&self.consul, &*self.agent.get().await?),
        }
    }
}
