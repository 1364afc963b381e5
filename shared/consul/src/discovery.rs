//! Reads what a token sees of the mesh: where an upstream leads, its instances, and a gateway's entries.
//!
//! Any server may answer these reads, so they go on through an election and spare the leader.

use std::collections::BTreeMap;

use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::{MeshGateway, Registration};
use reqwest::StatusCode;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};

use crate::Consul;
use crate::branches::ChainNode;
use crate::client::{Request, is_filtered};
use crate::permission::Permission;
use crate::services::any_of;

/// A discovery chain lists the services that an upstream leads to, through its router, splitter and resolver.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DiscoveryChain {
    pub namespace: String,
    pub partition: String,
    pub datacenter: String,
    pub targets: BTreeMap<String, Target>,
    pub(crate) start_node: String,
    pub(crate) nodes: BTreeMap<String, ChainNode>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Target {
    pub service: String,
    pub service_subset: String,
    subset: Subset,
    pub namespace: String,
    pub partition: String,
    pub datacenter: String,
    pub peer: String,
    /// The instances of an external target are not in the catalog.
    pub external: bool,
    pub mesh_gateway: MeshGateway,
    /// Envoy's cluster for the target has this name.
    pub name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Subset {
    filter: String,
}

/// These counts cover the proxies and native instances of a service that the token may see.
#[derive(Clone, Copy, Debug, Default)]
pub struct Instances {
    pub visible: usize,
    /// Envoy would send requests to this many of the visible instances.
    pub healthy: usize,
    /// Consul has said that it hid some instances, which it does from 1.11.
    pub is_filtered: bool,
    /// The instances have the name that was asked for only if case is ignored.
    pub differs_in_case: bool,
}

/// Only these few fields are read, since a service may have thousands of instances, with any configuration.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Instance {
    service: InstanceService,
    checks: Option<Vec<Check>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct InstanceService {
    proxy: Option<InstanceProxy>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct InstanceProxy {
    destination_service_name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Check {
    status: String,
}

impl Instances {
    fn count(service: &str, all: Option<Vec<Instance>>, is_filtered: bool) -> Self {
        let all = all.unwrap_or_default();
        let is_healthy =
            |instance: &&Instance| instance.checks.iter().flatten().all(|check| check.status != "critical");
        let in_other_case = |instance: &Instance| {
            let name = instance.service.proxy.as_ref().map_or("", |proxy| &proxy.destination_service_name);
            name != service && name.eq_ignore_ascii_case(service)
        };
        let differs_in_case = !all.is_empty() && all.iter().all(in_other_case);
        Self { visible: all.len(), healthy: all.iter().filter(is_healthy).count(), is_filtered, differs_in_case }
    }
}

/// An empty `datacenter` is the agent's own.
fn read<'a>(path: &'a [&'a str], datacenter: &str) -> Request<'a> {
    let request = Request::get(path).scoped().query("stale", "");
    if datacenter.is_empty() { request } else { request.query("dc", datacenter) }
}

impl Consul {
    /// Reads the chain as it is in `datacenter`, or if that is empty, in the agent's own.
    pub async fn discovery_chain(&self, service: &str, datacenter: &str) -> Result<DiscoveryChain, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Compiled {
            chain: DiscoveryChain,
        }
        let path = ["discovery-chain", service];
        let request = read(&path, "").needs(Permission::ReadService(service.into()));
        let request = if datacenter.is_empty() { request } else { request.query("compile-dc", datacenter) };
        Ok(self.json::<Compiled>(request).await?.chain)
    }

    pub async fn instances(&self, service: &str, datacenter: &str) -> Result<Instances, Fault> {
        self.instances_of(&Target { service: service.into(), datacenter: datacenter.into(), ..Target::default() }).await
    }

    /// Counts the instances that are in the target's subset.
    pub async fn instances_of(&self, Target { service, datacenter, subset, .. }: &Target) -> Result<Instances, Fault> {
        let path = ["health", "connect", service];
        let request = read(&path, datacenter).needs(Permission::ReadService(service.into()));
        let request = if subset.filter.is_empty() { request } else { request.query("filter", &subset.filter) };
        let response = self.send(request).await?;
        Ok(Instances::count(service, self.parse(&response)?, is_filtered(&response)))
    }

    /// Returns the service that a prepared query leads to and its instances, or `None` if there is no such query.
    pub async fn query_instances(&self, query: &str, datacenter: &str) -> Result<Option<(String, Instances)>, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Found {
            service: String,
            nodes: Option<Vec<Instance>>,
        }
        let path = ["query", query, "execute"];
        let request = read(&path, datacenter).query("connect", true);
        let response = self.send_allowing(request, |response| response.status == StatusCode::NOT_FOUND).await?;
        let found: Option<Found> = self.parse_if_success(&response)?;
        let Some(Found { service, nodes }) = found else { return Ok(None) };
        let instances = Instances::count(&service, nodes, is_filtered(&response));
        Ok(Some((service, instances)))
    }

    /// Mesh gateways may have any name, and only the web interface's list can be asked for them by kind.
    pub async fn sees_a_mesh_gateway(&self, datacenter: &str) -> Result<bool, Fault> {
        let request = read(&["internal", "ui", "services"], datacenter);
        let all: Option<Vec<IgnoredAny>> =
            self.json(request.query("filter", any_of("Service.Kind", ["mesh-gateway"]))).await?;
        Ok(all.is_some_and(|all| !all.is_empty()))
    }

    /// Lists the service names that the token may read. Unlike instances, they are listed whatever nodes it may read.
    pub async fn service_names(&self, datacenter: &str) -> Result<Vec<String>, Fault> {
        let all: BTreeMap<String, IgnoredAny> = self.json(read(&["catalog", "services"], datacenter)).await?;
        Ok(all.into_keys().collect())
    }

    pub async fn sees_any_node(&self, datacenter: &str) -> Result<bool, Fault> {
        let all: Option<Vec<IgnoredAny>> = self.json(read(&["catalog", "nodes"], datacenter)).await?;
        Ok(all.is_some_and(|all| !all.is_empty()))
    }

    /// Reads a service of any node, with its central configuration. One that the token may not read counts as absent.
    pub async fn catalog_service(&self, node: &str, id: &str) -> Result<Option<Registration>, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Listing {
            node: Option<Node>,
            services: Option<Vec<Map<String, Value>>>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Node {
            datacenter: Option<String>,
        }
        let path = ["catalog", "node-services", node];
        let request = read(&path, "").query("filter", any_of("ID", [id])).query("merge-central-config", "");
        let Some(Listing { node: Some(node), services }) = self.json(request).await? else { return Ok(None) };
        let Some(fields) = services.into_iter().flatten().next() else { return Ok(None) };
        let mut found = Registration { datacenter: node.datacenter, ..self.registration(fields)? };
        // The catalog gives every service a `Proxy`.
        found.proxy.take_if(|_| found.kind.is_empty());
        Ok(Some(found))
    }

    /// Reads an entry as this datacenter's proxies are given it. In a federation it may lag behind the primary's.
    pub async fn local_entry<T: DeserializeOwned>(&self, kind: &str, name: &str) -> Result<Option<T>, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Head {
            name: String,
        }
        // A 404 is an error in the agent's log, so an entry that was absent is looked for in the list.
        let entry = self.tenancy().qualify(&format!("{kind}/{name}"));
        if self.negative_cache().was_absent(&entry) {
            let all: Option<Vec<Head>> = self.json(read(&["config", kind], "")).await?;
            if !all.iter().flatten().any(|head| head.name.eq_ignore_ascii_case(name)) {
                return Ok(None);
            }
        }
        let path = ["config", kind, name];
        let found = self.json_or_absent(read(&path, ""), "Config entry not found").await?;
        self.negative_cache().note_absent(entry, found.is_none());
        Ok(found)
    }
}
