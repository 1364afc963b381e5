//! Reading config entries straight from Consul, with no NATS.

use anyhow::anyhow;
use pillion_consul::{Consul, ConsulArgs, TenancyArgs};
use pillion_schemas::{Fault, Segment};
use pillion_sys::UsageError;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Origin {
    /// What NATS holds
    Nats,
    /// The config entries that Consul has, with no NATS
    Consul,
}

#[derive(clap::Args)]
pub(crate) struct ConsulSource {
    /// The primary datacenter [default: ask the agent]
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    pub(crate) datacenter: Option<Segment>,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    tenancy: TenancyArgs,
}

pub(crate) fn explained(fault: Fault) -> anyhow::Error {
    anyhow!("{fault}\nhint: {}", fault.hint())
}

impl ConsulSource {
    /// Gives a client, and the primary datacenter.
    pub(crate) async fn connect(&self) -> anyhow::Result<(Consul, Segment)> {
        let consul = Consul::new(&self.consul).map_err(UsageError)?.within(&self.tenancy.tenancy());
        let agent_failed = |fault| anyhow!("{:#}\nor give --datacenter", explained(fault));
        let datacenter = match &self.datacenter {
            Some(given) => given.clone(),
            None => consul.agent().await.map_err(agent_failed)?.primary_datacenter.parse()?,
        };
        Ok((consul, datacenter))
    }
}
