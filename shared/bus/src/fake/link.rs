//! What can go wrong between a client and the fake server.

use std::time::Duration;

use tokio::time::Instant;

use super::Backup;

/// The default has no fault, and takes no time.
#[derive(Clone, Default)]
pub struct Link {
    /// A call takes this long in each direction.
    pub latency: Duration,
    /// The client is frozen, or waits for the network: nothing goes in or out before this instant.
    pub held_until: Option<Instant>,
    /// The server has dropped the client, which does not know that yet.
    pub is_half_open: bool,
    /// This many writes land, and yet end in a timeout.
    pub lost_answers: u32,
    /// This many writes end in a timeout, and land a while after that.
    pub late_writes: u32,
    /// Reads are answered by a replica that has only this.
    pub stale: Option<Backup>,
}
