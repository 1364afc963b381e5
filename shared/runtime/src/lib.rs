//! The runtime behind every pillion service.
//!
//! A service implements [`Reconciler`] for its kind, adds it to a [`Manager`], and hands its `main` to [`run`]. The
//! runtime reads the bus, stores what it accepts, schedules passes, backs off, writes statuses, holds the lease and
//! recovers from a loss of NATS.
//!
//! To write a service, read `reconciler.rs`. To see what is done with it, read `engine/pass.rs`. `tests/in_process`
//! runs all of it on a fake bus and a paused clock.
#![doc(hidden)]

mod args;
mod engine;
mod environment;
mod health;
mod http;
mod leadership;
mod lease;
mod manager;
mod metrics;
mod names;
mod permissions;
mod queue;
mod reconciler;
mod run;
mod runtime;
mod store;

pub use args::{NodeArgs, ServiceArgs, parse_program};
pub use engine::{Live, Resources, WatchEvent, outdated_goal};
pub use environment::{Clock, Environment, Random};
pub use http::{Probes, serve_probes};
pub use manager::{Manager, Selector};
pub use permissions::{MONITOR, Permissions, ROLLOUT};
pub use queue::{Waiters, Waker};
pub use reconciler::{Goal, Plan, Reconciler, Want};
pub use run::run;
pub use runtime::Runtime;
pub use store::Store;
