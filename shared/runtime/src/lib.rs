//! The runtime behind every pillion service.
//!
//! A service implements [`Reconciler`] for its kind, adds it to a [`Unit`], and hands its `main`
//! to [`run`]. The runtime reads the bus, stores what it accepts, schedules passes, backs off,
//! writes statuses, holds the lease and recovers from a loss of NATS.
#![doc(hidden)]

mod args;
mod boundary;
mod engine;
pub mod files;
mod host;
mod http;
mod locks;
mod metrics;
pub mod mounts;
mod names;
mod needs;
mod process;
mod reconciler;
mod secrets;
mod store;
mod unit;
mod waiters;

pub use args::{LogArgs, NodeArgs, ServiceArgs, period, span};
pub use boundary::{boundary, on_boundary};
pub use engine::{Live, Resources};
pub use host::Host;
pub use locks::{Held, Locks};
pub use needs::{MONITOR, Needs};
pub use process::{WrongCall, run, run_until_signal, stop_signal};
pub use reconciler::{Goal, Plan, Reconciler, Want};
pub use secrets::Secrets;
pub use store::Ledger;
use unit::Tenure;
pub use unit::{Selector, Unit};
pub use waiters::{Waiters, Waker};

/// The SHA-256 of `bytes`, in hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the build small and portable")]
pub fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// For TLS clients that take the process's default provider. Call it before building one.
pub fn install_tls() {
    let _ = tls_provider().install_default();
}
