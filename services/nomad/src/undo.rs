//! `undo`: gives nodes their own images back.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use futures::{FutureExt, StreamExt};
use pillion_nomad_api::{Node, NodeMeta, NodeStub, Nomad, NomadArgs};
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::Role;
use pillion_sys::{LogArgs, UsageError};

use crate::filter::NodeFilter;
use crate::images::role_name;
use crate::meta::{ImageMeta, record_key};
use crate::{CONCURRENCY, ROLES, until_shown};

/// A bridge looks at a node this soon after the servers have heard of a change there. Undo needs no NATS, so only a
/// new pin can tell it of one.
const BRIDGE_REACTS_WITHIN: Duration = Duration::from_secs(5);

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
        let nomad = &Nomad::new(&self.nomad).map_err(UsageError)?;
        let (stubs, _) = nomad.nodes(0).await.map_err(|fault| anyhow!("{fault}. {}", fault.hint()))?;
        let (mut nodes, mut failed) = (Vec::new(), 0);
        let mut count_failure = |name: &str, fault: Fault| {
            tracing::error!(node = name, hint = fault.hint(), "{fault}");
            failed += 1;
        };
        for (stub, read) in each(&stubs, |stub| self.pinned_roles(nomad, stub)).await {
            read.map_or_else(|fault| count_failure(&stub.name, fault), |node| nodes.extend(node));
        }
        let pinned = Vec::from_iter(nodes.iter().flat_map(|(node, roles)| roles.iter().map(move |role| (node, *role))));
        // The first node goes alone, so that a bridge which still runs is noticed before the others are touched.
        let first = pinned.iter().take_while(|(node, _)| node.id == pinned[0].0.id).count();
        let mut images = 0;
        for batch in [&pinned[..first], &pinned[first..]] {
            let mut restored = Vec::new();
            for ((node, role), outcome) in each(batch, |(node, role)| self.restore(nomad, node, *role)).await {
                match outcome {
                    Ok(image) => restored.extend(image.map(|image| (*node, *role, image))),
                    Err(fault) => count_failure(&node.name, fault),
                }
            }
            images += restored.len();
            if !restored.is_empty() {
                each(&restored, |(node, role, image)| until_shown(nomad, &node.id, *role, image)).await;
                tokio::time::sleep(BRIDGE_REACTS_WITHIN).await;
            }
            for ((node, role, image), meta) in each(&restored, |(node, ..)| nomad.node_meta(&node.id)).await {
                let is_pinned =
                    meta.and_then(|meta| ImageMeta::read(&meta, *role)).is_ok_and(|now| now.effective != *image);
                ensure!(
                    !is_pinned,
                    "`pillion-nomad --pin` is running, and has pinned {} again; stop it first",
                    node.name
                );
            }
        }
        tracing::info!(nodes = nodes.len(), images, "given back");
        ensure!(
            failed == 0,
            "{failed} of the nodes or their images could not be restored; run it again once that is mended"
        );
        ensure!(!nodes.is_empty() || stubs.is_empty(), "no node matches --only");
        Ok(())
    }

    /// Returns the node and the roles that may have something to give back, if it matches the filter.
    async fn pinned_roles(&self, nomad: &Nomad, stub: &NodeStub) -> Result<Option<(Node, Vec<Role>)>, Fault> {
        let Some(node) = nomad.node(&stub.id).await?.filter(|node| self.filter.matches(node)) else { return Ok(None) };
        // A node that is up is asked even so: the servers hear of a pin only some seconds later.
        let may_be_pinned = ROLES.iter().any(|role| node.meta.contains_key(&record_key(*role)));
        let meta = match nomad.node_meta(&node.id).await {
            Err(_) if !may_be_pinned && (!stub.is_ready() || !node.runs_proxies()) => NodeMeta::default(),
            read => read?,
        };
        let is_pinned = |role: &Role| {
            meta.dynamic.contains_key(&record_key(*role))
                && !ImageMeta::read(&meta, *role).is_ok_and(|image| image.restoring().is_none())
        };
        Ok(Some((node, ROLES.into_iter().filter(is_pinned).collect())))
    }

    /// Returns the image that it has given back, if any.
    async fn restore(&self, nomad: &Nomad, node: &Node, role: Role) -> Result<Option<String>, Fault> {
        let image = ImageMeta::read(&nomad.node_meta(&node.id).await?, role)?;
        let Some(write) = image.restoring() else { return Ok(None) };
        if self.dry_run {
            tracing::info!(node = node.name, role = role_name(role), image = image.own, "would restore");
            return Ok(None);
        }
        nomad.set_node_meta(&node.id, &write).await?;
        tracing::info!(node = node.name, role = role_name(role), image = image.own, "restored");
        Ok(Some(image.own))
    }
}

async fn each<'a, T, F: Future>(items: &'a [T], work: impl Fn(&'a T) -> F) -> Vec<(&'a T, F::Output)> {
    let all = futures::stream::iter(items).map(|item| work(item).map(move |outcome| (item, outcome)));
    all.buffered(CONCURRENCY).collect().await
}
