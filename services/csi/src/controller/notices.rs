//! What the sweep has found and left alone: in the log, in a metric, and in volumes' warnings.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::{Reason, Segment, Warning};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::calls::short_hash;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Notice {
    /// The [hash](short_hash) of the id of the volume that it is about, or else anything.
    pub(super) volume: String,
    pub(super) warning: Warning,
}

/// By the node that gave rise to them, or for the plugin's own list, by nothing.
type Board = BTreeMap<String, Vec<Notice>>;

/// One board for each plugin, since a metric can be described only once.
#[derive(Clone, Debug, Default)]
pub(crate) struct Boards(Arc<Mutex<BTreeMap<Segment, Board>>>);

pub(super) struct Notices {
    pub(super) boards: Boards,
    pub(super) plugin: Segment,
}

impl Notices {
    /// Replaces those from `source`. Returns whether that is news.
    pub(super) fn post(&self, source: &str, notices: Vec<Notice>) -> bool {
        let mut boards = self.boards.0.lock();
        let board = boards.entry(self.plugin.clone()).or_default();
        let known = board.remove(source).unwrap_or_default();
        for Notice { warning, .. } in notices.iter().filter(|notice| !known.contains(notice)) {
            tracing::warn!(reason = %warning.reason, "{}", warning.message);
        }
        let is_news = notices != known;
        // Every volume's pass reads the whole board, so a node with nothing to say takes no room on it.
        if !notices.is_empty() {
            board.insert(source.into(), notices);
        }
        is_news
    }

    pub(super) fn clear(&self) {
        self.boards.0.lock().insert(self.plugin.clone(), Board::new());
    }

    pub(super) fn about(&self, volume_id: &str) -> Vec<Warning> {
        let (boards, hash) = (self.boards.0.lock(), LazyCell::new(|| short_hash(volume_id)));
        let all = boards.get(&self.plugin).into_iter().flat_map(Board::values).flatten();
        all.filter(|notice| notice.volume == *hash).map(|notice| notice.warning.clone()).collect()
    }
}

impl Collector for Boards {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let help = "Mounts and attachments that no claim explains";
        let mut family = encoder.encode_descriptor("csi_unexplained", help, None, MetricType::Gauge)?;
        for (plugin, board) in self.0.lock().iter() {
            let is_attachment = |notice: &&Notice| notice.warning.reason == Reason::UnexplainedAttachment.into();
            let (attachments, mounts): (Vec<_>, Vec<_>) = board.values().flatten().partition(is_attachment);
            for (what, count) in [("attachment", attachments.len()), ("mount", mounts.len())] {
                family.encode_family(&[("plugin", plugin.as_str()), ("what", what)])?.encode_gauge(&(count as i64))?;
            }
        }
        Ok(())
    }
}
