//! What a service calls its consumers, lease and listeners. Permissions name these, so they must not change.

/// Names the consumer of a kind's desired messages.
pub(crate) fn desired(kind: &str, scope: &str) -> String {
    format!("{kind}_{scope}")
}

/// Names the consumer of the records or statuses that `filter` matches.
pub(crate) fn table(service: &str, scope: &str, filter: &str) -> String {
    format!("{service}_{scope}_{}", filter.split('.').next().unwrap_or_default())
}

/// Names the consumer of nodes' facts.
pub(crate) fn facts(service: &str, scope: &str) -> String {
    format!("{service}_{scope}_nodes")
}

pub(crate) fn lease(service: &str, scope: &str) -> String {
    format!("{service}.{scope}")
}

pub(crate) fn handover(lease: &str) -> String {
    format!("{lease}.handover")
}

pub(crate) fn presence(service: &str, node: &str) -> String {
    format!("{service}.{node}.who")
}
