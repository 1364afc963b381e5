//! The runtime behind every pillion service.
//!
//! A service implements [`Reconciler`] for its kind, adds it to a [`Manager`], and hands its `main`
//! to [`run`]. The runtime reads the bus, stores what it accepts, schedules passes, backs off,
//! writes statuses, holds the lease and recovers from a loss of NATS.
#![doc(hidden)]

mod args;
mod engine;
mod http;
mod manager;
mod metrics;
mod names;
mod permissions;
mod reconciler;
mod run;
mod runtime;
mod store;
mod waiters;

pub use args::{NodeArgs, ServiceArgs};
pub use engine::{Live, Resources};
use manager::Tenure;
pub use manager::{Manager, Selector};
pub use permissions::{MONITOR, Permissions};
pub use reconciler::{Goal, Plan, Reconciler, Want};
pub use run::run;
pub use runtime::Runtime;
pub use store::Store;
pub use waiters::{Waiters, Waker};
