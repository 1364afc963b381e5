//! Runs real servers on this machine's loopback, for `pillion dev` and the tests.
//!
//! Start at [`NatsServer`] and [`ConsulAgent`]. [`provision`] finds or unpacks their programs.
#![doc(hidden)]

pub mod dev;
pub mod dev_workloads;
mod port;
mod process;
pub mod provision;
mod scratch;
mod servers;
mod xds_translator;

pub use port::Port;
pub use process::{Process, Signal, command};
pub use scratch::Scratch;
pub use servers::{ConsulAgent, NatsServer};
pub use xds_translator::XdsTranslator;
