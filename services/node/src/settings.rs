//! The flags that add to what is detected, or override it.

use std::collections::BTreeMap;

use pillion_schemas::kinds::Platform;

use crate::host::HostNetwork;

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Settings {
    /// Meta of this node. Repeat it, or separate several with commas
    #[arg(long, env = "PILLION_META", value_name = "KEY=VALUE", value_parser = parse_meta)]
    meta: Vec<BTreeMap<String, String>>,
    /// A class for this node, which its metrics carry
    #[arg(long, env = "PILLION_NODE_CLASS", value_name = "NAME")]
    pub(crate) node_class: Option<String>,
    /// This node's platform, such as linux/arm64 [default: detected]
    #[arg(long, env = "PILLION_PLATFORM")]
    pub(crate) platform: Option<Platform>,
    /// This node's total compute [default: detected]
    #[arg(long, env = "PILLION_CPU_TOTAL_COMPUTE", value_name = "MHZ", value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) cpu_total_compute: Option<u64>,
    /// Name a host network. Repeat it, or separate several with commas [default: default=<the default route's interface>]
    #[arg(long, env = "PILLION_HOST_NETWORK", value_name = "NAME=CIDR|INTERFACE", value_delimiter = ',')]
    pub(crate) host_network: Vec<HostNetwork>,
}

impl Settings {
    pub(crate) fn meta(&self) -> BTreeMap<String, String> {
        self.meta.clone().into_iter().flatten().collect()
    }
}

/// A comma starts a new pair only if a key and `=` follow, so that a value may be a list.
fn parse_meta(text: &str) -> Result<BTreeMap<String, String>, &'static str> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for piece in text.split(',').filter(|_| !text.is_empty()) {
        match (piece.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key.trim().into(), value.into())),
            (None, Some((_, value))) => value.extend([",", piece]),
            (None, None) => return Err("expected KEY=VALUE"),
        }
    }
    Ok(pairs.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_meta_value_may_hold_commas_and_equals_signs() {
        let wanted = [("zones", "a,b"), ("query", "x=1")].map(|(key, value)| (key.to_owned(), value.to_owned()));
        assert_eq!(parse_meta("zones=a,b, query=x=1"), Ok(wanted.into()));
        assert!(parse_meta("rack").is_err());
    }
}
