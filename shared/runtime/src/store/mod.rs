//! Where a service keeps things: an in-memory table over a bucket or a directory.

mod bucket;
mod directory;
mod format;
mod rows;
mod table;
mod typed;

use pillion_schemas::{Fault, Reason};

pub(crate) use bucket::Bucket;
pub(crate) use directory::StateDir;
pub(crate) use format::{decode, encode};
pub(crate) use table::{Backend, Table};
pub use typed::Store;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("{0}")]
    Bus(#[from] pillion_bus::Error),
    #[error("{0}")]
    Disk(#[from] std::io::Error),
    /// The table has caught up with the store; whatever was planned from the old row is void.
    #[error("it changed meanwhile")]
    Changed,
    #[error("it is not loaded from NATS yet")]
    Unloaded,
    #[error("this replica's lease has run out")]
    NotLeader,
    #[error("it is damaged")]
    Damaged,
    #[error("{0}")]
    Format(String),
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        let message = format!("the service cannot use its record: {error}");
        match error {
            StoreError::Bus(denied @ pillion_bus::Error::Denied(_)) => {
                Self::stalled(Reason::NatsDenied, denied.to_string())
            }
            StoreError::Damaged => Self::stalled(Reason::RecordDamaged, message),
            StoreError::Disk(_) | StoreError::Format(_) => Self::stalled(Reason::StateUnavailable, message),
            _ => Self::passing(Reason::StateUnavailable, message),
        }
    }
}
