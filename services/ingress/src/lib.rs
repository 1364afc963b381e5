//! `pillion-ingress`: serves `ingress`, for one Consul federation.
#![doc(hidden)]

mod compare;
mod plan;
mod writer;

use std::process::ExitCode;
use std::time::Duration;

use pillion_bus::NatsArgs;
use pillion_consul::{Consul, ConsulArgs};
use pillion_runtime::{Host, Selector, ServiceArgs, WrongCall};
use pillion_schemas::Token;
use pillion_schemas::kinds::ingress::Ingress;

#[derive(clap::Args)]
pub struct Args {
    /// The federation's primary datacenter, which is the scope served [default: ask the agent]
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    datacenter: Option<Token>,
    /// This installation's name, written into each entry's Meta. Entries of other owners are left alone
    #[arg(long, env = "PILLION_OWNER", value_name = "NAME", default_value = "pillion")]
    owner: Token,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    pillion_runtime::run("ingress", nats, &args.service, async |host| {
        let consul = Consul::new(&args.consul).map_err(WrongCall)?;
        let datacenter = match args.datacenter {
            Some(given) => given,
            None => primary_datacenter(host, &consul).await?,
        };
        let mut unit = host.cluster_unit(datacenter.as_str());
        let gateways = unit.resources::<Ingress>(&Selector::Scope(datacenter.clone()))?;
        unit.reconcile(gateways, writer::Writer { consul, datacenter, owner: args.owner });
        unit.run().await
    })
}

/// Waits for the agent: without the scope there is not even a status to report its absence in.
async fn primary_datacenter(host: &Host, consul: &Consul) -> anyhow::Result<Token> {
    loop {
        match consul.agent().await {
            Ok(agent) => {
                let name = agent.primary_datacenter.parse();
                return name.map_err(|e| WrongCall(format!("the datacenter will not do as a scope: {e}")).into());
            }
            Err(fault) => {
                host.waiting(format!("cannot learn the datacenter: {fault}. {}, or set --datacenter", fault.hint()))
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
