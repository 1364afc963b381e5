//! Checks that the workspace's crates depend on each other in one direction. Dependencies for tests are free.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// These crates serve programs and commands that work without a bus.
const WITHOUT_NATS: [&str; 9] = [
    "shared/sys",
    "shared/oci",
    "shared/files",
    "shared/tls",
    "shared/http",
    "shared/consul",
    "shared/consul-config",
    "shared/nomad",
    "shared/envoy",
];

/// Lists the top-level directories on whose crates a crate in `layer` may depend.
fn allowed_layers(layer: &str) -> &'static [&'static str] {
    match layer {
        "schemas" => &[],
        "shared" | "services" | "fakes" => &["schemas", "shared"],
        // The manual pages are made from the command's own flags.
        "tools" => &["schemas", "shared", "cli"],
        // The audit predicts what the services would do, with their own code.
        "audit" => &["schemas", "shared", "services"],
        "cli" | "fuzz" => &["schemas", "shared", "services", "audit"],
        "sim" => &["schemas", "shared", "services", "fakes"],
        "tests" => &["schemas", "shared", "services", "audit", "cli", "tools", "fakes"],
        _ => panic!("`{layer}` is a new layer: say here what it may depend on"),
    }
}

fn layer_of(directory: &str) -> &str {
    directory.split('/').next().unwrap()
}

/// Maps each of our crates to its dependencies. Ours are named by their directories, and others by their names.
fn dependencies() -> BTreeMap<String, Vec<String>> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let root = metadata["workspace_root"].as_str().unwrap();
    let relative = |path: &Path| path.strip_prefix(root).unwrap().display().to_string();

    let mut graph = BTreeMap::new();
    for package in metadata["packages"].as_array().unwrap() {
        let linked = package["dependencies"].as_array().unwrap().iter().filter(|used| used["kind"] != "dev");
        let names = linked.map(|used| match used["path"].as_str() {
            Some(path) => relative(path.as_ref()),
            None => used["name"].as_str().unwrap().into(),
        });
        let manifest = Path::new(package["manifest_path"].as_str().unwrap());
        graph.insert(relative(manifest.parent().unwrap()), names.collect());
    }
    graph
}

/// Collects what a crate depends on, directly or through others of ours.
fn reachable<'a>(graph: &'a BTreeMap<String, Vec<String>>, from: &str) -> BTreeSet<&'a str> {
    let mut found = BTreeSet::new();
    let mut queue = Vec::from_iter(graph.get(from).unwrap_or_else(|| panic!("there is no crate in {from}")));
    while let Some(next) = queue.pop() {
        if found.insert(next.as_str()) {
            queue.extend(graph.get(next).into_iter().flatten());
        }
    }
    found
}

#[test]
fn crates_depend_only_on_lower_layers_and_no_service_on_another() {
    let graph = dependencies();
    for (user, used) in &graph {
        let allowed = allowed_layers(layer_of(user));
        for used in used.iter().filter(|used| graph.contains_key(*used)) {
            assert!(allowed.contains(&layer_of(used)), "{user} depends on {used}, but may use only {allowed:?}");
        }
    }
}

#[test]
fn the_clients_for_other_systems_do_not_reach_nats() {
    let graph = dependencies();
    assert!(reachable(&graph, "shared/runtime").contains("async-nats"), "this test no longer recognises NATS");
    for directory in WITHOUT_NATS {
        assert!(!reachable(&graph, directory).contains("async-nats"), "{directory} depends on NATS");
    }
}

#[test]
fn the_client_does_not_depend_on_the_runtime() {
    assert!(!reachable(&dependencies(), "shared/client").contains("shared/runtime"));
}
