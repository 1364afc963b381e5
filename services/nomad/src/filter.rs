//! Which nodes may be changed.

use pillion_nomad_api::Node;

#[derive(clap::Args)]
pub(crate) struct NodeFilter {
    /// Change only the nodes where a job's variable has this value, as in node.class=canary or attr.cpu.arch=arm64. Repeated, a node needs one of the values of each variable
    #[arg(long, env = "PILLION_ONLY", value_name = "VARIABLE=VALUE", value_delimiter = ',', value_parser = condition)]
    only: Vec<(String, String)>,
}

fn condition(text: &str) -> Result<(String, String), &'static str> {
    let is_variable =
        |name: &str| name.starts_with("attr.") || name.starts_with("meta.") || Node::default().variable(name).is_some();
    match text.split_once('=') {
        Some((name, value)) if is_variable(name) => Ok((name.into(), value.into())),
        _ => Err(
            "expected VARIABLE=VALUE, with node.unique.name, node.unique.id, node.class, node.pool, node.datacenter, attr.KEY or meta.KEY",
        ),
    }
}

impl NodeFilter {
    pub(crate) fn matches(&self, node: &Node) -> bool {
        let is_met =
            |name: &str| self.only.iter().any(|(other, value)| other == name && node.variable(name) == Some(value));
        self.only.iter().all(|(name, _)| is_met(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_needs_one_value_of_each_variable() {
        let node = serde_json::from_str(r#"{"Name": "pi4", "Meta": {"ring": "1"}}"#).unwrap();
        let takes = |text: &str| {
            NodeFilter { only: text.split_whitespace().map(|one| condition(one).unwrap()).collect() }.matches(&node)
        };
        assert!(takes("") && takes("meta.ring=0 meta.ring=1 node.unique.name=pi4"));
        assert!(!takes("meta.ring=1 node.class=canary") && !takes("meta.absent="));
        assert!(condition("node.name=pi4").is_err() && condition("node.class").is_err());
    }
}
