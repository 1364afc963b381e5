//! Which Envoy versions a node's Consul supports.
//!
//! Nomad knows only the version of each node's Consul. The list is compiled into Consul, so any agent of the same
//! version gives the same one; an agent of another version says nothing about it.

use std::collections::HashMap;

use parking_lot::Mutex;
use pillion_consul::{Agent, AgentCache, Consul, ConsulArgs};
use pillion_nomad_api::Node;
use pillion_schemas::kinds::image::Version;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Invalid, Reason};

#[derive(clap::Args)]
pub struct VersionArgs {
    /// Where a node's Consul answers, for nodes whose Consul is of another version than that at CONSUL_HTTP_ADDR. It takes a job's variables, as in 'https://{attr.unique.network.ip-address}:8501'
    #[arg(long, env = "PILLION_NODE_CONSUL_ADDR", value_name = "ADDR")]
    node_consul_addr: Option<String>,
    /// The Envoy versions that a version of Consul lists, newest first, as in 1.8.7=1.14.5,1.13.6. It can be repeated
    #[arg(long, env = "PILLION_ENVOY_VERSIONS", value_name = "CONSUL=ENVOY,...", value_delimiter = ';', value_parser = listing)]
    envoy_versions: Vec<Listing>,
}

type Listing = (Version, Vec<Version>);

fn listing(text: &str) -> Result<Listing, Invalid> {
    let (consul, envoy) =
        text.split_once('=').ok_or_else(|| Invalid::new("expected CONSUL=ENVOY,..., as in 1.8.7=1.14.5,1.13.6"))?;
    Ok((consul.trim().parse()?, envoy.split(',').map(|version| version.trim().parse()).collect::<Result<_, _>>()?))
}

pub struct Versions {
    consul: Consul,
    own_agent: AgentCache,
    node_address: Option<String>,
    /// The key is Consul's version, and each list is in Consul's order.
    known: Mutex<HashMap<Version, Vec<Version>>>,
}

impl Versions {
    pub fn new(consul: &ConsulArgs, args: VersionArgs) -> Result<Self, String> {
        let consul = Consul::new(consul)?;
        // The `$` can be left out, or in a job Nomad would fill in the variables of the node that runs this.
        let address = args.node_consul_addr.filter(|address| !address.is_empty());
        let node_address = address.map(|address| address.replace("${", "{").replace('{', "${"));
        let known = Mutex::new(args.envoy_versions.into_iter().collect());
        Ok(Self { own_agent: AgentCache::new(consul.clone()), consul, node_address, known })
    }

    /// Returns the versions for a node. The list is never empty, and Nomad takes the first.
    pub async fn of(&self, node: &Node) -> Result<Vec<Version>, Fault> {
        let text = node.attribute("consul.version").unwrap_or_default();
        let unknown = |why: &str| {
            Fault::stalled(Reason::NodeUnknown, format!("the Envoy versions of the node's Consul {} are not known: {why}", quote(text)))
                .with_hint("Set `--node-consul-addr`, or `--envoy-versions`, or point `CONSUL_HTTP_ADDR` at an agent of that version")
        };
        let version: Version = text.parse().map_err(|_| unknown("that is no version"))?;
        let known = || self.known.lock().get(&version).cloned();
        if let Some(list) = known() {
            return Ok(list);
        }
        let mut asked = self.own_agent.get().await.map(|agent| self.learn(&agent));
        if let Some(address) = self.node_address.as_ref().filter(|_| known().is_none()) {
            let address = node.interpolate(address);
            let consul = self.consul.at(&address).ok().filter(|_| !address.contains("${"));
            let consul = consul.ok_or_else(|| unknown("`--node-consul-addr` gives no address for this node"))?;
            asked = consul.agent().await.map(|agent| self.learn(&agent));
        }
        if let Some(list) = known() { Ok(list) } else { Err(unknown(&asked?)) }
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
