//! The test kit: real servers, services as real processes, and faults to put between them.
//!
//! A service joins the shared fault suites by implementing [`Subject`] and naming it in
//! [`fault_suites!`].

mod browser;
mod certificates;
mod client;
mod cluster;
mod consul;
pub mod damage;
pub mod entry_sets;
pub mod failures;
mod fake_ads;
mod fake_agent;
mod fake_enterprise;
mod fake_http;
mod fake_nodes;
mod fake_tls;
pub mod images;
mod jwt;
mod mesh;
mod nomad;
mod proxy;
pub mod registry;
mod service;
mod sidecar;
mod storage;
pub mod subjects;
pub mod suites;
mod world;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub use browser::Browser;
pub use certificates::Authority;
pub use client::{Client, Heard, Sent};
pub use cluster::Cluster;
pub use consul::{ConsulApi, http};
pub use fake_ads::FakeAds;
pub use fake_agent::FakeAgent;
pub use fake_enterprise::FakeEnterprise;
pub use fake_http::FakeHttp;
pub use fake_nodes::FakeNodes;
pub use fake_tls::FakeTlsPort;
pub use jwt::JwtIssuer;
pub use mesh::{Application, Mesh, RequestError, Traffic, request, until_answered, until_refused};
pub use nomad::{NomadAgent, NomadVersion};
pub use pillion_fakes::fake_csi;
pub use proxy::{Fault, FaultProxy};
pub use registry::Registry;
pub use service::{Run, Service, fake_program, pillion, pillion_at, run};
pub use sidecar::{Sidecar, children_of};
pub use storage::{Storage, path_in, target};
pub use subjects::Subject;
pub use world::{World, program, skip_unless, skipped, usual_nats};

/// Far longer than anything should take, on a busy machine too. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `look` gives `Ok`. A timeout shows the last error.
pub async fn eventually<T, E: Debug>(what: &str, look: impl AsyncFnMut() -> Result<T, E>) -> T {
    eventually_within(PATIENCE, what, look).await
}

pub async fn eventually_within<T, E: Debug>(
    patience: Duration,
    what: &str,
    mut look: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let began = Instant::now();
    loop {
        match look().await {
            Ok(found) => return found,
            Err(last) if began.elapsed() > patience => panic!("timed out waiting for {what}; last saw {last:#?}"),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// Reads a number from a variable.
pub fn setting(name: &str, otherwise: u64) -> u64 {
    std::env::var(name).map_or(otherwise, |number| number.parse().expect(name))
}

/// Numbers the failpoints that a test kills at. Each takes a life of its own, so only `just kills` takes them all.
pub fn failpoints(usual_stride: u64) -> impl Iterator<Item = u32> {
    (1..).step_by(setting("PILLION_KILL_STRIDE", usual_stride) as usize)
}

/// Waits until `holds`.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(()).ok_or("false")).await;
}

#[track_caller]
pub fn assert_has(text: impl std::fmt::Display, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "expected {words:?} in:\n{text}");
}
