//! `rollout`: one resource on every node that matches, changed a few nodes at a time.

mod batch;
mod template;

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use batch::Batch;
pub use template::{Renderer, Template};

use super::node::{Node, check_meta};
use super::workload::{Span, Workload};
use super::{AnyKind, Kind, is_default};
use crate::{Invalid, Key, Labels};

/// This label names the rollout that has made a resource, as `<scope>.<name>`.
pub const MADE_BY: &str = "pillion-rollout";

pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(300);

pub struct Rollout;

impl Kind for Rollout {
    const NAME: &'static str = "rollout";
    const SUMMARY: &'static str =
        "One resource on every node whose meta matches. A change goes to one node, then in batches.";
    const SCOPE: &'static str = "group";
    const SERVED_BY: &'static str = "pillion serve rollout";

    type Spec = RolloutSpec;
    type Result = RolloutResult;

    fn check(_: &Key, spec: &RolloutSpec) -> Result<(), Invalid> {
        check_meta(&spec.nodes).map_err(|e| e.within("nodes"))?;
        Invalid::unless(spec.nodes.values().all(|value| !value.is_empty()), || {
            "no node's meta has an empty value; `{}` selects every node".into()
        })
        .map_err(|e| e.within("nodes"))?;
        Invalid::unless(spec.deadline() >= Duration::from_secs(1), || "it must be at least 1s".into())
            .map_err(|e| e.within("deadline"))?;
        spec.template.check(&spec.nodes).map_err(|e| e.within("template"))
    }
}

/// Says whether a rollout may keep resources of this kind.
pub fn can_roll_out(kind: &AnyKind) -> bool {
    kind.scope == Node::SCOPE && kind.name != Node::NAME
}

/// Names the rollout that has made the resource with these labels.
pub fn owner_in(labels: &Labels) -> Option<Key> {
    format!("{}.{}", Rollout::NAME, labels.get(MADE_BY)?).parse().ok()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutSpec {
    /// The node meta that must all match. `{}` is every node.
    pub nodes: BTreeMap<String, String>,
    /// The `kind`, `name` and `spec` of each node's resource. In the spec, `${node.name}` and `${node.meta.KEY}` are filled in.
    pub template: Template,
    /// How many nodes change at once after the first: a count, or a share of the nodes. By default, `25%`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub batch: Batch,
    /// How long a node may take to become ready. By default, `5m`.
    #[serde(default, skip_serializing_if = "is_default")]
    deadline: Option<Span>,
    /// How long a node must stay ready with a change before it counts. By default `10s` for a workload, whose task may crash, and else `0s`.
    #[serde(default, skip_serializing_if = "is_default")]
    min_ready: Option<Span>,
    /// What happens when a change fails on a node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: OnFailure,
}

impl RolloutSpec {
    pub fn deadline(&self) -> Duration {
        self.deadline.as_ref().map_or(DEFAULT_DEADLINE, |span| span.0)
    }

    pub fn min_ready(&self) -> Duration {
        let usual = Duration::from_secs(if self.template.kind.as_str() == Workload::NAME { 10 } else { 0 });
        self.min_ready.as_ref().map_or(usual, |span| span.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    #[default]
    Revert,
    Halt,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutResult {
    /// How many nodes match.
    pub nodes: usize,
    /// How many of them have been sent the template as it is now.
    pub updated: usize,
    /// How many are `ready` with it. A node that is silent or draining is not among them.
    pub ready: usize,
    /// How many have failed, or cannot take the template.
    pub failed: usize,
}
