//! `pillion-node`: serves `node`, which tells the other services what this node is.
#![doc(hidden)]

mod agent;
mod ec2;
mod host;
mod metrics;
mod plan;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{Consul, ConsulArgs};
use pillion_runtime::{NodeArgs, Permissions, Selector, ServiceArgs};
use pillion_schemas::kinds::Platform;
use pillion_schemas::kinds::node::{AGENT, Node, check_meta};
use pillion_schemas::{Key, Kind, Segment};
use pillion_sys::UsageError;

use host::{HostNetwork, Machine};

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-node --node pi4 --meta rack=r1 --host-network default=10.0.0.0/8")]
pub struct Args {
    /// Meta of this node. Repeat it, or separate several with commas
    #[arg(long, env = "PILLION_META", value_name = "KEY=VALUE", value_parser = pairs)]
    meta: Vec<BTreeMap<String, String>>,
    /// A class for this node, which its metrics carry
    #[arg(long, env = "PILLION_NODE_CLASS", value_name = "NAME")]
    node_class: Option<String>,
    /// This node's platform, such as linux/arm64 [default: detected]
    #[arg(long, env = "PILLION_PLATFORM")]
    platform: Option<Platform>,
    /// This node's total compute [default: detected]
    #[arg(long, env = "PILLION_CPU_TOTAL_COMPUTE", value_name = "MHZ", value_parser = clap::value_parser!(u64).range(1..))]
    cpu_total_compute: Option<u64>,
    /// Name a host network. Repeat it, or separate several with commas [default: default=<the default route's interface>]
    #[arg(long, env = "PILLION_HOST_NETWORK", value_name = "NAME=CIDR|INTERFACE", value_delimiter = ',')]
    host_network: Vec<HostNetwork>,
    /// Where the host's root is mounted, when this runs in a container
    #[arg(long, env = "PILLION_HOST_ROOT", value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    #[command(flatten)]
    ec2: ec2::Ec2Args,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

/// A comma starts a new pair only if a key and `=` follow, so that a value may be a list.
fn pairs(text: &str) -> Result<BTreeMap<String, String>, &'static str> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for piece in text.split(',').filter(|_| !text.is_empty()) {
        match (piece.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key.trim().into(), value.into())),
            (None, Some((_, value))) => value.extend([",", piece]),
            (None, None) => return Err("expected KEY=VALUE"),
        }
    }
    Ok(pairs.into_iter().collect())
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    pillion_runtime::run(Node::NAME, Some(&args.node), nats, &args.service, async |host| {
        let meta = args.meta.into_iter().flatten().collect();
        check_meta(&meta).map_err(|invalid| UsageError(format!("--meta: {invalid}")))?;
        let machine = Machine::new(args.host_root);
        machine.memory().map_err(|error| UsageError(format!("{error}; is /proc mounted, and --host-root right?")))?;
        host.export(metrics::HostMetrics(machine.clone()));

        let (name, mut manager) = (args.node.name()?, host.node_manager(&args.node)?);
        let agent = agent::Agent {
            key: Key::new(Node::NAME, name.as_str(), AGENT)?,
            settings: plan::Settings {
                meta,
                class: args.node_class.filter(|class| !class.is_empty()),
                platform: args.platform,
                total_compute: args.cpu_total_compute,
                networks: args.host_network,
            },
            machine,
            ec2: ec2::Ec2::new(args.ec2)?,
            consul: Consul::new(&args.consul).map_err(UsageError)?,
            remembered: manager.cache("facts")?,
            host: host.clone(),
        };
        let nodes = manager.resources::<Node>(&Selector::Scope(name))?;
        manager.reconcile(nodes, agent);
        manager.run().await
    })
}

pub fn needs(grants: &mut Grants, node: &Segment) {
    Permissions::node_manager(grants, Node::NAME, node.as_str()).resources::<Node>(&Selector::Scope(node.clone()));
    // A CSI controller asks whether the node is up, before it believes that it is off.
    grants.reply_to(&pillion_bus::inbox("csi", None));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_meta_value_may_hold_commas_and_equals_signs() {
        let wanted = [("zones", "a,b"), ("query", "x=1")].map(|(key, value)| (key.to_owned(), value.to_owned()));
        assert_eq!(pairs("zones=a,b, query=x=1"), Ok(wanted.into()));
        assert!(pairs("rack").is_err());
    }
}
