//! The garbage collector removes what no group has on record.
//!
//! NATS can bring back a child that was deleted. Docker can finish creating a container after the runner that asked for
//! it was killed, and its group deleted.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use pillion_runtime::Store;
use pillion_schemas::{Fault, Reason};

use crate::children::Children;
use crate::drivers::{Drivers, PAUSE};
use crate::faults::pending;
use crate::group::{Group, RunnerDir};
use crate::record::GroupRecord;

/// The period catches a stream that is put back under a connection that stays up.
const CHILDREN_PERIOD: Duration = Duration::from_secs(600);
const CONTAINERS_PERIOD: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

pub(crate) struct GarbageCollector {
    pub(crate) runner_dir: RunnerDir,
    pub(crate) records: Arc<Store<GroupRecord>>,
    pub(crate) children: Arc<Children>,
    pub(crate) drivers: Arc<Drivers>,
}

impl GarbageCollector {
    pub(crate) async fn keep_deleting_children(&self) -> Infallible {
        loop {
            let mut session = self.children.client.bus.session().await;
            let pause = match self.delete_children().await {
                Ok(()) => CHILDREN_PERIOD,
                Err(fault) if fault.reason == Reason::NatsDenied => {
                    tracing::warn!("cannot look for parts that no workload wants: {fault}");
                    CHILDREN_PERIOD
                }
                Err(_) => RETRY,
            };
            tokio::select! {
                () = session.ended() => {}
                () = self.children.rewound.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// A group puts a child on record before it sends it, and each write here is conditional. So no wanted one is lost.
    async fn delete_children(&self) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for (key, snapshot) in self.children.list().await?.into_iter().filter(|(_, snapshot)| snapshot.is_alive()) {
            let Some(name) = snapshot.group() else { continue };
            let group = self.runner_dir.group(&name);
            if group.owns(&key) {
                outcome = outcome.and(self.delete_if_unrecorded(&group, &key, snapshot.generation()).await);
            }
        }
        outcome
    }

    async fn delete_if_unrecorded(&self, group: &Group, key: &str, generation: u64) -> Result<(), Fault> {
        let record = self.records.get(group.name.as_str())?.unwrap_or_default();
        if record.children.contains_key(key) {
            return Ok(());
        }
        let instances = self.drivers.list(group, self.drivers.is_docker_enabled).await?;
        if instances.keys().any(|task| task != PAUSE && !record.tasks.contains_key(task)) {
            return Err(pending("a task that is not on record may still use it"));
        }
        self.children.send(&group.name, key, None, generation).await?;
        tracing::info!(part = key, "deleted a part that its workload no longer has");
        Ok(())
    }

    pub(crate) async fn keep_removing_containers(&self) -> Infallible {
        loop {
            let is_gone = |group: &Group| matches!(self.records.get(group.name.as_str()), Ok(None));
            if let Err(fault) = self.drivers.docker.remove_unstarted(&self.runner_dir, is_gone).await {
                tracing::debug!(%fault, "cannot look for containers that were left behind");
            }
            tokio::time::sleep(CONTAINERS_PERIOD).await;
        }
    }
}
