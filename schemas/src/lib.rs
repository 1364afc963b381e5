//! Everything that pillion puts on the wire, and the rules for reading it. No I/O.
//!
//! Start at `desired.rs` and `status.rs`, the two messages. `kinds` has each kind's spec and result, and `reason.rs`
//! has every reason with its fix.
//!
//! The supported interface is the wire contract, not these Rust items.
#![doc(hidden)]

pub mod decode;
mod desired;
pub mod documents;
mod fault;
mod history;
mod key;
mod kind;
pub mod kinds;
mod labels;
mod reason;
mod secret;
mod stamp;
mod status;
pub mod text;

pub use decode::Invalid;
pub use desired::{Change, Desired};
pub use fault::{Fault, Severity, rules_beyond};
pub use history::{AUTHOR_LIMIT, HistoryEntry, HistoryKey};
pub use key::{Key, Name, Segment};
pub use kind::Kind;
pub use labels::Labels;
pub use reason::{Area, Code, Reason};
pub use secret::SecretName;
pub use stamp::{Stamp, digest};
pub use status::{Enforced, State, Status, Timestamp, Warning};
