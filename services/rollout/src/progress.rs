//! What is stored of a rollout beside its spec. How far a change has come is not: the children show that.

use std::collections::{BTreeMap, BTreeSet};

use pillion_schemas::kinds::rollout::{RolloutSpec, Template};
use pillion_schemas::{Fault, Segment, Stamp};
use serde::{Deserialize, Serialize};

/// The part of a spec that says what is on which nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) nodes: BTreeMap<String, String>,
    pub(crate) template: Template,
}

impl From<&RolloutSpec> for Version {
    fn from(spec: &RolloutSpec) -> Self {
        Self { nodes: spec.nodes.clone(), template: spec.template.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// The rest is about this message of the rollout.
    pub(crate) stamp: Stamp,
    /// This is the way back: the last version that became ready on every node that could take it.
    pub(crate) good: Option<Version>,
    /// These nodes fell silent when they were sent the change, and it was taken back from them.
    pub(crate) passed_over: BTreeSet<Segment>,
    /// The change is reverted because of this.
    pub(crate) failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) node: Segment,
    pub(crate) fault: Fault,
    /// No child had a later generation at the time.
    pub(crate) generation: u64,
}
