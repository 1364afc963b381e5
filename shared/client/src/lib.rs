//! The one place that publishes desired messages, reads statuses and judges them. The `pillion` command, the monitor,
//! the Nomad bridge and the workload runner all go through a [`Client`].
//!
//! Start at `stored`, which decides whether a status is about a message. `liveness` asks whether a running service
//! vouches for it, `stuck` combines the two, and `wait` follows new messages until they settle. `operations` holds
//! the rules of each command that changes something, and `overview` sums the fleet up.
#![doc(hidden)]

mod client;
pub mod files;
mod fleet;
mod history;
mod liveness;
mod message;
pub mod operations;
pub mod overview;
mod selection;
mod stored;
mod stuck;
pub mod text;
mod wait;
mod watch;

pub use client::{Client, Notice};
pub use fleet::Fleet;
pub use history::History;
pub use liveness::{Liveness, PING_TIMEOUT};
pub use message::{Message, body_of};
pub use selection::{LabelSelector, Selection, kind};
pub use stored::{Outcome, StoredMessage, StoredResource, StoredStatus, WITHDRAWN, holders};
pub use stuck::{Stuck, grant_survey};
pub use wait::DEFAULT_TIMEOUT;
