//! End-to-end tests, on real servers.

mod bootstrap;
mod bus;
mod cli;
mod consul_tls;
mod csi;
mod dev;
mod files;
mod images;
mod ingress;
mod layers;
mod node;
mod outside;
mod replicas;
mod resolver;
mod runtime;

use std::path::{Path, PathBuf};

/// A path in the repository.
fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
