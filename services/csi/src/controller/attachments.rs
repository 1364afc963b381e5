//! Attachments that the plugin knows of and no claim explains.

use std::collections::BTreeSet;

use pillion_csi_spec::{LIST_VOLUMES_PUBLISHED_NODES, Page};
use pillion_schemas::{Fault, Reason, Warning};

use super::Controller;
use super::notices::Notice;
use crate::calls::short_hash;

const PAGE: i32 = 500;
const MAX_PAGES: usize = 1000;

/// A volume's id, and the plugin's id for a node.
pub(super) type Attachment = (String, String);

impl Controller {
    pub(super) async fn report_attachments(&self) -> Result<(), Fault> {
        let declared = self.volumes.keys().into_iter().filter_map(|key| self.volumes.live(&key).ok().flatten());
        let declared: BTreeSet<_> = declared.map(|live| live.spec.external_id).collect();
        let mut found = Vec::new();
        if !declared.is_empty() {
            for (volume, node) in
                self.unexplained_attachments().await?.iter().filter(|(volume, _)| declared.contains(volume))
            {
                let message = format!("`{volume}` is attached to `{node}`, where no claim holds it");
                found.push(Notice {
                    volume: short_hash(volume),
                    warning: Warning::new(Reason::UnexplainedAttachment, message),
                });
            }
        }
        if self.notices.post("", found) {
            self.volumes.wake_all();
        }
        Ok(())
    }

    /// None if the plugin does not list them.
    pub(super) async fn unexplained_attachments(&self) -> Result<BTreeSet<Attachment>, Fault> {
        if !self.caller.capabilities().await?.has(LIST_VOLUMES_PUBLISHED_NODES) {
            return Ok(BTreeSet::new());
        }
        // Read on both sides of the list, so that an attachment which comes or goes meanwhile is explained.
        let before = self.explained();
        let listed = self.listed().await?;
        Ok(&listed - &(&before | &self.explained()))
    }

    fn explained(&self) -> BTreeSet<Attachment> {
        let mut all = BTreeSet::new();
        for (_, holds) in self.holds.all() {
            let nodes = holds.nodes.values().filter_map(|stay| stay.machine.node_id.as_ref());
            all.extend(nodes.map(|node| (holds.volume.id.clone(), node.into())));
        }
        all
    }

    async fn listed(&self) -> Result<BTreeSet<Attachment>, Fault> {
        let (plugin, mut all, mut token) = (&self.caller.plugin, BTreeSet::new(), String::new());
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
