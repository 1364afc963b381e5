//! Removing what no group has on record.
//!
//! NATS can bring back a part that was deleted. Docker can finish creating a container after the runner that asked for
//! it was killed, and its group deleted.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use pillion_runtime::Store;
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, Reason};

use crate::children::Children;
use crate::drivers::{Drivers, HOLDER};
use crate::group::{Group, Home};
use crate::memory::Memory;

/// For a stream that is put back under a connection that stays up.
const PARTS_PERIOD: Duration = Duration::from_secs(600);
const CONTAINERS_PERIOD: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

pub(crate) struct Strays {
    pub(crate) home: Home,
    pub(crate) memories: Arc<Store<Memory>>,
    pub(crate) parts: Arc<Children>,
    pub(crate) drivers: Arc<Drivers>,
    pub(crate) switched_on: BTreeSet<Driver>,
}

impl Strays {
    pub(crate) async fn keep_deleting_parts(&self) -> Infallible {
        loop {
            let mut session = self.parts.bus.session().await;
            let pause = match self.delete_parts().await {
                Ok(()) => PARTS_PERIOD,
                Err(fault) if fault.reason == Reason::NatsDenied => {
                    tracing::warn!("cannot look for parts that no workload wants: {fault}");
                    PARTS_PERIOD
                }
                Err(_) => RETRY,
            };
            tokio::select! {
                () = session.ended() => {}
                () = self.parts.rewound.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// A group puts a part on record before it sends it, and each write here is conditional. So no wanted one is lost.
    async fn delete_parts(&self) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for (key, reading) in self.parts.list().await?.into_iter().filter(|(_, reading)| reading.is_alive()) {
            if let Some(group) = reading.group().map(|name| self.home.group(&name)).filter(|group| group.owns(&key)) {
                outcome = outcome.and(self.delete_if_stray(&group, &key, reading.generation()).await);
            }
        }
        outcome
    }

    async fn delete_if_stray(&self, group: &Group, key: &str, generation: u64) -> Result<(), Fault> {
        let memory = self.memories.get(group.name.as_str())?.unwrap_or_default();
        if memory.parts.contains_key(key) {
            return Ok(());
        }
        let instances = self.drivers.list(group, &self.switched_on).await?;
        if instances.keys().any(|task| task != HOLDER && !memory.tasks.contains_key(task)) {
            return Err(Fault::passing(Reason::PartPending, "a task that is not on record may still use it"));
        }
        self.parts.send(&group.name, key, None, generation).await?;
        tracing::info!(part = key, "deleted a part that its workload no longer has");
        Ok(())
    }

    pub(crate) async fn keep_removing_containers(&self) -> Infallible {
        while self.switched_on.contains(&Driver::Docker) {
            let is_gone = |group: &Group| matches!(self.memories.get(group.name.as_str()), Ok(None));
            if let Err(fault) = self.drivers.engine.remove_unstarted(&self.home, is_gone).await {
                tracing::debug!(%fault, "cannot look for containers that were left behind");
            }
            tokio::time::sleep(CONTAINERS_PERIOD).await;
        }
        std::future::pending().await
    }
}
