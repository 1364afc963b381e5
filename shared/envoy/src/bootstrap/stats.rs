//! Builds the tags that Envoy cuts out of its metric names. Dashboards made for Consul depend on them.
//!
//! Consul names a cluster `[hash~][subset.]service.namespace.[partition.]datacenter.type.domain.consul`.
//! Envoy removes a pattern's first group from the metric's name, and takes the second as the tag's value.

use std::ops::Range;

use pillion_schemas::kinds::proxy::Xds;
use serde_json::{Value, json};

use super::Bootstrap;

const WORD: &str = "[^.]+";

#[derive(Clone, Copy)]
enum Part {
    /// Matches a word and this separator, or nothing.
    Optional(&'static str),
    /// Matches this very pattern, and a dot.
    Fixed(&'static str),
}
use Part::{Fixed, Optional};

/// Builds a pattern for `parts`, with the value's group around the words in `value`.
fn pattern(parts: &[Part], value: Range<usize>) -> String {
    let part = |(index, part): (usize, &Part)| {
        let open = if index == value.start { "(" } else { "" };
        let close = if index + 1 == value.end { ")" } else { "" };
        match part {
            Fixed(text) => format!(r"{open}{text}{close}\."),
            Optional(separator) if value.len() == 1 => format!("(?:{open}{WORD}{close}{separator})?"),
            Optional(separator) => format!("{open}(?:{WORD}{separator})?"),
        }
    };
    parts.iter().enumerate().map(part).collect()
}

fn regex_tag(name: String, before: &str, body: &str) -> Value {
    json!({"tag_name": name, "regex": format!("^{before}({body})")})
}

pub(super) fn tags(bootstrap: &Bootstrap<'_>) -> Vec<Value> {
    let mut fixed = vec![("local_cluster", bootstrap.proxy.service())];
    let patterns = match bootstrap.xds {
        Xds::V2 => cluster_tags_v2(),
        Xds::V3 => {
            fixed.push(("consul.source.service", bootstrap.proxy.service()));
            fixed.push(("consul.source.namespace", bootstrap.namespace()));
            fixed.push(("consul.source.partition", bootstrap.partition()));
            fixed.extend(bootstrap.proxy.datacenter.as_deref().map(|name| ("consul.source.datacenter", name)));
            cluster_tags_v3().into_iter().chain(upstream_tags()).collect()
        }
    };
    // Envoy refuses a name that comes twice, so the user's tag replaces ours.
    let given = bootstrap.settings.tags.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    fixed.retain(|(ours, _)| given.clone().all(|(name, _)| name != *ours));
    let tag = |(name, value): (&str, &str)| json!({"tag_name": name, "fixed_value": value});
    let (given, fixed) = (given.map(tag), fixed.into_iter().map(tag));
    // The order is that of Consul's command, so that the two files can be compared.
    match bootstrap.xds {
        Xds::V2 => patterns.into_iter().chain(given).chain(fixed).collect(),
        Xds::V3 => given.chain(patterns).chain(fixed).collect(),
    }
}

const ANY: Part = Fixed(WORD);
const HASH: Part = Optional("~");
const DOTTED: Part = Optional(r"\.");
const CONSUL: Part = Fixed("consul");

fn cluster_tags_v2() -> Vec<Value> {
    let name = [HASH, DOTTED, ANY, ANY, ANY, ANY, ANY, CONSUL];
    let words = ["custom_hash", "service_subset", "service", "namespace", "datacenter", "routing_type", "trust_domain"];
    let values = words.into_iter().zip((0..).map(|at| at..at + 1)).chain([("target", 0..5), ("full_target", 0..7)]);
    values.map(|(tag, value)| regex_tag(format!("consul.{tag}"), r"cluster\.", &pattern(&name, value))).collect()
}

fn cluster_tags_v3() -> Vec<Value> {
    let name = [HASH, DOTTED, ANY, ANY, DOTTED, ANY, ANY, ANY, CONSUL];
    // Only a name inside the mesh has a partition and a datacenter; a peer's has the peer there.
    let mut internal = name;
    internal[6] = Fixed("internal[^.]*");
    let peered = [ANY, DOTTED, ANY, Fixed("external"), ANY, CONSUL];
    let values: [(&str, &[Part], Range<usize>); 11] = [
        ("custom_hash", &name, 0..1),
        ("service_subset", &name, 1..2),
        ("service", &name, 2..3),
        ("namespace", &name, 3..4),
        ("partition", &internal, 4..5),
        ("datacenter", &internal, 5..6),
        ("peer", &peered, 2..3),
        ("routing_type", &name, 6..7),
        ("trust_domain", &name, 7..8),
        ("target", &name, 0..6),
        ("full_target", &name, 0..8),
    ];
    let tag = |(tag, parts, value): (&str, &[Part], Range<usize>)| {
        let before = if tag == "peer" { r"cluster\." } else { r"cluster\.(?:passthrough~)?" };
        regex_tag(format!("consul.destination.{tag}"), before, &pattern(parts, value))
    };
    values.into_iter().map(tag).collect()
}

/// Listeners are named `upstream.service[.namespace][.partition].datacenter`, or
/// `upstream_peered.service[.namespace].peer`.
fn upstream_tags() -> Vec<Value> {
    let (local, peered) = (["service", "namespace", "partition", "datacenter"], ["service", "namespace", "peer"]);
    let either = "(?:_peered)?";
    let tags: [(&str, &str, &[&str]); 5] = [
        ("service", either, &local),
        ("datacenter", "", &local),
        ("peer", "_peered", &peered),
        ("namespace", either, &local),
        ("partition", "", &local),
    ];
    let tag = |(tag, suffix, words): (&str, &str, &[&str])| {
        let word = |(index, name): (usize, &&str)| {
            let word = if *name == tag { format!("({WORD})") } else { WORD.into() };
            match index {
                0 => word,
                _ if index + 1 == words.len() => format!(r"\.{word}\."),
                _ => format!(r"(?:\.{word})?"),
            }
        };
        let body: String = words.iter().enumerate().map(word).collect();
        regex_tag(format!("consul.upstream.{tag}"), &format!(r"(?:tcp|http)\.upstream{suffix}\."), &body)
    };
    tags.into_iter().map(tag).collect()
}
