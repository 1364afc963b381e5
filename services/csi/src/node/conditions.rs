//! Asks the plugin for the condition of each volume that is published on the node. Surveys carry the answers.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use pillion_csi_spec::{Inspect, node_can};
use pillion_schemas::Fault;
use pillion_schemas::text::{LINE_LIMIT, one_line};

use super::executor::NodeExecutor;
use crate::machine::{AttachmentView, Layer, Progress};
use crate::paths::short_hash;

/// This many conditions fit into a survey.
const MAX_CONDITIONS: usize = 500;

impl NodeExecutor {
    pub(super) async fn watch_conditions(&self, period: Duration) -> Infallible {
        loop {
            tokio::time::sleep(period).await;
            match self.conditions().await {
                Ok(abnormal) => *self.abnormal.lock() = abnormal,
                Err(fault) => tracing::warn!(%fault, "cannot ask for the volumes' conditions"),
            }
        }
    }

    async fn conditions(&self) -> Result<BTreeMap<String, String>, Fault> {
        let mut held = self.records_after("").filter_map(|(name, record)| Some((name, record.view?))).peekable();
        let mut abnormal = BTreeMap::new();
        if held.peek().is_none() || !self.mounter.capabilities().await?.has(node_can::VOLUME_CONDITION) {
            return Ok(abnormal);
        }
        for (name, view) in held {
            let words = self.condition_of(&view).await.unwrap_or_else(|fault| Some(fault.message().into()));
            // A volume that is just being taken down may well look bad.
            if let Some(words) = words.filter(|_| !self.is_at_work_on(&name) && abnormal.len() < MAX_CONDITIONS) {
                abnormal.insert(short_hash(&view.volume.id), one_line(&words, LINE_LIMIT));
            }
        }
        Ok(abnormal)
    }

    async fn condition_of(&self, view: &AttachmentView) -> Result<Option<String>, Fault> {
        let (mounter, plugin) = (&self.mounter, &self.mounter.plugin);
        let published = view.paths().find(|(layer, _, progress)| (*layer, *progress) == (Layer::Publish, Progress::Up));
        let Some((_, target, _)) = published else { return Ok(None) };
        plugin.secrets.recall(&view.volume).await;
        let request = Inspect {
            volume_id: view.volume.id.clone(),
            volume_path: mounter.plugins_path(target),
            staging_target_path: mounter.plugins_staging_path(view),
        };
        let stats = plugin.ask("NodeGetVolumeStats", plugin.node().node_get_volume_stats(request)).await?;
        Ok(stats
            .volume_condition
            .filter(|condition| condition.abnormal)
            .map(|condition| plugin.secrets.hide(&condition.message)))
    }
}
