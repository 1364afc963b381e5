//! pillion's view of NATS: the streams, conditional writes, watches, calls and discovery.
//!
//! Nothing here retries. A call fails as soon as the connection is known to be down, and the
//! caller decides what comes next.
#![doc(hidden)]

mod connection;
mod detour;
mod discovery;
mod error;
mod layout;
mod rpc;
mod store;
mod watch;

pub use connection::{Bus, NatsArgs, Session};
pub use discovery::{Announcement, Provider};
pub use error::Error;
pub use layout::{Incarnation, Stream};
pub use rpc::{Call, Calls};
pub use store::Stored;
pub use watch::{Event, Watch};
