//! `undo`: gives nodes their own images back.

use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use futures::StreamExt;
use pillion_nomad_api::{NodeStub, Nomad, NomadArgs};
use pillion_schemas::Fault;
use pillion_sys::{LogArgs, UsageError};

use crate::filter::NodeFilter;
use crate::images::role_name;
use crate::meta::{ImageMeta, record_key};
use crate::{CONCURRENCY, ROLES};

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-nomad undo")]
pub(crate) struct Undo {
    /// Only list what would be given back
    #[arg(long, env = "PILLION_DRY_RUN", value_parser = pillion_sys::boolean)]
    dry_run: bool,
    #[command(flatten)]
    filter: NodeFilter,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    nomad: NomadArgs,
}

impl Undo {
    pub(crate) fn run(self) -> ExitCode {
        pillion_sys::run_until_signal(&self.log, async |stop| {
            tokio::select! {
                ended = self.restore_all() => ended,
                () = stop => Err(anyhow!("stopped before every node was restored; run it again")),
            }
        })
    }

    async fn restore_all(&self) -> anyhow::Result<()> {
        let nomad = Nomad::new(&self.nomad).map_err(UsageError)?;
        let (stubs, _) = nomad.nodes(0).await.map_err(|fault| anyhow!("{fault}. {}", fault.hint()))?;
        let restore = async |stub: &NodeStub| {
            let restored = self.restore(&nomad, stub).await;
            restored.inspect_err(|fault| tracing::error!(node = stub.name, hint = fault.hint(), "{fault}")).ok()
        };
        let counts: Vec<_> =
            futures::stream::iter(stubs.iter().map(restore)).buffer_unordered(CONCURRENCY).collect().await;
        let failed = counts.iter().filter(|count| count.is_none()).count();
        let chosen = Vec::from_iter(counts.into_iter().flatten().flatten());
        tracing::info!(nodes = chosen.len(), images = chosen.iter().sum::<usize>(), "given back");
        ensure!(failed == 0, "{failed} of the nodes could not be restored; run it again once that is mended");
        ensure!(!chosen.is_empty() || stubs.is_empty(), "no node matches --only");
        Ok(())
    }

    /// Returns how many images it gave back, if the node matches the filter.
    async fn restore(&self, nomad: &Nomad, stub: &NodeStub) -> Result<Option<usize>, Fault> {
        let Some(node) = nomad.node(&stub.id).await?.filter(|node| self.filter.matches(node)) else { return Ok(None) };
        // A node that is up is asked even so: the servers hear of a pin only some seconds later.
        let may_be_pinned = ROLES.iter().any(|role| node.meta.contains_key(&record_key(*role)));
        let meta = match nomad.node_meta(&node.id).await {
            Err(_) if !may_be_pinned && (!stub.is_ready() || !node.runs_proxies()) => return Ok(Some(0)),
            read => read?,
        };
        let restore = async |role| {
            let image = ImageMeta::read(&meta, role)?;
            let Some(write) = image.restoring() else { return Ok(0) };
            if self.dry_run {
                tracing::info!(node = node.name, role = role_name(role), image = image.own, "would restore");
                return Ok(0);
            }
            nomad.set_node_meta(&node.id, &write).await?;
            tracing::info!(node = node.name, role = role_name(role), image = image.own, "restored");
            Ok(1)
        };
        // A role that fails does not keep the other pinned.
        let mut counts = Vec::new();
        for role in ROLES.into_iter().filter(|role| meta.dynamic.contains_key(&record_key(*role))) {
            counts.push(restore(role).await);
        }
        counts.into_iter().sum::<Result<_, _>>().map(Some)
    }
}
