//! Which Envoy versions a node's Consul supports.
//!
//! The list is compiled into Consul, so any agent of the same version gives the same one; an agent of another version
//! says nothing about it. Nomad knows the version of each node's Consul, but from 1.9.6 it reads that only once. So for
//! such a node, Consul itself has to say which version it runs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_consul::{Agent, AgentCache, Consul, ConsulArgs, Permission, is_older};
use pillion_nomad_api::Node;
use pillion_schemas::kinds::image::Version;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Invalid, Reason};

#[derive(clap::Args)]
pub struct VersionArgs {
    /// Where a node's Consul answers, for what the agent at CONSUL_HTTP_ADDR cannot tell or do. It takes a job's variables, as in 'https://{attr.unique.network.ip-address}:8501'
    #[arg(long, env = "PILLION_NODE_CONSUL_ADDR", value_name = "ADDR")]
    node_consul_addr: Option<String>,
    /// The Envoy versions that a version of Consul lists, newest first, as in 1.8.7=1.14.5,1.13.6. It can be repeated
    #[arg(long, env = "PILLION_ENVOY_VERSIONS", value_name = "CONSUL=ENVOY,...", value_delimiter = ';', value_parser = listing)]
    envoy_versions: Vec<Listing>,
}

pub type Listing = (Version, Vec<Version>);

fn listing(text: &str) -> Result<Listing, Invalid> {
    let (consul, envoy) =
        text.split_once('=').ok_or_else(|| Invalid::new("expected CONSUL=ENVOY,..., as in 1.8.7=1.14.5,1.13.6"))?;
    Ok((consul.trim().parse()?, envoy.split(',').map(|version| version.trim().parse()).collect::<Result<_, _>>()?))
}

fn unknown(version: &str, why: &str) -> Fault {
    let message = format!("the Envoy versions of the node's Consul {} are not known: {why}", quote(version));
    let hint =
        "Set `--node-consul-addr`, or `--envoy-versions`, or point `CONSUL_HTTP_ADDR` at an agent of that version";
    Fault::stalled(Reason::NodeUnknown, message).with_hint(hint)
}

/// One list of the members serves every node of a pass.
const MEMBERS_LIFETIME: Duration = Duration::from_secs(2);

/// The key is an agent's name.
type Members = Arc<HashMap<String, Version>>;

pub struct Versions {
    consul: Consul,
    own_agent: AgentCache,
    node_address: Option<String>,
    /// The key is Consul's version, and each list is in Consul's order.
    known: Mutex<BTreeMap<Version, Vec<Version>>>,
    members: tokio::sync::Mutex<Option<(Instant, Members)>>,
}

impl Versions {
    pub fn new(consul: &ConsulArgs, args: VersionArgs) -> Result<Self, String> {
        let consul = Consul::new(consul)?;
        // The `$` can be left out, or in a job Nomad would fill in the variables of the node that runs this.
        let address = args.node_consul_addr.filter(|address| !address.is_empty());
        let node_address = address.map(|address| address.replace("${", "{").replace('{', "${"));
        let known = Mutex::new(args.envoy_versions.into_iter().collect());
        Ok(Self {
            own_agent: AgentCache::new(consul.clone()),
            consul,
            node_address,
            known,
            members: Default::default(),
        })
    }

    /// Returns the versions for a node. The list is never empty, and Nomad takes the first.
    pub async fn of(&self, node: &Node) -> Result<Vec<Version>, Fault> {
        self.list_for(node, &self.consul_version(node).await?).await
    }

    pub async fn list_for(&self, node: &Node, version: &Version) -> Result<Vec<Version>, Fault> {
        let known = || self.known.lock().get(version).cloned();
        if let Some(list) = known() {
            return Ok(list);
        }
        let mut asked = self.own_agent.get().await.map(|agent| self.learn(&agent));
        if known().is_none()
            && let Some(consul) = self.at_node_address(node)?
        {
            asked = consul.agent().await.map(|agent| self.learn(&agent));
        }
        if let Some(list) = known() { Ok(list) } else { Err(unknown(&version.to_string(), &asked?)) }
    }

    /// Returns the version of Consul that the node runs now.
    pub async fn consul_version(&self, node: &Node) -> Result<Version, Fault> {
        let parse = |text: &str| text.parse().map_err(|_| unknown(text, "that is no version"));
        let is_reread = is_older(node.nomad_version(), [1, 9, 6]) || node.nomad_version().is_empty();
        // Nomad does not say which agent of a named cluster is the node's.
        if is_reread || (node.named_cluster().is_some() && self.node_address.is_none()) {
            return parse(node.consul_version());
        }
        let own = self.own_agent.get().await;
        if let (Ok(own), Some((datacenter, name))) =
            (&own, node.consul_node().filter(|_| node.named_cluster().is_none()))
            && own.datacenter == datacenter
        {
            let version = if own.node_name == name {
                Some(parse(&own.version)?)
            } else {
                self.members().await.get(name).cloned()
            };
            if let Some(version) = version {
                return Ok(version);
            }
        }
        if let Some(consul) = self.at_node_address(node)? {
            let agent = consul.agent().await?;
            self.learn(&agent);
            return parse(&agent.version);
        }
        own?;
        let message = "the node's Nomad reads its Consul's version only once, and the agent that was asked does not show that node";
        let hint = format!(
            "Add `{}` to the policy of Consul's token. For another datacenter, set `--node-consul-addr`",
            Permission::ReadNodes.rule()
        );
        Err(Fault::stalled(Reason::NodeUnknown, message).with_hint(hint))
    }

    /// Returns each version of Consul after this one's release line whose list is known, with that list.
    pub fn newer_than(&self, version: &Version) -> Vec<Listing> {
        let known = self.known.lock();
        let newer = known.range(version..).filter(|(other, _)| !other.same_minor(version));
        newer.map(|(other, list)| (other.clone(), list.clone())).collect()
    }

    /// Returns a client for the agent that has this name in this datacenter, on the node, if it can be reached.
    pub async fn agent_of(&self, node: &Node) -> Option<Consul> {
        let is_it = |agent: &Agent| node.consul_node() == Some((&agent.datacenter, &agent.node_name));
        if self.own_agent.get().await.is_ok_and(|agent| is_it(&agent)) {
            return Some(self.consul.clone());
        }
        let consul = self.at_node_address(node).ok()??;
        consul.agent().await.is_ok_and(|agent| is_it(&agent)).then_some(consul)
    }

    fn at_node_address(&self, node: &Node) -> Result<Option<Consul>, Fault> {
        let Some(address) = self.node_address.as_ref().map(|address| node.interpolate(address)) else {
            return Ok(None);
        };
        let consul = self.consul.at(&address).ok().filter(|_| !address.contains("${"));
        consul
            .map(Some)
            .ok_or_else(|| unknown(node.consul_version(), "`--node-consul-addr` gives no address for this node"))
    }

    /// There are none if they cannot be read.
    async fn members(&self) -> Members {
        let mut last = self.members.lock().await;
        if let Some((_, members)) = last.as_ref().filter(|(read, _)| read.elapsed() < MEMBERS_LIFETIME) {
            return members.clone();
        }
        let all = self.consul.members().await.unwrap_or_default().into_iter();
        let members = Arc::new(all.filter_map(|member| Some((member.name, member.version.parse().ok()?))).collect());
        last.insert((Instant::now(), members)).1.clone()
    }

    /// Returns why this agent's answer may not do.
    fn learn(&self, agent: &Agent) -> String {
        let list: Vec<Version> = agent.envoy_versions.iter().filter_map(|text| text.parse().ok()).take(64).collect();
        match agent.version.parse() {
            Ok(version) if !list.is_empty() => {
                self.known.lock().entry(version).or_insert(list);
                format!("the agent that was asked is {}", agent.version)
            }
            _ => format!("the agent that was asked, {}, lists none", agent.version),
        }
    }
}
