//! What goes on for a group between passes. None of it is stored: after a restart, the first pass sets it up again.

mod relay;
mod script;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::Consul;
use pillion_runtime::Waker;
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, Name, Warning};
use pillion_sys::Secrets;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use relay::Target;
pub(crate) use script::Script;

use crate::drivers::Drivers;
use crate::group::Group;
use crate::memory::Time;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Duty {
    /// `socket` is the path that tasks see.
    Relay {
        socket: &'static str,
        target: Target,
    },
    Script(Script),
    /// Tries until Docker has this image.
    Pull(String),
    /// Wakes the group when the task ends.
    Watch {
        task: String,
        driver: Driver,
        since: Time,
    },
    /// Wakes it when a pause is over.
    Alarm {
        since: Time,
        span: Duration,
    },
}

#[derive(Default)]
struct Roster {
    waker: Option<Waker>,
    running: BTreeMap<Duty, (AbortOnDropHandle<()>, Trouble)>,
}

/// What keeps a duty from being done just now.
type Trouble = Arc<Mutex<Option<Fault>>>;

pub(crate) struct Duties {
    drivers: Arc<Drivers>,
    consul: Consul,
    secrets: Secrets,
    rosters: Mutex<HashMap<Name, Roster>>,
}

impl Duties {
    pub(crate) fn new(drivers: Arc<Drivers>, consul: Consul, secrets: Secrets) -> Self {
        Self { drivers, consul, secrets, rosters: Mutex::default() }
    }

    /// Those that are still under way. `waker` is the one that new ones will use.
    pub(crate) fn of(&self, group: &Group, waker: &Waker) -> BTreeSet<Duty> {
        let mut rosters = self.rosters.lock();
        let roster = rosters.entry(group.name.clone()).or_default();
        roster.waker = Some(waker.clone());
        roster.running.retain(|_, (job, _)| !job.is_finished());
        roster.running.keys().cloned().collect()
    }

    pub(crate) fn warnings(&self, group: &Group) -> Vec<Warning> {
        let rosters = self.rosters.lock();
        let troubles = rosters
            .get(&group.name)
            .into_iter()
            .flat_map(|roster| &roster.running)
            .filter(|(duty, _)| matches!(duty, Duty::Script(_)))
            .filter_map(|(_, (_, trouble))| trouble.lock().clone());
        troubles
            .map(|fault| Warning::new(fault.reason, format!("a script check cannot be reported: {}", fault.message())))
            .collect()
    }

    pub(crate) fn trouble(&self, group: &Group, duty: &Duty) -> Option<Fault> {
        self.rosters.lock().get(&group.name)?.running.get(duty)?.1.lock().clone()
    }

    pub(crate) fn wake(&self, group: &Group) {
        self.rosters.lock().get(&group.name).and_then(|roster| roster.waker.as_ref()).inspect(|waker| waker.wake());
    }

    /// For a group that is gone.
    pub(crate) fn forget(&self, group: &Group) {
        self.rosters.lock().remove(&group.name);
    }

    pub(crate) fn set(&self, group: &Group, wanted: BTreeSet<Duty>) -> Result<(), Fault> {
        let mut rosters = self.rosters.lock();
        let Some(Roster { waker: Some(waker), running }) = rosters.get_mut(&group.name) else { return Ok(()) };
        running.retain(|duty, _| wanted.contains(duty));
        for duty in wanted {
            if running.contains_key(&duty) {
                continue;
            }
            let (group, waker, drivers) = (group.clone(), waker.clone(), self.drivers.clone());
            let trouble = Trouble::default();
            let job = match duty.clone() {
                Duty::Relay { socket, target } => tokio::spawn(relay::serve(relay::listen(&group, socket)?, target)),
                Duty::Script(script) => {
                    let last = trouble.clone();
                    let tell = move |now: Option<Fault>| {
                        if std::mem::replace(&mut *last.lock(), now.clone()) != now {
                            waker.wake();
                        }
                    };
                    tokio::spawn(script.repeat(group, drivers, self.consul.clone(), self.secrets.clone(), tell))
                }
                Duty::Pull(image) => tokio::spawn(pull(image, drivers, trouble.clone(), waker)),
                Duty::Watch { task, driver, .. } => tokio::spawn(async move {
                    // A watch that fails at once must not turn into a busy loop of passes.
                    futures::join!(drivers.wait(&group, &task, driver), tokio::time::sleep(Duration::from_millis(200)));
                    waker.wake();
                }),
                Duty::Alarm { since, span } => tokio::spawn(async move {
                    tokio::time::sleep(since.left_of(span, Time::now()).unwrap_or_default() + Duration::from_millis(1))
                        .await;
                    waker.wake();
                }),
            };
            running.insert(duty, (AbortOnDropHandle::new(job), trouble));
        }
        Ok(())
    }
}

async fn pull(image: String, drivers: Arc<Drivers>, trouble: Trouble, waker: Waker) {
    let mut pause = Duration::from_secs(1);
    while let Err(fault) = drivers.engine.fetch(&image).await {
        if trouble.lock().replace(fault.clone()) != Some(fault) {
            waker.wake();
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(30));
    }
    waker.wake();
}
