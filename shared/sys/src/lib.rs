//! What pillion's programs need from the operating system: files, locks, mounts, secrets and the process itself.
//!
//! Nothing here knows of NATS or Consul, so any crate may use it. The modules do not build on each other: start at the
//! one that you need.
#![doc(hidden)]

mod failpoint;
pub mod files;
mod flags;
mod locks;
pub mod mounts;
mod process;
mod secrets;
pub mod text;

pub use failpoint::{failpoint, on_failpoint};
pub use flags::{LogArgs, boolean, optional_path, period, span};
pub use locks::{LockGuard, Locks};
pub use process::{UsageError, run_until_signal, stop_signal};
pub use secrets::{Secrets, read_secret, secret_variable};

/// Returns the SHA-256 of `bytes`, in hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
