//! A client for the parts of Nomad's HTTP API that pillion uses. It writes a node's dynamic meta, and starts a stopped job.
//!
//! Start at [`Nomad`] in `client`; most other modules add the methods for one group of endpoints.
//!
//! Every failure comes back as a [`pillion_schemas::Fault`] that names its cause and its fix.
//! Nothing here retries.
#![doc(hidden)]

mod allocations;
mod client;
mod diagnosis;
mod evaluations;
mod jobs;
mod nodes;
mod permission;
mod settings;
mod token;
mod volumes;

pub use allocations::{Allocation, Event, TaskState};
pub use client::Nomad;
pub use evaluations::PlacementFailure;
pub use jobs::{Constraint, Group, Job, JobStub, PluginRole, Service, Task};
pub use nodes::{AgentSettings, Node, NodeMeta, NodeStub, image_key, image_unset};
pub use permission::Permission;
pub use settings::NomadArgs;
pub use volumes::Volume;
