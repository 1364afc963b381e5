//! `node`: what a node is, as its agent reports it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Kind, Platform, is_default};
use crate::text::quote;
use crate::{Invalid, Key, Status};

pub struct Node;

/// Every node has one resource, with this name.
pub const AGENT: &str = "agent";

impl Kind for Node {
    const NAME: &'static str = "node";
    const SUMMARY: &'static str = "A node's facts. Its name is `agent`, and it has a status even with no spec.";
    const SCOPE: &'static str = "node";
    const SERVED_BY: &'static str = "pillion serve node --node {scope}";

    const OUTLIVES_DELETION: bool = true;

    type Spec = NodeSpec;
    type Result = NodeResult;

    fn check_key(key: &Key) -> Result<(), Invalid> {
        let named = Invalid::unless(key.name.as_str() == AGENT, || {
            format!("it must be `{AGENT}`; the node's name is the scope")
        });
        named.map_err(|e| e.within("name"))
    }

    fn check(_: &Key, spec: &NodeSpec) -> Result<(), Invalid> {
        check_meta(&spec.meta).map_err(|e| e.within("meta"))
    }
}

/// Meta is copied into the status, which the resolver keeps for every node.
pub fn check_meta(meta: &BTreeMap<String, String>) -> Result<(), Invalid> {
    Invalid::unless(meta.len() <= 64, || format!("there are {} keys, over the limit of 64", meta.len()))?;
    meta.iter().try_for_each(|(key, value)| {
        Invalid::unless((1..=128).contains(&key.len()) && value.len() <= 512, || {
            format!("{} needs a key of 1 to 128 bytes and a value of at most 512", quote(key))
        })
    })
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeSpec {
    /// Laid over the agent's `--meta`. An empty value removes the key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub meta: BTreeMap<String, String>,
    /// Whether new work may be placed here. By default, it may.
    #[serde(default, skip_serializing_if = "is_default")]
    pub eligible: Option<bool>,
    /// Marks the node as draining, which also makes it ineligible.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drain: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeResult {
    /// What the node's programs are built for, such as `linux/arm64`.
    pub platform: Platform,
    /// `cores`, `mhz`, `total_compute` (in MHz), its `source`, and on EC2 the `instance_type`.
    pub cpu: Cpu,
    /// `total_bytes`.
    pub memory: Memory,
    /// The addresses of each named host network. There is always a `default`.
    pub networks: BTreeMap<String, Vec<IpAddr>>,
    /// The local agent's `version`, `datacenter`, `grpc_port`, `grpc_tls_port` and `envoy_versions`, as last seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consul: Option<ConsulFacts>,
    /// The agent's `--meta`, with the spec's laid over it.
    pub meta: BTreeMap<String, String>,
    /// The agent's `--node-class`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    /// Whether the node is draining.
    pub status: NodeState,
    /// Whether new work may be placed here.
    pub eligible: bool,
}

impl NodeResult {
    /// Reads the facts in a node's status. Whatever its state, they are the last known.
    pub fn in_status(json: &[u8]) -> Option<Self> {
        let status = serde_json::from_slice::<Status>(json).ok()?;
        serde_json::from_value(status.result.into()).ok()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cpu {
    /// Logical processors.
    pub cores: u32,
    /// The clock speed of the fastest core, if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mhz: Option<u32>,
    /// The sum of the cores' clock speeds, in MHz, if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_compute: Option<u64>,
    /// Where `total_compute` came from.
    pub source: CpuSource,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CpuSource {
    Detected,
    Ec2Table,
    Flag,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    pub total_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConsulFacts {
    pub version: String,
    pub datacenter: String,
    /// The gRPC port that speaks plain text, if it is on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc_port: Option<u16>,
    /// The gRPC port that speaks TLS, if it is on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc_tls_port: Option<u16>,
    /// Newest first. Empty when gRPC is off, or Consul is too old to list them.
    pub envoy_versions: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Ready,
    Draining,
}
