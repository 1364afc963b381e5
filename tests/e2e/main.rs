//! End-to-end tests, on real servers.

mod accounts;
mod architecture;
mod arm64;
mod bootstrap;
mod bus;
mod cli;
mod containers;
mod credentials;
mod csi;
mod deploy;
mod dev;
mod diagnosis;
mod drift;
mod entries;
mod fake_bus;
mod fake_consul;
mod files;
mod gitops;
mod history;
mod images;
mod ingress;
mod layers;
mod leaf;
mod logins;
mod lost;
mod manual;
mod mesh;
mod namespaces;
mod node;
mod nomad;
mod once;
mod outside;
mod page;
mod pager;
mod parity;
mod permissions;
mod plugins;
mod protocols;
mod proxies;
mod recovery;
mod relay;
mod repair;
mod replicas;
mod resolver;
mod rollouts;
mod runtime;
mod storage;
mod storm;
mod terminal;
mod upgrade;
mod v3;
mod volumes;
mod workloads;
mod xds_translator;

use std::path::{Path, PathBuf};

/// A path in the repository.
fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
