//! A client for the parts of Nomad's HTTP API that pillion uses. Its one write is a node's dynamic meta.
//!
//! Every failure comes back as a [`pillion_schemas::Fault`] that names its cause and its fix.
//! Nothing here retries.
#![doc(hidden)]

mod allocations;
mod client;
mod diagnosis;
mod jobs;
mod nodes;
mod settings;
mod volumes;

pub use allocations::{Allocation, TaskState};
pub use client::{Nomad, Permission, Regions};
pub use jobs::{Constraint, Group, Job, JobStub, Task};
pub use nodes::{AgentSettings, Node, NodeMeta, NodeStub, image_key, image_unset};
pub use settings::NomadArgs;
pub use volumes::Volume;

/// Go writes an empty list or map as null.
fn or_default<'de, D: serde::Deserializer<'de>, T: Default + serde::Deserialize<'de>>(
    reader: D,
) -> Result<T, D::Error> {
    <Option<T> as serde::Deserialize>::deserialize(reader).map(Option::unwrap_or_default)
}
