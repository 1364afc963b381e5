//! Reading all that a plan needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use pillion_consul::Endpoint;
use pillion_runtime::{Goal, Waker, files, mounts};
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::kinds::workload::{Driver, WorkloadSpec};
use pillion_schemas::{Fault, Reason, Warning};

use crate::dns::HostDns;
use crate::drivers::{HOLDER, Instance, State};
use crate::duties::Duty;
use crate::group::Group;
use crate::inputs::{Input, Sources};
use crate::launch::{check_drivers, members};
use crate::memory::{Memory, Standing, Time};
use crate::network::Wanted;
use crate::parts::Reading;
use crate::ports;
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
}

impl Runner {
    pub(crate) async fn look(&self, goal: &Goal<WorkloadSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let group = self.home.group(&goal.key.name);
        let memory = self.memories.settled(group.name.as_str()).await?.unwrap_or_default();
        let (node, mut obstacle) = (self.node().await?, None);
        if let Some((spec, node)) = goal.wanted().zip(node.as_ref()) {
            obstacle = self.check(&group, &memory, spec, node).await.err();
        }
        let in_force = memory.spec.clone().filter(|_| obstacle.is_some());
        let members = in_force.as_ref().or(goal.last_spec()).map(members).unwrap_or_default();
        let on_record = memory
            .tasks
            .values()
            .map(|task| task.driver)
            .chain(memory.network.iter().filter(|network| network.has_holder).map(|_| Driver::Docker));
        let in_use = members
            .iter()
            .map(|member| member.settings.driver)
            .filter(|driver| self.settings.driver.contains(driver))
            .chain(on_record);
        let instances = self.drivers.list(&group, &BTreeSet::from_iter(in_use)).await?;
        let parts =
            futures::future::join_all(memory.parts.keys().map(async |key| (key.clone(), self.parts.read(key).await)))
                .await;

        let (directory, root) = (group.directory.clone(), self.settings.volume_root.clone().unwrap_or_default());
        let on_disk = move |_: &_| Ok((directory.try_exists()?, root.canonicalize().unwrap_or(root), mounts::table()?));
        let (has_files, root, table) = files::attempt("read", &group.directory, on_disk).await?;
        let mut seen = Seen {
            now: Time::now(),
            node,
            obstacle,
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
            instances,
            has_files,
        };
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

    /// All that can be known before anything is stopped for a spec.
    async fn check(&self, group: &Group, memory: &Memory, spec: &WorkloadSpec, node: &Standing) -> Result<(), Fault> {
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
        Ok(())
    }

    /// What the node's agent last said, also from before a restart.
    async fn node(&self) -> Result<Option<Standing>, Fault> {
        const NAME: &str = "node";
        let _alone = self.one_at_a_time.lock(NAME).await;
        let (stored, heard) = (self.standing.settled(NAME).await?, self.facts.borrow().as_deref().map(Standing::from));
        if heard.is_some() && heard != stored {
            self.standing.put(NAME, heard.as_ref()).await?;
        }
        Ok(heard.or(stored))
    }

    async fn grpc(&self) -> Result<XdsAddress, Fault> {
        match self.settings.grpc.given_address().await? {
            Some(given) => Ok(given),
            None => self.settings.grpc.address_of(&self.consul, &*self.agent.get().await?),
        }
    }
}
