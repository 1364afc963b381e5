//! The metrics that count groups by state, and sum up what is allotted to them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::Name;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::plan::Seen;
use crate::task::TaskSpec;

const RESOURCES: [&str; 3] = ["cpu_mhz", "memory_mib", "ports"];

#[derive(Debug)]
struct GroupSample {
    state: &'static str,
    allotted: [u64; RESOURCES.len()],
}

#[derive(Clone, Debug, Default)]
pub(crate) struct GroupMetrics(Arc<Mutex<HashMap<Name, GroupSample>>>);

impl GroupMetrics {
    /// `tasks` is `None` for a group that is being deleted.
    pub(crate) fn update(&self, seen: &Seen, tasks: Option<&[TaskSpec<'_>]>) {
        let (mut samples, record) = (self.0.lock(), &seen.record);
        let before = samples.remove(&seen.group.name);
        let state = match tasks {
            None if record.tasks.is_empty() => return,
            Some(tasks) if record.is_admitted && tasks.iter().all(|task| seen.is_running(&task.name)) => "running",
            _ if record.is_admitted => "pending",
            _ if record.tasks.is_empty() => "stopped",
            _ => "stopping",
        };
        let cpu = tasks.into_iter().flatten().map(|task| u64::from(task.cpu_mhz())).sum();
        let memory = tasks.into_iter().flatten().map(|task| u64::from(task.memory_mib())).sum();
        let allotted = match (state, before) {
            ("stopped", _) => [0; 3],
            ("stopping", Some(before)) => before.allotted,
            _ => [cpu, memory, record.ports.len() as u64],
        };
        samples.insert(seen.group.name.clone(), GroupSample { state, allotted });
    }
}

impl Collector for GroupMetrics {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let samples = self.0.lock();
        let mut family = out.encode_descriptor("workload_groups", "Task groups by state", None, MetricType::Gauge)?;
        for state in ["pending", "running", "stopping", "stopped"] {
            let count = samples.values().filter(|sample| sample.state == state).count();
            ConstGauge::new(count as u64).encode(family.encode_family(&[("state", state)])?)?;
        }
        let help = "What the groups have been given";
        let mut family = out.encode_descriptor("workload_allotted", help, None, MetricType::Gauge)?;
        for (index, resource) in RESOURCES.into_iter().enumerate() {
            let sum: u64 = samples.values().map(|sample| sample.allotted[index]).sum();
            ConstGauge::new(sum).encode(family.encode_family(&[("resource", resource)])?)?;
        }
        Ok(())
    }
}
