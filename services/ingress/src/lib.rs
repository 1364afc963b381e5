//! `pillion-ingress`, the writer: it keeps one config entry in Consul for each `entry` and each `ingress` of a federation.
//!
//! Both kinds become a `Declaration`. Start with `plan/mod.rs`, which makes the decisions about one resource, and
//! `order/mod.rs`, which makes those across resources. `writer/` does the I/O around them: `observe.rs` reads, and
//! `apply.rs` and `staged.rs` write. How entries are spelt and compared is in `pillion-consul-config`.
#![doc(hidden)]

mod change;
mod declaration;
pub mod export;
mod history;
mod identity;
pub mod import;
pub mod migrate;
pub mod mismatch;
mod order;
mod pacing;
mod plan;
pub mod preview;
mod records;
mod store;
mod writer;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use pillion_bus::{Grants, NatsArgs};
use pillion_consul::{Consul, ConsulArgs, InMemoryAgent, TenancyArgs};
use pillion_consul_config::Cache;
use pillion_runtime::{Permissions, Runtime, Selector, ServiceArgs};
use pillion_schemas::Segment;
use pillion_schemas::kinds::entry::Entry;
use pillion_schemas::kinds::ingress::Ingress;
use pillion_sys::UsageError;

use crate::pacing::RateLimit;
use crate::records::Records;
use crate::store::EntryStore;
use crate::writer::{EntryReconciler, Writer};

const NAME: &str = "ingress";
const STORE: &str = "entry";

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-ingress --datacenter dc1 --http 127.0.0.1:9100")]
pub struct Args {
    /// The federation's primary datacenter, which is the scope served [default: ask the agent]
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    datacenter: Option<Segment>,
    /// This installation's name, written into each entry's Meta. Entries of other owners are left alone
    #[arg(long, env = "PILLION_OWNER", value_name = "NAME", default_value = "pillion")]
    owner: Segment,
    /// The most writes to Consul in a second, on average; 0 for no limit
    #[arg(long, env = "PILLION_WRITES_PER_SECOND", value_name = "N", default_value = "50")]
    writes_per_second: u32,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    tenancy: TenancyArgs,
}

pub fn run(nats: &NatsArgs, args: Args) -> ExitCode {
    pillion_runtime::run(NAME, None, nats, &args.service, async |runtime| serve(runtime, &args, None).await)
}

/// Serves until it is dropped. The simulation gives its model of Consul as `in_memory`.
pub async fn serve(runtime: &Runtime, args: &Args, in_memory: Option<InMemoryAgent>) -> anyhow::Result<()> {
    let consul = Consul::through(in_memory, &args.consul).map_err(UsageError)?;
    let datacenter = match &args.datacenter {
        Some(given) => given.clone(),
        None => primary_datacenter(runtime, &consul).await?,
    };
    let mut manager = runtime.cluster_manager(datacenter.as_str());
    let scope = Selector::Scope(datacenter.clone());
    let writer = Arc::new(Writer::new(
        Records { entries: manager.resources(&scope)?, ingresses: manager.resources(&scope)? },
        EntryStore(manager.cache(STORE)?),
        Cache::new(consul.within(&args.tenancy.tenancy()), datacenter),
        args.owner.clone(),
        RateLimit::new(args.writes_per_second),
        runtime.secrets.clone(),
    ));
    manager.reconcile(writer.records.entries.clone(), EntryReconciler::<Entry>::new(&writer));
    manager.reconcile(writer.records.ingresses.clone(), EntryReconciler::<Ingress>::new(&writer));
    let bus = runtime.bus.clone();
    manager.background_task(move || writer.clone().lead(bus.clone()));
    manager.run().await
}

pub fn permissions(grants: &mut Grants, datacenter: &Segment) {
    let mut manager = Permissions::cluster_manager(grants, NAME, datacenter.as_str());
    manager.resources::<Entry>(&Selector::Scope(datacenter.clone()));
    manager.resources::<Ingress>(&Selector::Scope(datacenter.clone()));
    manager.store(STORE);
    grants.listen(&preview::address(datacenter.as_str()));
}

/// Waits for the agent: without the scope there is not even a status to report its absence in.
async fn primary_datacenter(runtime: &Runtime, consul: &Consul) -> anyhow::Result<Segment> {
    loop {
        match consul.agent().await {
            Ok(agent) => {
                let name = agent.primary_datacenter.parse();
                return name.map_err(|e| UsageError(format!("the datacenter will not do as a scope: {e}")).into());
            }
            Err(fault) => {
                runtime.waiting(format!("cannot learn the datacenter: {fault}. {}, or set --datacenter", fault.hint()))
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
