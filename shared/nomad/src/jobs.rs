//! Reads jobs as the servers store them, with the tasks that Nomad has injected.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pillion_schemas::Fault;
use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use crate::client::{Request, get_in, or_default};
use crate::{Nomad, Permission};

#[derive(Debug, Deserialize)]
pub struct JobStub {
    #[serde(rename = "ID")]
    pub id: String,
    /// A run of a periodic or parameterized job names that job here.
    #[serde(rename = "ParentID", default)]
    pub parent: String,
    #[serde(rename = "JobModifyIndex", default)]
    pub job_modify_index: u64,
    #[serde(rename = "JobSummary", default, deserialize_with = "or_default")]
    summary: JobSummary,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct JobSummary {
    #[serde(deserialize_with = "or_default")]
    summary: BTreeMap<String, GroupSummary>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct GroupSummary {
    queued: i64,
}

impl JobStub {
    /// Lists the groups that have allocations which the scheduler could not place.
    pub fn queued_groups(&self) -> impl Iterator<Item = &String> {
        self.summary.summary.iter().filter(|(_, group)| group.queued > 0).map(|(name, _)| name)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Job {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    pub stop: bool,
    #[serde(rename = "Type")]
    pub kind: String,
    pub version: u64,
    pub job_modify_index: u64,
    submit_time: u64,
    periodic: Option<IgnoredAny>,
    parameterized_job: Option<IgnoredAny>,
    pub node_pool: String,
    #[serde(deserialize_with = "or_default")]
    pub datacenters: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub constraints: Vec<Constraint>,
    #[serde(deserialize_with = "or_default")]
    pub task_groups: Vec<Group>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Group {
    pub name: String,
    pub count: u64,
    #[serde(deserialize_with = "or_default")]
    pub constraints: Vec<Constraint>,
    #[serde(deserialize_with = "or_default")]
    pub tasks: Vec<Task>,
    #[serde(deserialize_with = "or_default")]
    pub services: Vec<Service>,
    #[serde(deserialize_with = "or_default")]
    volumes: BTreeMap<String, VolumeRequest>,
    consul: Option<GroupConsul>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct VolumeRequest {
    source: String,
    per_alloc: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct GroupConsul {
    namespace: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Task {
    pub name: String,
    kind: String,
    #[serde(deserialize_with = "or_default")]
    pub services: Vec<Service>,
    lifecycle: Option<Lifecycle>,
    #[serde(rename = "CSIPluginConfig")]
    plugin: Option<PluginConfig>,
    #[serde(deserialize_with = "or_default")]
    pub constraints: Vec<Constraint>,
    #[serde(deserialize_with = "or_default")]
    config: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Lifecycle {
    sidecar: bool,
}

#[derive(Debug, Deserialize)]
struct PluginConfig {
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "Type")]
    role: PluginRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PluginRole {
    Node,
    Monolith,
    Controller,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Constraint {
    #[serde(rename = "LTarget")]
    pub left: String,
    #[serde(rename = "Operand")]
    pub operator: String,
    #[serde(rename = "RTarget")]
    pub right: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Service {
    pub name: String,
    provider: String,
    cluster: String,
    identity: Option<IgnoredAny>,
    connect: Option<Connect>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Connect {
    gateway: Option<Gateway>,
    sidecar_service: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Gateway {
    ingress: Option<Map<String, Value>>,
}

impl Service {
    pub fn is_in_consul(&self) -> bool {
        matches!(self.provider.as_str(), "" | "consul")
    }

    pub fn is_in_default_cluster(&self) -> bool {
        matches!(self.cluster.as_str(), "" | "default")
    }

    pub fn has_sidecar(&self) -> bool {
        self.connect.as_ref().is_some_and(|connect| connect.sidecar_service.is_some())
    }

    /// Such a service gets its Consul token by logging in with a workload identity.
    pub fn logs_in(&self) -> bool {
        self.identity.is_some()
    }
}

impl Group {
    pub fn consul_namespace(&self) -> Option<&str> {
        self.consul.as_ref().map(|consul| consul.namespace.as_str()).filter(|name| !name.is_empty())
    }

    /// Lists the volumes that the group's allocation with this index uses.
    pub fn volume_ids(&self, index: u64) -> impl Iterator<Item = String> {
        let id = move |volume: &VolumeRequest| match volume.per_alloc {
            true => format!("{}[{index}]", volume.source),
            false => volume.source.clone(),
        };
        self.volumes.values().map(id)
    }
}

impl Job {
    pub fn is_in_mesh(&self) -> bool {
        self.task_groups.iter().flat_map(|group| &group.services).any(|service| service.connect.is_some())
    }

    /// A periodic or parameterized job has no allocations of its own.
    pub fn is_template(&self) -> bool {
        self.periodic.is_some() || self.parameterized_job.is_some()
    }

    /// A system or sysbatch job has one allocation on each node that fits.
    pub fn is_per_node(&self) -> bool {
        self.kind.starts_with("sys")
    }

    /// The allocations of a batch or sysbatch job are meant to end.
    pub fn is_batch(&self) -> bool {
        self.kind.ends_with("batch")
    }

    pub fn submitted_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.submit_time)
    }

    /// Lists the CSI plugins that the job runs, by id.
    pub fn plugins(&self) -> impl Iterator<Item = (&str, PluginRole)> {
        let tasks = self.task_groups.iter().flat_map(|group| &group.tasks);
        tasks.filter_map(|task| task.plugin.as_ref()).map(|plugin| (plugin.id.as_str(), plugin.role))
    }

    /// Lists the name, the Consul namespace and the fields of each ingress-gateway entry that submitting the job writes.
    /// The fields have Consul's own shape.
    pub fn ingress_entries(&self) -> impl Iterator<Item = (&str, Option<&str>, &Map<String, Value>)> {
        self.task_groups.iter().flat_map(|group| {
            let namespace = group.consul_namespace();
            group.services.iter().filter_map(move |service| {
                let gateway = service.connect.as_ref()?.gateway.as_ref()?;
                Some((service.name.as_str(), namespace, gateway.ingress.as_ref()?))
            })
        })
    }
}

impl Task {
    /// A task that runs before or after the others is meant to end.
    pub fn is_lasting(&self) -> bool {
        self.lifecycle.as_ref().is_none_or(|lifecycle| lifecycle.sidecar)
    }

    /// Returns the service whose sidecar or gateway the task is.
    pub fn envoy_of(&self) -> Option<&str> {
        let (kind, service) = self.kind.split_once(':')?;
        (kind.starts_with("connect-") && kind != "connect-native").then_some(service)
    }

    /// Returns the task's image, if the task is a sidecar or a gateway in a container.
    pub fn envoy_image(&self) -> Option<&str> {
        self.envoy_of().and(self.config.get("image")?.as_str())
    }
}

impl Nomad {
    /// Lists the namespaces in which the token may do anything at all.
    pub async fn namespaces(&self) -> Result<Vec<String>, Fault> {
        #[derive(Deserialize)]
        struct Namespace {
            #[serde(rename = "Name")]
            name: String,
        }
        let all: Vec<Namespace> = self.json(Request::get(&["namespaces"])).await?;
        Ok(all.into_iter().map(|namespace| namespace.name).collect())
    }

    /// Lists the jobs of one namespace. For `*`, Nomad would leave out what the token may not see, and not say so.
    pub async fn jobs(&self, namespace: &str) -> Result<Vec<JobStub>, Fault> {
        self.json(get_in(&["jobs"], "list-jobs", namespace)).await
    }

    pub async fn job(&self, namespace: &str, id: &str) -> Result<Option<Job>, Fault> {
        self.json_or_absent(get_in(&["job", id], "read-job", namespace), "job not found").await
    }

    /// Submits a stopped job again as it is, unless it has changed since it had this index.
    pub async fn start_job(&self, namespace: &str, id: &str, job_modify_index: u64) -> Result<(), Fault> {
        let mut job: Value = self.json(get_in(&["job", id], "read-job", namespace)).await?;
        job["Stop"] = false.into();
        let body = json!({"Job": job, "EnforceIndex": true, "JobModifyIndex": job_modify_index});
        let request = Request::new(Method::POST, &["jobs"]).needs(Permission::StartPlugins(namespace.into()));
        self.send(request.query("namespace", namespace).json(&body)?).await.map(drop)
    }
}
