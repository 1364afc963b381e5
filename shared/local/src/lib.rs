//! Real servers on this machine's loopback, for `pillion dev` and the tests.
#![doc(hidden)]

mod port;
mod process;
pub mod provision;
mod scratch;
mod servers;

pub use port::Port;
pub use process::{Process, Signal, command};
pub use scratch::Scratch;
pub use servers::{ConsulAgent, NatsServer};
