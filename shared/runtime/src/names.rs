//! What a service calls its consumers, lease and listeners. Permissions name these, so they must not change.

use pillion_bus::PROBE;
use pillion_schemas::kinds::entry::Entry;
use pillion_schemas::{Kind, digest};

/// Names the consumer of a kind's desired messages.
pub(crate) fn desired(kind: &str, scope: &str) -> String {
    format!("{kind}_{scope}")
}

/// Names the consumer of the records or statuses that `filter` matches.
pub(crate) fn table(service: &str, scope: &str, filter: &str) -> String {
    format!("{service}_{scope}_{}", filter.split('.').next().unwrap_or_default())
}

/// Gives what precedes the key of a kind's record in NATS. The ingress writer's own store has the keys under `entry`.
pub(crate) fn record_prefix(kind: &str) -> &'static str {
    if kind == Entry::NAME { "record." } else { "" }
}

/// Names the consumer of nodes' facts.
pub(crate) fn facts(service: &str, scope: &str) -> String {
    format!("{service}_{scope}_nodes")
}

/// Names the consumer through which a service follows other services' resources, on either stream.
pub(crate) fn follower(service: &str, scope: &str) -> String {
    format!("{service}_{scope}_follows")
}

pub(crate) fn lease(service: &str, scope: &str) -> String {
    format!("{service}.{scope}")
}

pub(crate) fn handover(lease: &str) -> String {
    format!("{lease}.handover")
}

/// An instance's name has the host's in it, which may hold anything.
pub(crate) fn probe(lease: &str, instance: &str) -> String {
    format!("{lease}.{PROBE}.{:016x}", digest(instance.as_bytes()))
}

pub(crate) fn any_probe(lease: &str) -> String {
    format!("{lease}.{PROBE}.*")
}

pub(crate) fn presence(service: &str, node: &str) -> String {
    format!("{service}.{node}.who")
}
