//! pillion's view of NATS: the streams, conditional writes, watches, calls and discovery.
//!
//! Nothing here retries. A call fails as soon as the connection is known to be down, and the
//! caller decides what comes next.
#![doc(hidden)]

mod args;
mod connection;
mod detour;
mod discovery;
mod error;
mod frame;
mod grants;
mod layout;
mod link;
mod rpc;
mod store;
mod watch;

pub use args::NatsArgs;
pub use connection::{Bus, inbox};
pub use discovery::{Announcement, Provider};
pub use error::{Denial, Error};
pub use grants::{Grants, USUAL_INBOX};
pub use layout::{Incarnation, Stream};
pub use link::Session;
pub use rpc::{Call, Calls};
pub use store::Stored;
pub use watch::{Consumer, Event, Watch};
