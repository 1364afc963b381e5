//! The reconciler of the `workload` kind. This file applies the steps that [`crate::plan`] gives.

mod change;
mod network;
mod observe;
mod rebuild;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use parking_lot::Mutex;
use pillion_consul::{AgentCache, Consul};
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Store, Waker};
use pillion_schemas::kinds::workload::{Workload, WorkloadResult, WorkloadSpec};
use pillion_schemas::{Change, Fault, Invalid, Key, Kind, Name};
use pillion_sys::{Locks, Secrets, files, mounts};

use crate::children::Children;
use crate::drivers::{Drivers, PreflightResults};
use crate::faults::pending;
use crate::group::{Group, RunnerDir};
use crate::metrics::GroupMetrics;
use crate::network::cni::Cni;
use crate::node::NodeCache;
use crate::plan::{Seen, Step, plan};
use crate::ports::{self, Ports, Requests};
use crate::record::{GroupRecord, Time};
use crate::settings::Settings;
use crate::supervisor::Supervisor;
use crate::task::{KILL_TIMEOUT, Launch};

pub(crate) struct Runner {
    pub(crate) runner_dir: RunnerDir,
    pub(crate) volume_root: PathBuf,
    pub(crate) settings: Arc<Settings>,
    pub(crate) groups: Arc<Resources<Workload>>,
    pub(crate) records: Arc<Store<GroupRecord>>,
    pub(crate) node: NodeCache,
    pub(crate) children: Arc<Children>,
    pub(crate) drivers: Arc<Drivers>,
    pub(crate) supervisor: Supervisor,
    pub(crate) consul: Consul,
    pub(crate) agent: AgentCache,
    pub(crate) secrets: Secrets,
    pub(crate) metrics: GroupMetrics,
    pub(crate) locks: Locks,
    /// A step leaves these, by group and task, for the next round alone, so that no plan rests on an old result.
    pub(crate) preflight_results: Mutex<HashMap<Name, PreflightResults>>,
}

impl Reconciler for Runner {
    type Kind = Workload;
    type Seen = Seen;
    type Step = Step;

    /// Each change of the record takes a round, and so does each child that answers during the pass.
    const ROUNDS: usize = 200;

    fn admit(&self, _: &Key, _: &WorkloadSpec, next: &Change<WorkloadSpec>) -> Result<(), Invalid> {
        Invalid::unless(*next != Change::Orphan, || {
            "a workload cannot be orphaned: its tasks need the runner's sockets, checks and claims".into()
        })
    }

    async fn observe(&self, goal: &Goal<WorkloadSpec>, waker: &Waker) -> Result<Seen, Fault> {
        self.observe_group(goal, waker).await
    }

    fn plan(goal: &Goal<WorkloadSpec>, seen: &Seen) -> Result<Plan<Step, WorkloadResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, seen: &mut Seen, step: Step) -> Result<(), Fault> {
        let group = seen.group.clone();
        match step {
            Step::SaveRecord(next) => self.save(seen, |record| *record = *next).await?,
            Step::ReplaceDamagedRecord => {
                self.save(seen, |_| {}).await?;
                tracing::warn!(
                    "the group's record was damaged, and has been made anew from what runs and what NATS holds"
                );
            }
            Step::SaveNodeFacts => self.node.save().await?,
            Step::Admit => {
                self.save(seen, |record| record.is_admitted = true).await?;
                self.supervisor.wake(&group);
                return Err(pending("the group is starting"));
            }
            Step::RunPreflights => {
                let mut results = PreflightResults::new();
                for preflight in &seen.preflights {
                    results.insert(preflight.task.clone(), self.drivers.docker.preflight(&group, preflight).await);
                }
                self.preflight_results.lock().insert(group.name, results);
            }
            Step::ReservePorts(requests) => {
                let _guard = self.locks.lock("ports").await;
                let ports = self.choose_ports(seen, &requests)?;
                self.save(seen, |record| record.ports = ports).await?;
            }
            Step::Connect(request) => self.connect(seen, request).await?,
            Step::Disconnect => self.disconnect(seen).await?,
            Step::Write(file) => files::attempt("write", &file.path(&group), move |_| file.write(&group)).await?,
            Step::Start(launch) => self.start(seen, &launch).await?,
            Step::Stop(tasks) => self.stop(seen, &tasks).await?,
            Step::StopForRestart(task) => {
                let count = seen.record.tasks.get(&task).map_or(0, |record| record.restarts) + 1;
                self.save(seen, |record| _ = record.restarting.insert(task.clone(), count)).await?;
                self.stop(seen, &[task]).await?
            }
            Step::Supervise(workers) => self.supervisor.set(&group, workers)?,
            Step::Publish { key, expected_generation } => self.publish(seen, key, expected_generation).await?,
            Step::Wait(span) => tokio::time::sleep(span).await,
            Step::Remove(path) => files::attempt("remove", &path, remove).await?,
            Step::RemoveGroup => {
                files::attempt("remove", &group.directory, remove).await?;
                self.save(seen, |record| *record = GroupRecord::default()).await?;
            }
        }
        Ok(())
    }
}

impl Runner {
    /// Changes the group's record and stores it. An empty record is removed.
    async fn save(&self, seen: &mut Seen, change: impl FnOnce(&mut GroupRecord)) -> Result<(), Fault> {
        change(&mut seen.record);
        let record = if seen.record.is_empty() { None } else { Some(&seen.record) };
        self.records.put(seen.group.name.as_str(), record).await
    }

    fn cni<'a>(&'a self, group: &'a Group) -> Cni<'a> {
        Cni { settings: &self.settings.network, runner_dir: &self.runner_dir.path, group }
    }

    fn choose_ports(&self, Seen { group, record, .. }: &Seen, requests: &Requests) -> Result<Ports, Fault> {
        let mut taken = BTreeMap::new();
        for other in self.records.names().into_iter().filter(|name| name != group.name.as_str()) {
            let (ports, network) = match self.records.get(&other).map(Option::unwrap_or_default) {
                Ok(record) => (record.ports, record.network),
                Err(_) => (self.reported_ports(group, &other).unwrap_or_default(), None),
            };
            // A group's network maps its old ports until it is torn down.
            let all = ports.into_values().chain(network.into_iter().flat_map(|network| network.ports));
            taken.extend(all.map(|port| (SocketAddr::new(port.ip, port.port), other.clone())));
        }
        let range = self.settings.dynamic_ports.clone();
        ports::allot(requests, &record.ports, &taken, (range, fastrand::usize(..)), ports::is_free)
    }

    /// The status of a neighbour still tells its ports when its record cannot be read.
    fn reported_ports(&self, group: &Group, neighbour: &str) -> Option<Ports> {
        let key = Key::new(Workload::NAME, group.node.as_str(), neighbour).ok()?;
        Some(self.groups.last_result(&key)?.ports)
    }

    async fn publish(&self, seen: &mut Seen, key: String, expected_generation: u64) -> Result<(), Fault> {
        let spec = seen.record.children.get(&key).and_then(|child| child.spec.as_ref());
        let generation = self.children.send(&seen.group.name, &key, spec, expected_generation).await?;
        let child = seen.record.children.entry(key).or_default();
        (child.sent, child.revision) = (Some((generation, Time::now())), 0);
        self.save(seen, |_| {}).await
    }

    /// A failure to start is the task's own, to be retried after its backoff. It does not hold up the other tasks.
    async fn start(&self, seen: &mut Seen, launch: &Launch) -> Result<(), Fault> {
        let exists = seen.instances.get(&launch.task).is_some_and(|instance| instance.signature == launch.signature());
        let started = self.drivers.start(&seen.group, launch, exists).await;
        self.save(seen, |record| record.tasks.entry(launch.task.clone()).or_default().start(started, Time::now())).await
    }

    async fn stop(&self, seen: &mut Seen, tasks: &[String]) -> Result<(), Fault> {
        let stop = async |task: &String| {
            let record = seen.record.tasks.get(task);
            let driver = seen.instances.get(task).map(|found| found.driver).or(record.map(|record| record.driver));
            let grace = record.map_or(KILL_TIMEOUT, |record| record.kill_timeout);
            self.drivers.remove(&seen.group, task, driver.unwrap_or_default(), grace).await
        };
        futures::future::join_all(tasks.iter().map(stop)).await.into_iter().collect::<Result<(), _>>()?;
        self.save(seen, |record| record.tasks.retain(|task, _| !tasks.contains(task))).await
    }
}

/// Nothing is removed through a mount, since what is behind it may be a volume.
fn remove(path: &Path) -> io::Result<()> {
    match mounts::under(path)?.first() {
        Some(point) => Err(io::Error::other(format!("something is mounted on {}", point.display()))),
        None => files::ignore_missing(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }),
    }
}
