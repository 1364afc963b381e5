//! A group's own network: a namespace, and the CNI plugins that connect it.

pub(crate) mod cni;
pub(crate) mod namespace;
pub(crate) mod result;

use pillion_schemas::kinds::workload::{Driver, Mapping, Mode, WorkloadSpec};

use crate::group::short_hash;
use crate::ports::Ports;
use crate::task::TaskSpec;

pub(crate) struct NetworkRequest {
    pub(crate) signature: String,
    /// Docker can put a container only into the namespace of another.
    pub(crate) has_pause_container: bool,
    pub(crate) mode: Mode,
    pub(crate) ports: Vec<Mapping>,
}

impl NetworkRequest {
    /// Returns `None` for a group in the host's network.
    pub(crate) fn of(spec: &WorkloadSpec, ports: &Ports) -> Option<Self> {
        let has_pause_container = TaskSpec::all(spec).iter().any(|task| task.settings.driver == Driver::Docker);
        let (mode, ports) = (spec.network.mode.clone(), Vec::from_iter(ports.values().copied()));
        let signature = short_hash(&(&mode, has_pause_container, &ports));
        spec.network.is_isolated().then_some(Self { signature, has_pause_container, mode, ports })
    }
}
