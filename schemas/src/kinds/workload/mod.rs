//! `workload`: a task group on one node. Its fields are named as in a Nomad group.

mod expose;
mod network;
mod service;
mod task;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use expose::{Expose, ExposedPath, ExposedProtocol};
pub use network::{Dns, Mode, Network, Port};
pub use service::{AddressMode, Check, CheckType, Connect, PortRef, Service, Upstream};
pub use task::{Config, Driver, NetworkMode, Resources, SidecarTask, Task, VolumeMount};
pub use variables::variable;

use super::{Kind, is_default};
use crate::key::checked_string;
use crate::text::{duration, quote};
use crate::{Invalid, Key, Name, Segment};

pub struct Workload;

/// Each child resource that the runner publishes has this label, with its workload's name.
pub const PART_OF: &str = "pillion-workload";

impl Kind for Workload {
    const NAME: &'static str = "workload";
    const SUMMARY: &'static str = "A task group that runs on the node, in the mesh.";
    const SCOPE: &'static str = "node";
    const SERVED_BY: &'static str = "pillion serve workload --node {scope} --driver docker";

    type Spec = WorkloadSpec;
    type Result = WorkloadResult;

    fn check(_: &Key, spec: &WorkloadSpec) -> Result<(), Invalid> {
        const MOST: usize = 32;
        let counts = [spec.tasks.len(), spec.all_services().count(), spec.volumes.len()];
        Invalid::unless(counts.iter().all(|count| *count <= MOST), || {
            format!("it may have {MOST} each of tasks, services and volumes")
        })?;
        Invalid::unless(spec.task_names().next().is_some(), || "it needs `tasks`, or a service with a gateway".into())?;
        spec.network.check().map_err(|e| e.within("network"))?;
        // Two claims on one volume could wait for each other. A mount can be read-only by itself.
        no_repeats("volume", spec.volumes.values().map(|one| format!("{}.{}", one.plugin, one.volume)))?;
        no_repeats("task", spec.task_names())?;
        no_repeats("service", spec.all_services().map(|(_, service)| service.name.to_string()))?;
        for (index, service) in spec.services.iter().enumerate() {
            service.check(spec, None).map_err(|e| e.within(format_args!("services[{index}]")))?;
        }
        for (index, task) in spec.tasks.iter().enumerate() {
            task.check(spec).map_err(|e| e.within(format_args!("tasks[{index}]")))?;
        }
        let upstreams = spec.services.iter().flat_map(Service::upstreams);
        no_repeats("upstream's address", upstreams.map(|upstream| upstream.address().to_string()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkloadSpec {
    /// `mode` (`host`, `bridge` or `cni/NAME`), `ports` by label, and `dns`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: Network,
    /// By label: `plugin`, `volume` and `read_only`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volumes: BTreeMap<Label, Volume>,
    /// The group's services, with their checks and their `connect`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub services: Vec<Service>,
    /// Each has a `name`, a `driver` and a `config`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tasks: Vec<Task>,
    /// The pause before a task that has ended is started again. It doubles, to 30 s or this. By default, `1s`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart_delay: Option<Span>,
    /// How long tasks run on after their services are deregistered. By default, `5s` with a sidecar or gateway, and else none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shutdown_delay: Option<Span>,
}

impl WorkloadSpec {
    /// Lists the group's services, and then each task's own.
    pub fn all_services(&self) -> impl Iterator<Item = (Option<&Task>, &Service)> {
        let of_tasks =
            self.tasks.iter().flat_map(|task| task.services.iter().map(move |service| (Some(task), service)));
        self.services.iter().map(|service| (None, service)).chain(of_tasks)
    }

    /// Lists the names of all tasks, also of those that are injected.
    fn task_names(&self) -> impl Iterator<Item = String> {
        self.tasks.iter().map(|task| task.name.to_string()).chain(self.services.iter().filter_map(Service::proxy_name))
    }

    fn check_task(&self, name: &Label) -> Result<(), Invalid> {
        known("task", name.as_str(), self.task_names())
    }

    fn check_port(&self, label: &str) -> Result<(), Invalid> {
        known("port label", label, self.network.ports.keys().map(ToString::to_string))
    }
}

fn known(what: &str, name: &str, all: impl Iterator<Item = String>) -> Result<(), Invalid> {
    let all = Vec::from_iter(all);
    let listed = if all.is_empty() { "none".into() } else { all.join(", ") };
    Invalid::unless(all.iter().any(|other| other == name), || {
        format!("unknown {what} {}; the group has {listed}", quote(name))
    })
}

fn no_repeats(what: &str, mut all: impl Iterator<Item = String>) -> Result<(), Invalid> {
    let mut seen = BTreeSet::new();
    all.find(|name| !seen.insert(name.clone()))
        .map_or(Ok(()), |name| Err(Invalid::new(format!("the {what} {} is used twice", quote(&name)))))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub plugin: Segment,
    /// The name of a `volume` of that plugin.
    pub volume: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

checked_string!(
    /// One to 63 letters, digits, `_` and `-`, starting with a letter.
    Label,
    |text| {
        let plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
        Invalid::unless(plain && text.len() <= 63 && text.starts_with(|c: char| c.is_ascii_alphabetic()), || {
            format!("{} must be 1 to 63 of A-Z, a-z, 0-9, `_` and `-`, starting with a letter", quote(text))
        })
    }
);

/// A duration such as `30s`, of at most a day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let span = duration(&text).filter(|span| *span <= Duration::from_secs(24 * 3600));
        span.map(Self).ok_or_else(|| Invalid::new("expected a duration such as `30s`, of at most a day"))
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadResult {
    /// What the names of its containers, service ids and parts are made from.
    pub id: String,
    /// The group's own address, unless it is in the host's network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// By label: the host's `ip` and `port`, and the port `to` which that is mapped.
    pub ports: BTreeMap<String, Mapping>,
    /// By name, with sidecars and gateways: `restarts`, any `last_failure`, and any `image`.
    pub tasks: BTreeMap<String, TaskResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mapping {
    pub ip: IpAddr,
    pub port: u16,
    pub to: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskResult {
    /// Since the task was last changed.
    pub restarts: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

#[cfg(test)]
mod tests;
