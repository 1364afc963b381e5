//! `undo`: gives nodes their own images back.

use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use futures::StreamExt;
use pillion_nomad_api::{NodeStub, Nomad, NomadArgs};
use pillion_runtime::{LogArgs, WrongCall};
use pillion_schemas::Fault;

use crate::filter::Filter;
use crate::images::role_name;
use crate::setting::{Setting, record_key};
use crate::{AT_ONCE, ROLES};

#[derive(clap::Args)]
pub(crate) struct Undo {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    nomad: NomadArgs,
}

impl Undo {
    pub(crate) fn run(self) -> ExitCode {
        pillion_runtime::run_until_signal(&self.log, async |stop| {
            tokio::select! {
                ended = self.restore_all() => ended,
                () = stop => Err(anyhow!("stopped before every node was restored; run it again")),
            }
        })
    }

    async fn restore_all(&self) -> anyhow::Result<()> {
        let nomad = Nomad::new(&self.nomad).map_err(WrongCall)?;
        let (stubs, _) = nomad.nodes(0).await.map_err(|fault| anyhow!("{fault}. {}", fault.hint()))?;
        let restore = async |stub: &NodeStub| {
            let restored = self.restore(&nomad, stub).await;
            restored.inspect_err(|fault| tracing::error!(node = stub.name, hint = fault.hint(), "{fault}")).ok()
        };
        let counts: Vec<_> = futures::stream::iter(stubs.iter().map(restore)).buffer_unordered(AT_ONCE).collect().await;
        tracing::info!(images = counts.iter().flatten().sum::<usize>(), "given back");
        let failed = counts.iter().filter(|count| count.is_none()).count();
        ensure!(failed == 0, "{failed} of the nodes could not be restored; run it again once that is mended");
        Ok(())
    }

    /// Returns how many images it gave back.
    async fn restore(&self, nomad: &Nomad, stub: &NodeStub) -> Result<usize, Fault> {
        let Some(node) = nomad.node(&stub.id).await?.filter(|node| self.filter.takes(node)) else { return Ok(0) };
        // A node that is up is asked even so: the servers hear of a pin only some seconds later.
        let may_be_pinned = ROLES.iter().any(|role| node.meta.contains_key(&record_key(*role)));
        let (meta, mut count) = match nomad.node_meta(&node.id).await {
            Ok(meta) => (meta, 0),
            Err(_) if !may_be_pinned && (!stub.is_ready() || !node.runs_proxies()) => return Ok(0),
            Err(fault) => return Err(fault),
        };
        for role in ROLES.into_iter().filter(|role| meta.dynamic.contains_key(&record_key(*role))) {
            let setting = Setting::read(&meta, role)?;
            if let Some(write) = setting.restoring() {
                nomad.set_node_meta(&node.id, &write).await?;
                tracing::info!(node = node.name, role = role_name(role), image = setting.own, "restored");
                count += 1;
            }
        }
        Ok(count)
    }
}
