//! Reads the plugin's list of volumes, for attachments that no claim explains and for volumes in a bad condition.

use std::collections::BTreeSet;

use pillion_csi_spec::controller_can::{GET_VOLUME, LIST_VOLUMES, LIST_VOLUMES_PUBLISHED_NODES, VOLUME_CONDITION};
use pillion_csi_spec::{Page, VolumeStatus};
use pillion_schemas::{Fault, Reason, Warning};

use super::Controller;
use super::warnings::VolumeWarning;
use crate::paths::short_hash;

const PAGE: i32 = 500;
const MAX_PAGES: usize = 1000;

/// The plugin lists an attachment as a volume's id and its own id for a node.
pub(super) type ListedAttachment = (String, String);

impl Controller {
    pub(super) async fn report_on_storage(&self) -> Result<(), Fault> {
        let declared = self.volumes.keys().into_iter().filter_map(|key| self.declared(key.name.as_str()).ok()?);
        let mut ids = BTreeSet::new();
        for volume in declared {
            self.client.plugin.secrets.recall(&volume).await;
            ids.insert(volume.id);
        }
        if ids.is_empty() {
            self.post_warnings("", Vec::new());
            return Ok(());
        }
        let listed = self.unexplained_attachments().await?;
        let found = listed.iter().filter(|(volume, _)| ids.contains(volume)).map(|(volume, node)| {
            let message = format!("`{volume}` is attached to `{node}`, where no claim holds it");
            VolumeWarning { volume: short_hash(volume), warning: Warning::new(Reason::UnexplainedAttachment, message) }
        });
        self.post_warnings("", found.chain(self.conditions(&ids).await?).collect());
        Ok(())
    }

    async fn conditions(&self, declared: &BTreeSet<String>) -> Result<Vec<VolumeWarning>, Fault> {
        let (can, mut found) = (self.client.announced().await?.controller, Vec::new());
        let mut note = |id: &str, status: VolumeStatus| {
            if let Some(condition) = status.volume_condition.filter(|it| it.abnormal && declared.contains(id)) {
                let warning = Warning::new(Reason::VolumeAbnormal, self.client.plugin.secrets.hide(&condition.message));
                found.push(VolumeWarning { volume: short_hash(id), warning });
            }
        };
        if can.has(VOLUME_CONDITION) && can.has(LIST_VOLUMES) {
            self.list(note).await?;
        } else if can.has(VOLUME_CONDITION) && can.has(GET_VOLUME) {
            for id in declared {
                // A volume that is missing is found by its own pass.
                let status = self.client.look_up(id).await.ok().and_then(|entry| entry.status);
                note(id, status.unwrap_or_default());
            }
        }
        Ok(found)
    }

    /// There are none if the plugin does not list attachments.
    pub(super) async fn unexplained_attachments(&self) -> Result<BTreeSet<ListedAttachment>, Fault> {
        if !self.client.announced().await?.controller.has(LIST_VOLUMES_PUBLISHED_NODES) {
            return Ok(BTreeSet::new());
        }
        // The records are read on both sides of the list, so that an attachment which comes or goes is explained.
        let (before, mut listed) = (self.explained(), BTreeSet::new());
        self.list(|id, status| {
            let nodes = status.published_node_ids.into_iter().filter(|node| !node.is_empty());
            listed.extend(nodes.map(|node| (id.to_owned(), node)));
        })
        .await?;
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

    async fn list(&self, mut visit: impl FnMut(&str, VolumeStatus)) -> Result<(), Fault> {
        let (plugin, mut token) = (&self.client.plugin, String::new());
        for _ in 0..MAX_PAGES {
            let page = Page { max_entries: PAGE, starting_token: token };
            let page = plugin.ask("ListVolumes", plugin.controller().list_volumes(page)).await?;
            for (volume, status) in page.entries.into_iter().filter_map(|entry| entry.volume.zip(entry.status)) {
                visit(&volume.volume_id, status);
            }
            token = page.next_token;
            if token.is_empty() {
                break;
            }
        }
        Ok(())
    }
}
