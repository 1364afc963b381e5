//! `pillion-bootstrap`: serves `proxy`, for one node.
#![doc(hidden)]

mod envoy;
mod plan;
mod runner;

use std::path::PathBuf;
use std::process::ExitCode;

use pillion_bus::NatsArgs;
use pillion_consul::{Consul, ConsulArgs};
use pillion_runtime::{NodeArgs, Selector, ServiceArgs, WrongCall};
use pillion_schemas::kinds::proxy::{Proxy, XdsAddress};

#[derive(clap::Args)]
pub struct Args {
    /// Write DIR/<name>/envoy-bootstrap.json [default: <state-dir>/bootstrap/proxies]
    #[arg(long, env = "PILLION_OUTPUT_DIR", value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Where Envoy reaches the agent's gRPC port, for specs with no xds_address [default: ask the agent]
    #[arg(long, env = "CONSUL_GRPC_ADDR", value_name = "ADDR")]
    grpc_addr: Option<XdsAddress>,
    /// CA for a gRPC port that speaks TLS [default: --ca-file]
    #[arg(long, env = "CONSUL_GRPC_CACERT", value_name = "FILE")]
    grpc_ca_file: Option<PathBuf>,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    pillion_runtime::run("bootstrap", nats, &args.service, async |host| {
        let consul = Consul::new(&args.consul).map_err(WrongCall)?;
        let output_dir = match args.output_dir {
            Some(given) => std::path::absolute(given)?,
            None => args.node.directory_of("bootstrap")?.join("proxies"),
        };
        let grpc_ca_file = args.grpc_ca_file.or_else(|| consul.ca_file().map(Into::into));
        let runner = runner::Runner {
            consul,
            secrets: host.secrets.clone(),
            output_dir,
            grpc_addr: args.grpc_addr,
            grpc_ca_file,
        };

        let mut unit = host.node_unit(&args.node)?;
        let proxies = unit.resources::<Proxy>(&Selector::Scope(args.node.name()?))?;
        unit.reconcile(proxies, runner);
        unit.run().await
    })
}
