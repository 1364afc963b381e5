//! pillion's view of NATS: the streams, conditional writes, watches, calls and discovery.
//!
//! Start at [`Transport`], which lists all that pillion needs of a bus. `nats` implements it, and `fake` does so in
//! memory for tests. Programs hold a [`Bus`].
//!
//! Nothing here retries. A call fails as soon as the connection is known to be down, and the caller decides what comes
//! next.
#![doc(hidden)]

mod account;
mod args;
mod bus;
mod domain;
mod error;
#[cfg(feature = "fake")]
pub mod fake;
mod grants;
mod nats;
mod provider;
mod rpc;
mod session;
mod stream;
mod transport;

pub use account::Account;
pub use args::NatsArgs;
pub use bus::{Bus, inbox};
pub use error::{Denial, Error};
pub use grants::{Grants, USUAL_INBOX};
pub use provider::Provider;
pub use rpc::{Call, Calls, PROBE};
pub use session::Session;
pub use stream::{Incarnation, Stored, Stream};
pub use transport::{Announcement, Consumer, Event, Transport, Watch, Write};

/// These parsers are public only for `fuzz/`.
pub mod fuzzing {
    pub use crate::nats::frame::Frame;
    pub use crate::nats::watch::Position;
}
