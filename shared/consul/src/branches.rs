//! Follows a discovery chain through its router and splitters, to where requests really go.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::{DiscoveryChain, Target};

/// A router has only `routes`, a splitter only `splits`, and a resolver only `resolver`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct ChainNode {
    routes: Vec<Route>,
    splits: Vec<Split>,
    resolver: Option<Resolver>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Route {
    definition: Value,
    next_node: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Split {
    weight: f64,
    next_node: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Resolver {
    target: String,
    failover: Option<Failover>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Failover {
    targets: Vec<String>,
}

/// Some share of an upstream's requests takes this way.
pub(crate) struct Branch<'a> {
    /// The first is preferred, and the others are its failovers.
    pub(crate) targets: Vec<&'a Target>,
    /// Only requests that fit none of a router's routes come here.
    pub(crate) is_default_route: bool,
}

/// Says whether the `HTTP` block of a route or of an intention's permission asks nothing of a request.
pub(crate) fn matches_every_request(http: &Value) -> bool {
    let asks_nothing = |(field, value): (&String, &Value)| value.is_null() || (field == "PathPrefix" && value == "/");
    http.as_object().into_iter().flatten().all(asks_nothing)
}

impl DiscoveryChain {
    /// Leaves out splits with no weight, and routes that come after one which takes every request.
    pub(crate) fn branches(&self) -> Vec<Branch<'_>> {
        let (mut reached, mut waiting) = (BTreeMap::new(), vec![(&self.start_node, false)]);
        while let Some((name, is_default_route)) = waiting.pop() {
            let Some(node) = self.nodes.get(name) else { continue };
            for (index, route) in node.routes.iter().enumerate() {
                // Consul adds the last route itself.
                waiting.push((&route.next_node, index > 0 && index + 1 == node.routes.len()));
                if matches_every_request(&route.definition["Match"]["HTTP"]) {
                    break;
                }
            }
            let weighted = node.splits.iter().filter(|split| split.weight > 0.0);
            waiting.extend(weighted.map(|split| (&split.next_node, is_default_route)));
            if let Some(resolver) = &node.resolver {
                let failovers = resolver.failover.iter().flat_map(|failover| &failover.targets);
                let targets = [&resolver.target].into_iter().chain(failovers).filter_map(|id| self.targets.get(id));
                let branch = reached.entry(name).or_insert(Branch { targets: targets.collect(), is_default_route });
                branch.is_default_route &= is_default_route;
            }
        }
        reached.into_values().collect()
    }
}
