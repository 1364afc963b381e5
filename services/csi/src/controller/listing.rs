//! Finds attachments that the plugin lists and no claim explains.

use std::collections::BTreeSet;

use pillion_csi_spec::{LIST_VOLUMES_PUBLISHED_NODES, Page};
use pillion_schemas::{Fault, Reason, Warning};

use super::Controller;
use super::warnings::VolumeWarning;
use crate::paths::short_hash;

const PAGE: i32 = 500;
const MAX_PAGES: usize = 1000;

/// The plugin lists an attachment as a volume's id and its own id for a node.
pub(super) type ListedAttachment = (String, String);

impl Controller {
    pub(super) async fn report_attachments(&self) -> Result<(), Fault> {
        let declared = self.volumes.keys().into_iter().filter_map(|key| self.volumes.live(&key).ok().flatten());
        let declared: BTreeSet<_> = declared.map(|live| live.spec.external_id).collect();
        let listed = if declared.is_empty() { BTreeSet::new() } else { self.unexplained_attachments().await? };
        let found = listed.iter().filter(|(volume, _)| declared.contains(volume)).map(|(volume, node)| {
            let message = format!("`{volume}` is attached to `{node}`, where no claim holds it");
            VolumeWarning { volume: short_hash(volume), warning: Warning::new(Reason::UnexplainedAttachment, message) }
        });
        self.post_warnings("", found.collect());
        Ok(())
    }

    /// There are none if the plugin does not list attachments.
    pub(super) async fn unexplained_attachments(&self) -> Result<BTreeSet<ListedAttachment>, Fault> {
        if !self.client.capabilities().await?.has(LIST_VOLUMES_PUBLISHED_NODES) {
            return Ok(BTreeSet::new());
        }
        // The records are read on both sides of the list, so that an attachment which comes or goes is explained.
        let before = self.explained();
        let listed = self.listed().await?;
        Ok(&listed - &(&before | &self.explained()))
    }

    fn explained(&self) -> BTreeSet<ListedAttachment> {
        let mut all = BTreeSet::new();
        for (_, record) in self.store.all() {
            let nodes = record.nodes.values().filter_map(|attachment| attachment.machine.node_id.as_ref());
            all.extend(nodes.map(|node| (record.volume.id.clone(), node.into())));
        }
        all
    }

    async fn listed(&self) -> Result<BTreeSet<ListedAttachment>, Fault> {
        let (plugin, mut all, mut token) = (&self.client.plugin, BTreeSet::new(), String::new());
        for _ in 0..MAX_PAGES {
            let page = Page { max_entries: PAGE, starting_token: token };
            let page = plugin.ask("ListVolumes", plugin.controller().list_volumes(page)).await?;
            for (volume, status) in page.entries.into_iter().filter_map(|entry| entry.volume.zip(entry.status)) {
                let nodes = status.published_node_ids.into_iter().filter(|node| !node.is_empty());
                all.extend(nodes.map(|node| (volume.volume_id.clone(), node)));
            }
            token = page.next_token;
            if token.is_empty() {
                break;
            }
        }
        Ok(all)
    }
}
