//! Carrying out a group's steps.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use pillion_consul::{AgentCache, Consul};
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Store, Waker};
use pillion_schemas::kinds::node::NodeResult;
use pillion_schemas::kinds::workload::{Workload, WorkloadResult, WorkloadSpec};
use pillion_schemas::{Change, Fault, Invalid, Key, Kind, Reason};
use pillion_sys::{Locks, Secrets, files, mounts};
use tokio::sync::watch;

use crate::children::Children;
use crate::drivers::Drivers;
use crate::duties::Duties;
use crate::group::{Group, Home};
use crate::launch::{KILL_TIMEOUT, Launch};
use crate::memory::{Memory, Standing, Time};
use crate::metrics::Figures;
use crate::observe::Seen;
use crate::plan::{Step, failure, plan};
use crate::ports::{self, Ports, Requests};
use crate::settings::Settings;

pub(crate) struct Runner {
    pub(crate) home: Home,
    pub(crate) settings: Arc<Settings>,
    pub(crate) groups: Arc<Resources<Workload>>,
    /// By workload's name.
    pub(crate) memories: Arc<Store<Memory>>,
    pub(crate) standing: Store<Standing>,
    pub(crate) facts: watch::Receiver<Option<Arc<NodeResult>>>,
    pub(crate) parts: Arc<Children>,
    pub(crate) drivers: Arc<Drivers>,
    pub(crate) duties: Duties,
    pub(crate) consul: Consul,
    pub(crate) agent: AgentCache,
    pub(crate) secrets: Secrets,
    pub(crate) figures: Figures,
    /// For what all groups share.
    pub(crate) one_at_a_time: Locks,
}

impl Reconciler for Runner {
    type Kind = Workload;
    type Seen = Seen;
    type Step = Step;

    /// Each change of the record takes a round, and so does each part that answers during the pass.
    const ROUNDS: usize = 200;

    fn admit(&self, _: &Key, _: &WorkloadSpec, next: &Change<WorkloadSpec>) -> Result<(), Invalid> {
        Invalid::unless(*next != Change::Orphan, || {
            "a workload cannot be orphaned: its tasks need the runner's sockets, checks and claims".into()
        })
    }

    async fn observe(&self, goal: &Goal<WorkloadSpec>, waker: &Waker) -> Result<Seen, Fault> {
        self.look(goal, waker).await
    }

    fn plan(goal: &Goal<WorkloadSpec>, seen: &Seen) -> Result<Plan<Step, WorkloadResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, seen: &mut Seen, step: Step) -> Result<(), Fault> {
        let group = seen.group.clone();
        match step {
            Step::Remember(memory) => self.remember(seen, |stored| *stored = *memory).await,
            Step::Admit => {
                self.remember(seen, |memory| memory.is_admitted = true).await?;
                self.duties.wake(&group);
                Err(Fault::passing(Reason::PartPending, "the group is starting"))
            }
            Step::Reserve(requests) => self.reserve(seen, &requests).await,
            Step::Connect(wanted) => self.connect(seen, wanted).await,
            Step::Disconnect => self.disconnect(seen).await,
            Step::Write(task, input) => {
                files::attempt("write", &input.path.clone(), move |_| input.write(&group, &task)).await
            }
            Step::Start(launch) => self.start(seen, &launch).await,
            Step::Retire(tasks) => self.retire(seen, &tasks).await,
            Step::Tend(duties) => self.duties.set(&group, duties),
            Step::Send(key, expected) => {
                let spec = seen.memory.parts.get(&key).and_then(|part| part.spec.as_ref());
                let generation = self.parts.send(&group.name, &key, spec, expected).await?;
                self.remember(seen, |memory| {
                    let part = memory.parts.entry(key).or_default();
                    (part.sent, part.revision) = (Some((generation, Time::now())), 0);
                })
                .await
            }
            Step::Wait(span) => {
                tokio::time::sleep(span).await;
                Ok(())
            }
            Step::Discard(path) => files::attempt("remove", &path, remove).await,
            Step::RemoveFiles => {
                files::attempt("remove", &group.directory, remove).await?;
                self.remember(seen, |memory| *memory = Memory::default()).await
            }
        }
    }
}

impl Runner {
    pub(crate) async fn remember(&self, seen: &mut Seen, change: impl FnOnce(&mut Memory)) -> Result<(), Fault> {
        change(&mut seen.memory);
        self.memories
            .put(seen.group.name.as_str(), Some(&seen.memory).filter(|memory| **memory != Memory::default()))
            .await
    }

    pub(crate) fn choose_ports(&self, group: &Group, memory: &Memory, requests: &Requests) -> Result<Ports, Fault> {
        let mut taken = BTreeMap::new();
        for other in self.memories.names().into_iter().filter(|name| name != group.name.as_str()) {
            // A group's network maps its old ports until it is torn down.
            let (ports, network) = match self.memories.get(&other) {
                Ok(memory) => memory.map(|memory| (memory.ports, memory.network)).unwrap_or_default(),
                Err(_) => (self.reported_ports(group, &other).unwrap_or_default(), None),
            };
            let all = ports.into_values().chain(network.into_iter().flat_map(|network| network.ports));
            taken.extend(all.map(|port| (SocketAddr::new(port.ip, port.port), other.clone())));
        }
        ports::allot(
            requests,
            &memory.ports,
            &taken,
            (self.settings.dynamic_ports.clone(), fastrand::usize(..)),
            ports::is_free,
        )
    }

    /// For a neighbour whose record cannot be read.
    fn reported_ports(&self, group: &Group, neighbour: &str) -> Option<Ports> {
        let key = Key::new(Workload::NAME, group.node.as_str(), neighbour).ok()?;
        Some(self.groups.last_result(&key)?.ports)
    }

    async fn reserve(&self, seen: &mut Seen, requests: &Requests) -> Result<(), Fault> {
        let _alone = self.one_at_a_time.lock("ports").await;
        let ports = self.choose_ports(&seen.group, &seen.memory, requests)?;
        self.remember(seen, |memory| memory.ports = ports).await
    }

    /// A failure is the task's, to be retried after its pause. It does not hold up the group's other tasks.
    async fn start(&self, seen: &mut Seen, launch: &Launch) -> Result<(), Fault> {
        let exists = seen.instances.get(&launch.task).is_some_and(|instance| instance.signature == launch.signature());
        let started = self.drivers.start(&seen.group, launch, exists).await;
        self.remember(seen, |memory| {
            let attempt = memory.tasks.entry(launch.task.clone()).or_default();
            attempt.restarts += u32::from(attempt.failed_at.take().is_some());
            attempt.started_at = Time::now();
            started.unwrap_or_else(|fault| failure(attempt, fault, attempt.started_at));
        })
        .await
    }

    async fn retire(&self, seen: &mut Seen, tasks: &[String]) -> Result<(), Fault> {
        let stop = async |task: &String| {
            let attempt = seen.memory.tasks.get(task);
            let driver =
                seen.instances.get(task).map(|instance| instance.driver).or(attempt.map(|attempt| attempt.driver));
            self.drivers
                .remove(
                    &seen.group,
                    task,
                    driver.unwrap_or_default(),
                    attempt.map_or(KILL_TIMEOUT, |attempt| attempt.kill_timeout),
                )
                .await
        };
        futures::future::join_all(tasks.iter().map(stop)).await.into_iter().collect::<Result<(), _>>()?;
        self.remember(seen, |memory| memory.tasks.retain(|task, _| !tasks.contains(task))).await
    }
}

/// Never through a mount: what is behind it may be a volume.
fn remove(path: &Path) -> io::Result<()> {
    match mounts::under(path)?.first() {
        Some(point) => Err(io::Error::other(format!("something is mounted on {}", point.display()))),
        None => files::ignore_missing(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }),
    }
}
