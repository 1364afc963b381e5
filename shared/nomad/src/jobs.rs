//! Reads jobs as the servers store them, with the tasks that Nomad has injected.

use pillion_schemas::Fault;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Nomad;
use crate::client::{Request, get_in, or_default};

#[derive(Debug, Deserialize)]
pub struct JobStub {
    #[serde(rename = "ID")]
    pub id: String,
    /// A run of a periodic or parameterized job names that job here.
    #[serde(rename = "ParentID", default)]
    pub parent: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Job {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    pub stop: bool,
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
    services: Vec<Service>,
    consul: Option<GroupConsul>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct GroupConsul {
    namespace: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Task {
    kind: String,
    #[serde(deserialize_with = "or_default")]
    pub constraints: Vec<Constraint>,
    #[serde(deserialize_with = "or_default")]
    config: Map<String, Value>,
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
struct Service {
    name: String,
    connect: Option<Connect>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Connect {
    gateway: Option<Gateway>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Gateway {
    ingress: Option<Map<String, Value>>,
}

impl Job {
    /// Lists the name, the Consul namespace and the fields of each ingress-gateway entry that submitting the job writes.
    /// The fields have Consul's own shape.
    pub fn ingress_entries(&self) -> impl Iterator<Item = (&str, Option<&str>, &Map<String, Value>)> {
        self.task_groups.iter().flat_map(|group| {
            let namespace =
                group.consul.as_ref().map(|consul| consul.namespace.as_str()).filter(|name| !name.is_empty());
            group.services.iter().filter_map(move |service| {
                let gateway = service.connect.as_ref()?.gateway.as_ref()?;
                Some((service.name.as_str(), namespace, gateway.ingress.as_ref()?))
            })
        })
    }
}

impl Task {
    /// Returns the task's image, if the task is a sidecar or a gateway in a container.
    pub fn envoy_image(&self) -> Option<&str> {
        let is_proxy = self.kind.starts_with("connect-") && !self.kind.starts_with("connect-native");
        if is_proxy { self.config.get("image")?.as_str() } else { None }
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
}
