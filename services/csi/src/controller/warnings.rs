//! Reports what the sweep has found and left alone: in the log, in a metric, and in volumes' warnings.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::{Reason, Segment, Warning};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use super::Controller;
use crate::paths::{belongs_to_volume, short_hash};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct VolumeWarning {
    /// This is the [hash](short_hash) of the volume's id, or the path of a mount, which may tell the volume.
    pub(super) volume: String,
    pub(super) warning: Warning,
}

/// The source is the node that gave rise to the warnings, or is empty for the plugin's own list.
type BySource = BTreeMap<String, Vec<VolumeWarning>>;

/// All plugins share one collector, since a metric can be described only once.
#[derive(Clone, Debug, Default)]
pub(crate) struct WarningCollector(Arc<Mutex<BTreeMap<Segment, BySource>>>);

impl Controller {
    /// Replaces the warnings from `source`, and wakes the volumes if that changes them.
    pub(super) fn post_warnings(&self, source: &str, warnings: Vec<VolumeWarning>) {
        let mut plugins = self.warnings.0.lock();
        let by_source = plugins.entry(self.plugin.clone()).or_default();
        let known = by_source.remove(source).unwrap_or_default();
        for VolumeWarning { warning, .. } in warnings.iter().filter(|found| !known.contains(found)) {
            tracing::warn!(reason = %warning.reason, "{}", warning.message);
        }
        if warnings != known {
            self.volumes.wake_all();
        }
        // Every volume's pass reads all sources, so a node with nothing to say is left out.
        if !warnings.is_empty() {
            by_source.insert(source.into(), warnings);
        }
    }

    pub(super) fn clear_warnings(&self) {
        self.warnings.0.lock().insert(self.plugin.clone(), BySource::new());
    }

    pub(super) fn warnings_about(&self, volume_id: &str) -> Vec<Warning> {
        let (plugins, hash) = (self.warnings.0.lock(), LazyCell::new(|| short_hash(volume_id)));
        let all = plugins.get(&self.plugin).into_iter().flat_map(BySource::values).flatten();
        let is_about =
            |place: &String| if place.starts_with('/') { belongs_to_volume(volume_id, place) } else { *place == *hash };
        all.filter(|found| is_about(&found.volume)).map(|found| found.warning.clone()).collect()
    }
}

impl Collector for WarningCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let help = "Mounts and attachments that no claim explains";
        let mut family = encoder.encode_descriptor("csi_unexplained", help, None, MetricType::Gauge)?;
        for (plugin, by_source) in self.0.lock().iter() {
            for (what, reason) in [("attachment", Reason::UnexplainedAttachment), ("mount", Reason::UnexplainedMount)] {
                let count = by_source.values().flatten().filter(|found| found.warning.reason == reason.into()).count();
                family.encode_family(&[("plugin", plugin.as_str()), ("what", what)])?.encode_gauge(&(count as i64))?;
            }
        }
        Ok(())
    }
}
