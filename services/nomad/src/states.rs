//! Each node's state, which is logged when it changes and counted for Prometheus.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::Reason;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::plan::PinState;

pub(crate) struct NodeState {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) role: &'static str,
    pub(crate) state: PinState,
}

/// The key is a node's id and a role.
type States = BTreeMap<(String, &'static str), PinState>;

#[derive(Clone, Debug, Default)]
pub(crate) struct PinStates(Arc<Mutex<States>>);

impl PinState {
    const LABELS: [&str; 5] = ["pinned", "unpinned", "fixed", "waiting", "failed"];

    fn label(&self) -> &'static str {
        match self {
            Self::Pinned(_) => "pinned",
            Self::Unpinned(_) => "unpinned",
            Self::Fixed(_) => "fixed",
            Self::Waiting => "waiting",
            Self::Failed(_) => "failed",
        }
    }
}

impl PinStates {
    pub(crate) fn update(&self, states: Vec<NodeState>) {
        let mut all = self.0.lock();
        let before = std::mem::take(&mut *all);
        for NodeState { id, name: node, role, state } in states {
            let key = (id, role);
            match &state {
                same if before.get(&key) == Some(same) => {}
                PinState::Pinned(image) => tracing::info!(node, role, image, "pinned"),
                PinState::Unpinned(image) => tracing::info!(node, role, image, "would pin"),
                PinState::Fixed(image) => tracing::info!(node, role, image, "left as it is: it names its version"),
                PinState::Waiting => tracing::info!(node, role, "waiting for `pillion serve resolver`"),
                PinState::Failed(fault) => tracing::warn!(node, role, hint = fault.hint(), "{fault}"),
            }
            all.insert(key, state);
        }
    }

    /// A token that is too weak is the service's trouble, not one node's.
    pub(crate) fn denial(&self) -> Option<String> {
        self.0.lock().values().find_map(|state| match state {
            PinState::Failed(fault) if fault.reason == Reason::NomadDenied => {
                Some(format!("{fault}. {}", fault.hint()))
            }
            _ => None,
        })
    }

    /// Returns a guard that empties the states when it is dropped, so that a replica that has lost the lease counts nothing.
    pub(crate) fn while_active(&self) -> impl Sized + use<> {
        struct Active(PinStates);
        impl Drop for Active {
            fn drop(&mut self) {
                self.0.0.lock().clear();
            }
        }
        Active(self.clone())
    }
}

impl Collector for PinStates {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let all = self.0.lock();
        let help = "Sidecar and gateway images of Nomad's nodes";
        let mut family = out.encode_descriptor("nomad_images", help, None, MetricType::Gauge)?;
        PinState::LABELS.into_iter().try_for_each(|label| {
            let count = all.values().filter(|state| state.label() == label).count();
            ConstGauge::new(count as u64).encode(family.encode_family(&[("state", label)])?)
        })
    }
}
