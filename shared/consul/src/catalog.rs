//! Reads the catalog as a whole, and removes what is left over in it.

use pillion_schemas::Fault;
use pillion_schemas::kinds::Tenancy;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Consul;
use crate::client::Request;
use crate::permission::Permission;

/// The node and the service are kept as Consul gave them, so that they can be registered again.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CatalogInstance {
    pub node: Value,
    pub service: Value,
    /// The node's own checks are among these.
    #[serde(default)]
    pub checks: Vec<CatalogCheck>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct CatalogCheck {
    #[serde(rename = "CheckID")]
    pub id: String,
    pub name: String,
    pub status: String,
    output: String,
    notes: String,
}

impl CatalogCheck {
    /// Returns what the check says, without the body of an HTTP check's answer. Maintenance has only notes.
    pub fn words(&self) -> &str {
        let words = if self.output.trim().is_empty() { &self.notes } else { &self.output };
        words.split(" Output:").next().unwrap_or_default().trim()
    }
}

/// A member is a live agent in the gossip pool.
pub struct Member {
    pub name: String,
    pub version: String,
}

impl CatalogInstance {
    pub fn id(&self) -> &str {
        self.service["ID"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.service["Service"].as_str().unwrap_or_default()
    }

    pub fn node_name(&self) -> &str {
        self.node["Node"].as_str().unwrap_or_default()
    }

    /// It is unset on the open-source build.
    pub fn tenancy(&self) -> Tenancy {
        Tenancy::new(None, self.service["Namespace"].as_str().filter(|name| !name.is_empty()))
    }

    /// Returns the name of the service, if this is its sidecar.
    pub fn sidecar_of(&self) -> Option<&str> {
        self.service["Proxy"]["DestinationServiceName"].as_str()
    }

    /// A live agent puts its own services back into the catalog.
    pub fn has_live_agent(&self) -> bool {
        self.checks.iter().any(|check| check.id == "serfHealth" && check.status == "passing")
    }

    /// Returns the body that registers it with an agent. It has no checks, since Consul does not give their definitions out.
    pub fn for_agent(&self) -> Value {
        let keys = [
            "Kind",
            "ID",
            "Tags",
            "Address",
            "TaggedAddresses",
            "Meta",
            "Port",
            "Weights",
            "Proxy",
            "Connect",
            "Namespace",
            "Partition",
        ];
        let mut body =
            Map::from_iter(keys.iter().filter_map(|key| Some((key.to_string(), self.service.get(key)?.clone()))));
        body.insert("Name".into(), self.name().into());
        // An agent refuses a proxy's block on anything else, even if it is empty.
        body.retain(|key, _| key != "Proxy" || self.service["Kind"].is_string());
        body.into()
    }

    /// Returns the body that registers it in the catalog.
    pub fn for_catalog(&self) -> Value {
        let node = &self.node;
        json!({"Datacenter": node["Datacenter"], "Node": node["Node"], "Address": node["Address"], "SkipNodeUpdate": true, "Service": self.service})
    }
}

/// These reads go to the leader, since what is missing from them may be removed or reported.
fn read<'a>(path: &'a [&'a str], datacenter: &str) -> Request<'a> {
    Request::get(path).scoped().query("dc", datacenter).query("consistent", "")
}

impl Consul {
    pub async fn datacenters(&self) -> Result<Vec<String>, Fault> {
        self.json(Request::get(&["catalog", "datacenters"])).await
    }

    /// Lists the agents that the token may read, in the datacenter of the one that is asked.
    pub async fn members(&self) -> Result<Vec<Member>, Fault> {
        let all: Option<Vec<Value>> = self.json(Request::get(&["agent", "members"])).await?;
        let member = |member: &Value| {
            // The tag is the version, any word for a pre-release, a colon and the commit.
            let version = member["Tags"]["build"].as_str()?.split(|c: char| c != '.' && !c.is_ascii_digit()).next()?;
            let name = member["Name"].as_str()?.into();
            (member["Status"] == 1).then(|| Member { name, version: version.into() })
        };
        Ok(all.iter().flatten().filter_map(member).collect())
    }

    /// Lists the nodes that the token may read. The instances on any other are hidden too.
    pub async fn node_names(&self, datacenter: &str) -> Result<Vec<String>, Fault> {
        let all: Option<Vec<Value>> = self.json(read(&["catalog", "nodes"], datacenter)).await?;
        Ok(all.iter().flatten().filter_map(|node| node["Node"].as_str().map(Into::into)).collect())
    }

    /// Unlike [`Self::service_names`], this never answers from a server that is behind.
    pub async fn registered_names(&self, datacenter: &str) -> Result<Vec<String>, Fault> {
        let all: Map<String, Value> = self.json(read(&["catalog", "services"], datacenter)).await?;
        Ok(all.into_iter().map(|(name, _)| name).collect())
    }

    pub async fn catalog_instances(&self, name: &str, datacenter: &str) -> Result<Vec<CatalogInstance>, Fault> {
        let path = ["health", "service", name];
        let all: Option<_> = self.json(read(&path, datacenter).needs(Permission::ReadService(name.into()))).await?;
        Ok(all.unwrap_or_default())
    }

    pub async fn remove_from_catalog(&self, instance: &CatalogInstance, datacenter: &str) -> Result<(), Fault> {
        let body = json!({"Datacenter": datacenter, "Node": instance.node_name(), "ServiceID": instance.id()});
        let request = Request::new(Method::PUT, &["catalog", "deregister"]).scoped();
        let request = request.needs(Permission::WriteService(instance.name().into())).json(&body)?;
        self.send_allowing(request, |response| response.text().contains("Unknown service")).await.map(drop)
    }
}
