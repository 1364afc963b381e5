//! Reading all that a plan needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use pillion_consul::Endpoint;
use pillion_runtime::{Goal, Waker};
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::kinds::workload::{Driver, WorkloadSpec};
use pillion_schemas::{Fault, Reason, Severity, Warning};
use pillion_sys::{files, mounts};

use crate::children::Reading;
use crate::dns::HostDns;
use crate::drivers::{HOLDER, Instance, State};
use crate::duties::Duty;
use crate::group::Group;
use crate::inputs::{Input, Sources};
use crate::launch::{check_drivers, members};
use crate::memory::{Memory, Standing, Time};
use crate::network::Wanted;
use crate::ports::{self, Ports};
use crate::runner::Runner;

pub(crate) struct Seen {
    pub(crate) now: Time,
    pub(crate) group: Group,
    pub(crate) memory: Memory,
    pub(crate) node: Option<Standing>,
    /// Those that are switched on.
    pub(crate) drivers: Vec<Driver>,
    pub(crate) consul: Endpoint,
    /// Only if a proxy reaches it through the socket.
    pub(crate) grpc: Option<Result<XdsAddress, Fault>>,
    /// By task.
    pub(crate) instances: BTreeMap<String, Instance>,
    pub(crate) has_namespace: bool,
    pub(crate) has_files: bool,
    pub(crate) volume_root: PathBuf,
    /// Every mount point.
    pub(crate) mounted: BTreeSet<PathBuf>,
    pub(crate) parts: BTreeMap<String, Result<Reading, Fault>>,
    /// With their tasks' names.
    pub(crate) outdated: Vec<(String, Input)>,
    /// By task, why a file cannot be given to it.
    pub(crate) lacking: BTreeMap<String, Fault>,
    pub(crate) unwanted: Vec<PathBuf>,
    pub(crate) duties: BTreeSet<Duty>,
    pub(crate) warnings: Vec<Warning>,
    /// The images that Docker has to pull before a task is replaced, each with how that is going.
    pub(crate) missing: BTreeMap<String, Fault>,
    /// Why the newest spec cannot be had. The rest is then seen for the spec in the memory.
    pub(crate) obstacle: Option<Fault>,
}

impl Seen {
    pub(crate) fn is_running(&self, task: &str) -> bool {
        self.instances.get(task).is_some_and(|instance| matches!(instance.state, State::Running(_)))
    }

    pub(crate) fn has_tasks(&self) -> bool {
        self.memory.tasks.keys().chain(self.instances.keys()).any(|task| task != HOLDER)
    }

    pub(crate) fn has_traces_of_a_network(&self) -> bool {
        self.memory.network.is_some() || self.has_namespace || self.instances.contains_key(HOLDER)
    }

    /// After a reboot, a claim's old status still says `ready`. Only the mount table shows that the controller has acted since.
    pub(crate) fn unmounted(&self, path: &Path) -> Option<Fault> {
        let is_there = self.mounted.contains(path) && path.starts_with(&self.volume_root);
        (!is_there).then(|| {
            let problem = format!("{} is not a mount under the runner's `--volume-root`", path.display());
            Fault::awaited(Reason::PartPending, problem).with_hint(
                "If the claim is ready, give the runner the CSI service's `--root` as `--volume-root`, with its mounts",
            )
        })
    }
}

/// What someone has to act on says more than what is only waiting for that.
pub(crate) fn gravest(faults: Vec<Fault>) -> Option<Fault> {
    faults.into_iter().min_by_key(|fault| (fault.severity != Severity::Stalled, fault.reason == Reason::PartPending))
}

impl Runner {
    pub(crate) async fn look(&self, goal: &Goal<WorkloadSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let group = self.home.group(&goal.key.name);
        let memory = match self.memories.is_damaged(group.name.as_str()) {
            true => Box::pin(self.salvage(goal, &group)).await?,
            false => self.memories.settled(group.name.as_str()).await?.unwrap_or_default(),
        };
        let node = self.node(waker).await?;
        let parts =
            futures::future::join_all(memory.parts.keys().map(async |key| (key.clone(), self.parts.read(key).await)))
                .await;

        let (directory, root) = (group.directory.clone(), self.settings.volume_root.clone().unwrap_or_default());
        let on_disk = move |_: &_| Ok((directory.try_exists()?, root.canonicalize().unwrap_or(root), mounts::table()?));
        let (has_files, root, table) = files::attempt("read", &group.directory, on_disk).await?;
        let mut seen = Seen {
            now: Time::now(),
            node,
            obstacle: None,
            missing: BTreeMap::new(),
            volume_root: root,
            unwanted: Vec::new(),
            warnings: self.duties.warnings(&group),
            drivers: self.settings.driver.clone(),
            consul: self.consul.endpoint(),
            grpc: None,
            has_namespace: table.iter().any(|mount| mount.point == group.namespace()),
            mounted: table.into_iter().map(|mount| mount.point).collect(),
            parts: parts.into_iter().collect(),
            outdated: Vec::new(),
            lacking: BTreeMap::new(),
            duties: self.duties.of(&group, waker),
            group,
            memory,
            instances: BTreeMap::new(),
            has_files,
        };
        if let Some(spec) = goal.wanted() {
            seen.obstacle = Box::pin(self.obstacle(&mut seen, spec)).await;
        }
        let in_force = seen.memory.spec.clone().filter(|_| seen.obstacle.is_some());
        let members = in_force.as_ref().or(goal.last_spec()).map(members).unwrap_or_default();
        let holder = seen.memory.network.iter().filter(|network| network.has_holder).map(|_| Driver::Docker);
        let in_use = members
            .iter()
            .map(|member| member.settings.driver)
            .filter(|driver| self.settings.driver.contains(driver))
            .chain(seen.memory.tasks.values().map(|task| task.driver))
            .chain(holder);
        let in_use = BTreeSet::from_iter(in_use);
        seen.instances = self.drivers.list(&seen.group, &in_use).await?;
        if let Some(spec) = in_force.as_ref().or(goal.wanted()) {
            if spec.network.is_isolated() && members.iter().any(|member| member.proxy_of.is_some()) {
                seen.grpc = Some(self.grpc().await);
            }
            let (host, of_cni) = (
                HostDns::read(&self.settings).await,
                seen.memory.network.as_ref().map(|network| network.dns.clone()).unwrap_or_default(),
            );
            let sources =
                Sources { group: &seen.group, memory: &seen.memory, secrets: &self.secrets, consul: &seen.consul };
            for member in &members {
                let resolver = host.render(&[&spec.network.dns, &of_cni], member.is_isolated);
                if member.is_isolated && !resolver.contains("nameserver") {
                    let message = format!(
                        "the task `{}` has no name server that it can reach; set `network.dns.servers`",
                        member.name
                    );
                    seen.warnings.push(Warning::new(Reason::NetworkError, message));
                }
                let (outdated, fault) = sources.outdated(member, resolver).await;
                seen.outdated.extend(outdated.into_iter().map(|input| (member.name.clone(), input)));
                seen.lacking.extend(fault.map(|fault| (member.name.clone(), fault)));
            }
            seen.unwanted = sources.unwanted(&members, |task| seen.instances.contains_key(task)).await?;
        }
        if goal.wanted().is_none() && seen.memory == Memory::default() && seen.duties.is_empty() {
            self.duties.forget(&seen.group);
        }
        self.figures.note(&seen, goal.wanted().map(|_| &members[..]));
        Ok(seen)
    }

    /// All that can be known, or had, before anything is stopped for a spec.
    async fn obstacle(&self, seen: &mut Seen, spec: &WorkloadSpec) -> Option<Fault> {
        let node = seen.node.as_ref().filter(|node| !node.is_draining)?;
        let ports = match self.check(&seen.group, &seen.memory, spec, node).await {
            Ok(ports) => ports,
            Err(fault) => return Some(fault),
        };
        self.look_for_new_images(seen).await;
        let is_a_change = !seen.memory.tasks.is_empty() && seen.memory.spec.as_ref() != Some(spec);
        if is_a_change { gravest(self.prepare(seen, spec, &ports).await) } else { None }
    }

    /// Returns the ports that the group would get.
    async fn check(
        &self,
        group: &Group,
        memory: &Memory,
        spec: &WorkloadSpec,
        node: &Standing,
    ) -> Result<Ports, Fault> {
        check_drivers(spec, &self.settings.driver)?;
        let requests = ports::requests(spec, node)?;
        let ports = if ports::are_met(&requests, &memory.ports) {
            memory.ports.clone()
        } else {
            // Only a trial, so that a port in use stops nothing. The step that reserves them chooses anew, under a lock.
            self.choose_ports(group, memory, &requests)?
        };
        let made = memory.network.as_ref().map(|made| &made.signature);
        if Wanted::of(spec, &ports).is_some_and(|wanted| Some(&wanted.signature) != made) {
            self.network_configuration(group, &spec.network.mode).await?;
        }
        Ok(ports)
    }

    async fn grpc(&self) -> Result<XdsAddress, Fault> {
        match self.settings.grpc.given_address().await? {
            Some(given) => Ok(given),
            None => self.settings.grpc.address_of(&self.consul, &*self.agent.get().await?),
        }
    }
}
