//! The supervisor runs each group's workers, which go on between passes.
//!
//! Nothing of a worker is stored: after a restart, the first pass starts it again.

mod relay;
mod script;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::Consul;
use pillion_runtime::Waker;
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, Name};
use pillion_sys::Secrets;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use relay::Target;
pub(crate) use script::ScriptCheck;

use crate::drivers::Drivers;
use crate::faults::pending;
use crate::group::Group;
use crate::record::Time;

/// A proxy that does not come back must not keep the others from being restarted.
const MAX_TURN: Duration = Duration::from_secs(30);

/// A worker is known by its whole value, so a change of any field replaces it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Worker {
    Relay {
        socket: PathBuf,
        target: Target,
    },
    Script(ScriptCheck),
    Pull {
        image: String,
    },
    WakeOnExit {
        task: String,
        driver: Driver,
        since: Time,
    },
    WakeAfter {
        since: Time,
        span: Duration,
    },
    /// This waits for the node's one turn to restart a proxy, and then holds it.
    RestartTurn {
        task: String,
    },
}

/// A worker reports here what holds it up, and the next pass reads that.
#[derive(Clone)]
struct FaultSlot {
    fault: Arc<Mutex<Option<Fault>>>,
    waker: Waker,
}

impl FaultSlot {
    fn set(&self, fault: Option<Fault>) {
        let before = std::mem::replace(&mut *self.fault.lock(), fault.clone());
        if before != fault {
            self.waker.wake();
        }
    }
}

struct GroupWorkers {
    waker: Waker,
    running: BTreeMap<Worker, (AbortOnDropHandle<()>, FaultSlot)>,
}

#[derive(Clone)]
pub(crate) struct Clients {
    pub(crate) drivers: Arc<Drivers>,
    pub(crate) consul: Consul,
    pub(crate) secrets: Secrets,
}

pub(crate) struct Supervisor {
    clients: Clients,
    groups: Mutex<HashMap<Name, GroupWorkers>>,
    restart_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Supervisor {
    pub(crate) fn new(clients: Clients) -> Self {
        Self { clients, groups: Mutex::default(), restart_turn: Arc::default() }
    }

    /// Registers the group's waker, and returns the workers that still run, each with what holds it up.
    pub(crate) fn register(&self, group: &Group, waker: &Waker) -> BTreeMap<Worker, Option<Fault>> {
        let mut groups = self.groups.lock();
        let empty = || GroupWorkers { waker: waker.clone(), running: BTreeMap::new() };
        let running = &mut groups.entry(group.name.clone()).or_insert_with(empty).running;
        running.retain(|_, (handle, _)| !handle.is_finished());
        running.iter().map(|(worker, (_, slot))| (worker.clone(), slot.fault.lock().clone())).collect()
    }

    pub(crate) fn unregister(&self, group: &Group) {
        self.groups.lock().remove(&group.name);
    }

    pub(crate) fn wake(&self, group: &Group) {
        if let Some(workers) = self.groups.lock().get(&group.name) {
            workers.waker.wake();
        }
    }

    /// Stops the group's workers that are not in `wanted`, and starts those that are missing.
    pub(crate) fn set(&self, group: &Group, mut wanted: BTreeSet<Worker>) -> Result<(), Fault> {
        let mut groups = self.groups.lock();
        let Some(GroupWorkers { waker, running }) = groups.get_mut(&group.name) else { return Ok(()) };
        running.retain(|worker, _| wanted.contains(worker));
        wanted.retain(|worker| !running.contains_key(worker));
        for worker in wanted {
            let slot = FaultSlot { fault: Arc::default(), waker: waker.clone() };
            let handle = self.spawn(group.clone(), worker.clone(), slot.clone())?;
            running.insert(worker, (handle, slot));
        }
        Ok(())
    }

    fn spawn(&self, group: Group, worker: Worker, slot: FaultSlot) -> Result<AbortOnDropHandle<()>, Fault> {
        let drivers = self.clients.drivers.clone();
        Ok(AbortOnDropHandle::new(match worker {
            Worker::Relay { socket, target } => tokio::spawn(relay::serve(relay::listen(&socket)?, target)),
            Worker::Script(check) => tokio::spawn(check.repeat(group, self.clients.clone(), slot)),
            Worker::Pull { image } => tokio::spawn(pull_until_present(image, drivers, slot)),
            Worker::WakeOnExit { task, driver, .. } => tokio::spawn(async move {
                // A wait that fails at once must not turn into a busy loop of passes.
                futures::join!(drivers.wait(&group, &task, driver), sleep(Duration::from_millis(200)));
                slot.waker.wake();
            }),
            Worker::RestartTurn { task } => {
                *slot.fault.lock() = Some(pending(format!("the task `{task}` waits for its turn to be restarted")));
                let turn = self.restart_turn.clone();
                tokio::spawn(async move {
                    let _turn = turn.lock().await;
                    slot.set(None);
                    sleep(MAX_TURN).await;
                })
            }
            Worker::WakeAfter { since, span } => tokio::spawn(async move {
                sleep(since.left_of(span, Time::now()).unwrap_or_default() + Duration::from_millis(1)).await;
                slot.waker.wake();
            }),
        }))
    }
}

async fn pull_until_present(image: String, drivers: Arc<Drivers>, slot: FaultSlot) {
    let mut backoff = Duration::from_secs(1);
    while let Err(fault) = drivers.docker.pull(&image).await {
        slot.set(Some(fault));
        sleep(backoff).await;
        backoff = (backoff * 2).min(Duration::from_secs(30));
    }
    slot.waker.wake();
}
