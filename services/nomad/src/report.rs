//! How each node stands: logged when it changes, and counted for Prometheus.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::Reason;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::plan::Standing;

pub(crate) struct Row {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) role: &'static str,
    pub(crate) standing: Standing,
}

/// By node id and role.
type Standings = BTreeMap<(String, &'static str), Standing>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Report(Arc<Mutex<Standings>>);

impl Standing {
    const WORDS: [&str; 5] = ["pinned", "unpinned", "fixed", "waiting", "failed"];

    fn word(&self) -> &'static str {
        match self {
            Self::Pinned(_) => "pinned",
            Self::Unpinned(_) => "unpinned",
            Self::Fixed(_) => "fixed",
            Self::Waiting => "waiting",
            Self::Failed(_) => "failed",
        }
    }
}

impl Report {
    pub(crate) fn update(&self, rows: Vec<Row>) {
        let mut all = self.0.lock();
        let before = std::mem::take(&mut *all);
        for Row { id, name: node, role, standing } in rows {
            let key = (id, role);
            match &standing {
                same if before.get(&key) == Some(same) => {}
                Standing::Pinned(image) => tracing::info!(node, role, image, "pinned"),
                Standing::Unpinned(image) => tracing::info!(node, role, image, "would pin"),
                Standing::Fixed(image) => tracing::info!(node, role, image, "left as it is: it names its version"),
                Standing::Waiting => tracing::info!(node, role, "waiting for `pillion serve resolver`"),
                Standing::Failed(fault) => tracing::warn!(node, role, hint = fault.hint(), "{fault}"),
            }
            all.insert(key, standing);
        }
    }

    /// A token that is too weak is the service's trouble, not one node's.
    pub(crate) fn denial(&self) -> Option<String> {
        self.0.lock().values().find_map(|standing| match standing {
            Standing::Failed(fault) if fault.reason == Reason::NomadDenied => {
                Some(format!("{fault}. {}", fault.hint()))
            }
            _ => None,
        })
    }

    /// Empties the report when dropped, so that a replica that has lost the lease counts nothing.
    pub(crate) fn while_active(&self) -> impl Sized + use<> {
        struct Active(Report);
        impl Drop for Active {
            fn drop(&mut self) {
                self.0.0.lock().clear();
            }
        }
        Active(self.clone())
    }
}

impl Collector for Report {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let all = self.0.lock();
        let mut family = out.encode_descriptor(
            "nomad_images",
            "Sidecar and gateway images of Nomad's nodes",
            None,
            MetricType::Gauge,
        )?;
        Standing::WORDS.into_iter().try_for_each(|word| {
            let count = all.values().filter(|standing| standing.word() == word).count();
            ConstGauge::new(count as u64).encode(family.encode_family(&[("state", word)])?)
        })
    }
}
