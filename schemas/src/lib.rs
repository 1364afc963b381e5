//! Everything that pillion puts on the wire, and the rules for reading it. No I/O.
//!
//! The supported interface is the wire contract, not these Rust items.
#![doc(hidden)]

pub mod decode;
mod desired;
pub mod documents;
mod fault;
mod key;
pub mod kinds;
mod reason;
mod secret;
mod stamp;
mod status;
pub mod text;

pub use decode::Invalid;
pub use desired::{Change, Desired, Labels};
pub use fault::{Fault, Severity, rules_beyond};
pub use key::{Key, Name, Segment};
pub use kinds::Kind;
pub use reason::{Area, Code, Reason};
pub use secret::SecretName;
pub use stamp::{Stamp, digest};
pub use status::{Enforced, State, Status, Timestamp, Warning};
