//! Reads client nodes and their variables, and reads and writes their meta.

use std::collections::{BTreeMap, BTreeSet};

use pillion_schemas::kinds::Platform;
use pillion_schemas::kinds::image::Role;
use pillion_schemas::text::{fill_in, quote};
use pillion_schemas::{Fault, Invalid, Reason};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::{Request, or_default};
use crate::{Nomad, NomadArgs, Permission, diagnosis};

/// Returns the meta key that names a node's Envoy image.
pub fn image_key(role: Role) -> &'static str {
    match role {
        Role::Sidecar => "connect.sidecar_image",
        Role::Gateway => "connect.gateway_image",
    }
}

/// Makes the fault for a node that lacks the [`image_key`].
pub fn image_unset(role: Role) -> Fault {
    let key = image_key(role);
    Fault::stalled(Reason::ImageNotFound, format!("the meta `{key}` is unset, so the node's proxies get no image"))
        .with_hint(format!("Set it with `nomad node meta apply {key}=IMAGE`"))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeStub {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub status: String,
    pub modify_index: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub datacenter: String,
    node_class: String,
    pub node_pool: String,
    #[serde(rename = "HTTPAddr")]
    http_address: String,
    #[serde(rename = "TLSEnabled")]
    has_tls: bool,
    #[serde(deserialize_with = "or_default")]
    attributes: BTreeMap<String, String>,
    /// This is the servers' copy of the meta, which is some seconds behind the node.
    #[serde(deserialize_with = "or_default")]
    pub meta: BTreeMap<String, String>,
    status: String,
    /// Nomad keeps the last ten, oldest first.
    #[serde(deserialize_with = "or_default")]
    events: Vec<NodeEvent>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NodeEvent {
    message: String,
    #[serde(deserialize_with = "or_default")]
    details: BTreeMap<String, String>,
}

impl NodeStub {
    pub fn is_ready(&self) -> bool {
        self.status == "ready"
    }
}

impl Node {
    pub fn is_down(&self) -> bool {
        self.status == "down"
    }

    pub fn is_ready(&self) -> bool {
        self.status == "ready"
    }

    /// Returns whether the node last mounted a volume, or failed to unmount it. There is no answer once newer events
    /// have pushed that one out.
    pub fn has_mounted(&self, volume: &str) -> Option<bool> {
        let of_volume = |event: &&NodeEvent| event.details.get("volume_id").is_some_and(|id| id == volume);
        self.events.iter().rev().filter(of_volume).find_map(|event| {
            let has_succeeded = event.details.get("success").is_some_and(|word| word == "true");
            match event.message.as_str() {
                "Mount volume" => has_succeeded.then_some(true),
                "Unmount volume" => Some(!has_succeeded),
                _ => None,
            }
        })
    }

    pub fn mounted_volumes(&self) -> BTreeSet<&str> {
        let named = self.events.iter().filter_map(|event| event.details.get("volume_id"));
        named.map(String::as_str).filter(|id| self.has_mounted(id) == Some(true)).collect()
    }

    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.get(name).map(String::as_str)
    }

    /// Tells whether the scheduler could put one of Nomad's own Envoys here.
    pub fn runs_proxies(&self) -> bool {
        self.attribute("kernel.name") == Some("linux")
            && self.mesh_cluster().is_some()
            && (self.attribute("driver.docker").is_some() || self.attribute("driver.podman").is_some())
    }

    /// Returns what the attributes of a Consul with gRPC start with: `consul`, or else `consul.NAME` for a named cluster.
    fn mesh_cluster(&self) -> Option<&str> {
        let has_port = |port: &str| port.parse::<u16>().is_ok_and(|port| port > 0);
        if self.attribute("consul.grpc").is_some_and(has_port) {
            return Some("consul");
        }
        let ports = self.attributes.iter().filter(|(name, port)| name.starts_with("consul.") && has_port(port));
        ports.map(|(name, _)| name).find_map(|name| name.strip_suffix(".grpc"))
    }

    /// Returns the name of the Consul cluster that the node's proxies use, unless that is the default one.
    pub fn named_cluster(&self) -> Option<&str> {
        self.mesh_cluster()?.strip_prefix("consul.")
    }

    /// Returns the version of the Consul that the node's proxies use, as Nomad last saw it.
    pub fn consul_version(&self) -> &str {
        self.attribute(&format!("{}.version", self.mesh_cluster().unwrap_or("consul"))).unwrap_or_default()
    }

    /// Returns the datacenter and the name of the node's agent in the default Consul cluster.
    pub fn consul_node(&self) -> Option<(&str, &str)> {
        self.attribute("consul.datacenter").zip(self.attribute("unique.consul.name"))
    }

    pub fn nomad_version(&self) -> &str {
        self.attribute("nomad.version").unwrap_or_default()
    }

    pub fn platform(&self) -> Result<Platform, Invalid> {
        let variant = match (self.attribute("cpu.arch"), self.attribute("kernel.arch").unwrap_or_default()) {
            (Some("arm"), machine) if machine.starts_with("armv6") => "/v6",
            (Some("arm"), _) => "/v7",
            _ => "",
        };
        let [system, processor] = ["kernel.name", "cpu.arch"].map(|name| self.attribute(name).unwrap_or_default());
        format!("{system}/{processor}{variant}").parse()
    }

    /// Looks up one of the variables that a job can use, such as `attr.cpu.arch`.
    pub fn variable(&self, name: &str) -> Option<&str> {
        match name.split_once('.')? {
            ("attr", key) => self.attribute(key),
            ("meta", key) => self.meta.get(key).map(String::as_str),
            ("node", "unique.id") => Some(&self.id),
            ("node", "unique.name") => Some(&self.name),
            ("node", "datacenter") => Some(&self.datacenter),
            ("node", "class") => Some(&self.node_class),
            ("node", "pool") => Some(&self.node_pool),
            _ => None,
        }
    }

    /// Fills in this node's variables, once. Others stay as they are.
    pub fn interpolate(&self, text: &str) -> String {
        fill_in(text, |name| self.variable(name))
    }
}

/// This is the meta as the node itself has it.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct NodeMeta {
    /// Dynamic meta is set through the API. A null hides the configured value too.
    #[serde(rename = "Dynamic", deserialize_with = "or_default")]
    pub dynamic: BTreeMap<String, Option<String>>,
    /// Static meta comes from the agent's configuration, and from Nomad's defaults.
    #[serde(rename = "Static", deserialize_with = "or_default")]
    pub configured: BTreeMap<String, String>,
}

impl NodeMeta {
    pub fn effective(&self, key: &str) -> Option<&String> {
        self.dynamic.get(key).map_or(self.configured.get(key), Option::as_ref)
    }
}

pub struct AgentSettings {
    /// Only an agent that is a client has a node id.
    pub node_id: Option<String>,
    /// This is the Docker driver's pause image, unless it is the default.
    pub infra_image: Option<String>,
    /// The agent has a token of its own for the default Consul cluster.
    pub has_consul_token: bool,
    /// Services log in to Consul through this method, and tasks through the next. They are empty before 1.7.
    pub auth_methods: [String; 2],
}

impl Nomad {
    /// Returns a client for the node's own agent, at the address and under the name that `nomad alloc logs` uses.
    pub fn on_node(&self, node: &Node) -> Result<Self, Fault> {
        let unusable = |why: &str| diagnosis::unreachable(&quote(&node.http_address), why);
        if self.http.address.is_https() && !node.has_tls {
            return Err(unusable("it has no TLS, and the token is not sent in the clear"));
        }
        let mut args = NomadArgs::clone(&self.args);
        args.nomad_addr = format!("{}://{}", if node.has_tls { "https" } else { "http" }, node.http_address);
        args.nomad_tls_server_name = Some(format!("client.{}.nomad", self.region()));
        Self::new(&args).map_err(|_| unusable("that is no address"))
    }

    /// Lists the nodes, with the Raft index. With an index above 0 as `after`, it waits up to a minute for a change.
    pub async fn nodes(&self, after: u64) -> Result<(Vec<NodeStub>, u64), Fault> {
        let request = Request::get(&["nodes"]).needs(Permission::ReadNodes);
        let response = self.send(request.after(after)).await?;
        Ok((self.parse(&response)?, response.index))
    }

    pub async fn node(&self, id: &str) -> Result<Option<Node>, Fault> {
        self.json_or_absent(Request::get(&["node", id]).needs(Permission::ReadNodes), "node not found").await
    }

    pub async fn node_meta(&self, id: &str) -> Result<NodeMeta, Fault> {
        self.json(Request::get(&["client", "metadata"]).needs(Permission::ReadNodes).query("node_id", id)).await
    }

    /// Sets these keys together, and leaves the others. It takes no null, since that would remove a default too.
    pub async fn set_node_meta(&self, id: &str, meta: &BTreeMap<String, String>) -> Result<NodeMeta, Fault> {
        let body = json!({"NodeID": id, "Meta": meta});
        let request = Request::new(Method::POST, &["client", "metadata"]).needs(Permission::WriteNodes);
        self.json(request.query("node_id", id).json(&body)?).await
    }

    /// Reads the settings of the very agent that this client talks to, since servers do not forward this request.
    pub async fn agent_settings(&self) -> Result<AgentSettings, Fault> {
        // A plugin's configuration has no fixed shape.
        let agent: Value = self.json(Request::get(&["agent", "self"]).needs(Permission::ReadAgent)).await?;
        let mut plugins = agent["config"]["Plugins"].as_array().into_iter().flatten();
        let docker = plugins.find(|plugin| plugin["Name"] == "docker");
        let image = docker.and_then(|docker| docker["Config"]["infra_image"].as_str());
        let mut clusters = agent["config"]["Consuls"].as_array().into_iter().flatten();
        let consul = clusters.find(|cluster| cluster["Name"] == "default").unwrap_or(&agent["config"]["Consul"]);
        let text = |key| consul[key].as_str().unwrap_or_default().to_owned();
        Ok(AgentSettings {
            has_consul_token: !text("Token").is_empty(),
            auth_methods: ["ServiceIdentityAuthMethod", "TaskIdentityAuthMethod"].map(text),
            node_id: agent["stats"]["client"]["node_id"].as_str().map(Into::into),
            infra_image: image.map(Into::into),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(attributes: Value) -> Node {
        serde_json::from_value(json!({"Name": "pi4", "Attributes": attributes, "Meta": {"hub": "${attr.cpu.arch}"}}))
            .unwrap()
    }

    #[test]
    fn only_the_nodes_own_variables_are_filled_and_only_once() {
        let filled = node(json!({"cpu.arch": "arm64"}))
            .interpolate("${meta.hub}/${attr.cpu.arch}:${NOMAD_envoy_version}-${node.unique.name}${");
        assert_eq!(filled, "${attr.cpu.arch}/arm64:${NOMAD_envoy_version}-pi4${");
    }

    #[test]
    fn a_32_bit_arm_gets_its_variant() {
        for (processor, machine, platform) in
            [("arm", "armv6l", "arm/v6"), ("arm", "aarch64", "arm/v7"), ("arm64", "aarch64", "arm64")]
        {
            let node = node(json!({"kernel.name": "linux", "cpu.arch": processor, "kernel.arch": machine}));
            assert_eq!(node.platform().unwrap().as_str(), format!("linux/{platform}"));
        }
        assert!(node(json!(null)).platform().is_err());
    }
}
