//! Groups by state, and what is allotted to them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::Name;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::launch::Member;
use crate::observe::Seen;

#[derive(Debug)]
struct Share {
    state: &'static str,
    /// MHz, MiB and ports.
    allotted: [u64; 3],
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Figures(Arc<Mutex<HashMap<Name, Share>>>);

impl Figures {
    /// With no members, the group is being deleted.
    pub(crate) fn note(&self, seen: &Seen, members: Option<&[Member<'_>]>) {
        let (mut all, has_tasks) = (self.0.lock(), !seen.memory.tasks.is_empty());
        let state = match members {
            None if !has_tasks => {
                all.remove(&seen.group.name);
                return;
            }
            Some(members) if seen.memory.is_admitted && members.iter().all(|member| seen.is_running(&member.name)) => {
                "running"
            }
            _ if seen.memory.is_admitted => "pending",
            _ if has_tasks => "stopping",
            _ => "stopped",
        };
        let sum = |pick: fn((u32, u32)) -> u32| {
            members.unwrap_or_default().iter().map(|member| u64::from(pick(member.resources()))).sum()
        };
        let allotted = match (state, all.get(&seen.group.name)) {
            ("stopped", _) => [0; 3],
            ("stopping", Some(before)) => before.allotted,
            _ => [sum(|(cpu, _)| cpu), sum(|(_, memory)| memory), seen.memory.ports.len() as u64],
        };
        all.insert(seen.group.name.clone(), Share { state, allotted });
    }
}

impl Collector for Figures {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let all = self.0.lock();
        let mut family = out.encode_descriptor("workload_groups", "Task groups by state", None, MetricType::Gauge)?;
        for state in ["pending", "running", "stopping", "stopped"] {
            ConstGauge::new(all.values().filter(|share| share.state == state).count() as u64)
                .encode(family.encode_family(&[("state", state)])?)?;
        }
        let mut family =
            out.encode_descriptor("workload_allotted", "What the groups have been given", None, MetricType::Gauge)?;
        ["cpu_mhz", "memory_mib", "ports"].into_iter().enumerate().try_for_each(|(index, resource)| {
            ConstGauge::new(all.values().map(|share| share.allotted[index]).sum::<u64>())
                .encode(family.encode_family(&[("resource", resource)])?)
        })
    }
}
