//! All that the planner knows of one group and its node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use pillion_consul::Endpoint;
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, Reason};

use crate::children::ChildState;
use crate::drivers::{Instance, PAUSE, Preflight, PreflightResults, State};
use crate::group::Group;
use crate::record::{GroupRecord, NodeFacts, Time};
use crate::supervisor::Worker;
use crate::task::FileChanges;

pub(crate) struct Seen {
    pub(crate) now: Time,
    pub(crate) group: Group,
    pub(crate) record: GroupRecord,
    /// The stored record is damaged, and `record` was made from what runs.
    pub(crate) is_record_rebuilt: bool,
    pub(crate) node: Option<NodeFacts>,
    pub(crate) is_node_unsaved: bool,
    pub(crate) enabled_drivers: Vec<Driver>,
    pub(crate) consul: Endpoint,
    /// Consul's gRPC address is looked up only for a proxy in a network of the group's own.
    pub(crate) grpc: Option<Result<XdsAddress, Fault>>,
    pub(crate) instances: BTreeMap<String, Instance>,
    pub(crate) has_directory: bool,
    pub(crate) volume_root: PathBuf,
    pub(crate) mount_points: BTreeSet<PathBuf>,
    pub(crate) children: BTreeMap<String, ChildState>,
    pub(crate) files: FileChanges,
    /// Each running worker comes with what holds it up, if anything does.
    pub(crate) workers: BTreeMap<Worker, Option<Fault>>,
    /// Docker has to pull these images before a task is replaced. The fault says how that is going.
    pub(crate) missing_images: BTreeMap<String, Fault>,
    /// The newest spec needs these Docker tasks to pass their preflights. Results are by task, and last for one round.
    pub(crate) preflights: Vec<Preflight>,
    pub(crate) preflight_results: PreflightResults,
    /// This keeps the newest spec from taking effect. The other fields then describe the spec in the record.
    pub(crate) blocker: Option<Fault>,
}

impl Seen {
    pub(crate) fn is_running(&self, task: &str) -> bool {
        self.instances.get(task).is_some_and(|instance| matches!(instance.state, State::Running(_)))
    }

    /// Lists the tasks that are on record or that a driver has. A name may come twice.
    pub(super) fn tasks(&self) -> impl Iterator<Item = &String> {
        self.record.tasks.keys().chain(self.instances.keys()).filter(|task| *task != PAUSE)
    }

    pub(super) fn has_tasks(&self) -> bool {
        self.tasks().next().is_some()
    }

    pub(super) fn has_namespace(&self) -> bool {
        self.mount_points.contains(&self.group.namespace())
    }

    pub(super) fn has_traces_of_a_network(&self) -> bool {
        self.record.network.is_some() || self.has_namespace() || self.instances.contains_key(PAUSE)
    }

    /// After a reboot, a claim's old status still says `ready`. Only the mount table shows that the controller has acted since.
    pub(crate) fn check_mounted(&self, path: &Path) -> Result<(), Fault> {
        if self.mount_points.contains(path) && path.starts_with(&self.volume_root) {
            return Ok(());
        }
        let message = format!("{} is not a mount under the runner's `--volume-root`", path.display());
        let hint =
            "If the claim is ready, give the runner the CSI service's `--root` as `--volume-root`, with its mounts";
        Err(Fault::awaited(Reason::PartPending, message).with_hint(hint))
    }
}
