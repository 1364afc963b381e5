//! What pillion's programs need from the operating system: files, locks, mounts, sockets, secrets and the process itself.
//!
//! Nothing here knows of NATS or Consul, so any crate may use it. The modules do not build on each other: start at the
//! one that you need.
#![doc(hidden)]

mod failpoint;
pub mod files;
mod flags;
mod locks;
pub mod mounts;
pub mod network;
mod process;
pub mod redact;
mod secrets;
pub mod simulated_disk;
pub mod sockets;
pub mod text;
mod watched;
mod watcher;

pub use failpoint::{failpoint, on_failpoint};
pub use flags::{LogArgs, boolean, listen_address, optional_path, period, span};
pub use locks::{LockGuard, Locks};
pub use process::{UsageError, run_until_signal, signal_when_orphaned, start_logging, stop_signal};
pub use secrets::{Secrets, read_secret, secret_variable};
pub use watched::Watched;
pub use watcher::FileWatcher;

/// Returns the SHA-256 of `bytes`, in hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
