//! Making a group's damaged record anew, from the machine and from the bus.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use pillion_runtime::Goal;
use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::WorkloadSpec;

use crate::children::{Progress, progress};
use crate::drivers::HOLDER;
use crate::group::Group;
use crate::launch::KILL_TIMEOUT;
use crate::memory::{Attempt, Memory, Part, Time};
use crate::runner::Runner;

impl Runner {
    /// A task keeps the signature that it was started with, so the next plan replaces only one that is not as wanted.
    pub(crate) async fn salvage(&self, goal: &Goal<WorkloadSpec>, group: &Group) -> Result<Memory, Fault> {
        let (mut memory, mut volumes, now) = (Memory::default(), BTreeMap::new(), Time::now());
        for (key, reading) in self.parts.list().await?.into_iter().filter(|(key, _)| group.owns(key)) {
            let mut part = Part { spec: reading.spec(), sent: Some((reading.generation(), now)), ..Part::default() };
            if let Progress::Ready(result, revision) = progress(&group.name, &key, &part, &reading, now) {
                let path = result.get("path").and_then(|path| path.as_str()).filter(|_| key.starts_with("claim."));
                volumes.extend(path.map(|path| (key.clone(), PathBuf::from(path))));
                (part.result, part.revision) = (Some(result), revision);
            }
            memory.parts.insert(key, part);
        }
        let instances = self.drivers.list(group, &BTreeSet::from_iter(self.settings.driver.clone())).await?;
        for (task, instance) in instances.iter().filter(|(task, _)| *task != HOLDER) {
            let attempt = Attempt {
                driver: instance.driver,
                signature: instance.signature.clone(),
                is_proxy: task.starts_with("connect-"),
                kill_timeout: KILL_TIMEOUT,
                // Until its launch is known again, it may have any of them.
                volumes: volumes.clone(),
                ..Attempt::default()
            };
            memory.tasks.insert(task.clone(), attempt);
        }
        memory.is_admitted = !instances.is_empty();
        let last = self.groups.last_result(&goal.key);
        memory.ports = last.as_ref().map(|last| last.ports.clone()).unwrap_or_default();
        let reported = last.and_then(|last| last.address).filter(|_| self.groups.is_ready(&goal.key));
        memory.network =
            self.find_network(group, goal.last_spec(), &memory.ports, reported, instances.contains_key(HOLDER)).await;
        self.memories.put(group.name.as_str(), Some(&memory).filter(|memory| **memory != Memory::default())).await?;
        tracing::warn!("the group's record was damaged, and has been made anew from what runs and what NATS holds");
        Ok(memory)
    }
}
