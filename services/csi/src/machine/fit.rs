//! Decides whether a node can take a volume, from what its plugin announces.

use pillion_schemas::kinds::volume::{AccessMode, Segments, Topology};
use pillion_schemas::{Fault, Reason};
use serde::{Deserialize, Serialize};

use super::VolumeSettings;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeOffer {
    /// A node with no labels can reach every volume.
    pub(crate) segments: Segments,
    pub(crate) max_volumes: Option<usize>,
    pub(crate) has_mount_groups: bool,
    pub(crate) has_single_node_modes: bool,
}

impl NodeOffer {
    /// `others` counts the plugin's other volumes on the node.
    pub(crate) fn check(&self, node: &str, volume: &VolumeSettings, others: usize) -> Result<(), Fault> {
        if !self.is_within(&volume.topology) {
            let message = format!(
                "the volume is at {}, and `{node}` is at {}",
                spell_all(&volume.topology),
                spell(&self.segments)
            );
            return Err(Fault::stalled(Reason::OutsideTopology, message));
        }
        if volume.mount_group.is_some() && !self.has_mount_groups {
            let message = format!("the plugin on `{node}` cannot set a `mount_group`");
            return Err(Fault::stalled(Reason::PluginUnable, message));
        }
        check_mode(volume, self.has_single_node_modes)?;
        match self.max_volumes.filter(|most| others >= *most) {
            Some(most) => Err(Fault::awaited(Reason::NodeFull, format!("the plugin allows `{node}` {most} volumes"))),
            None => Ok(()),
        }
    }

    /// CSI compares the labels' names without regard to case.
    fn is_within(&self, Topology(places): &Topology) -> bool {
        let has = |(name, value): (&String, &String)| {
            self.segments.iter().any(|(own, own_value)| own.eq_ignore_ascii_case(name) && own_value == value)
        };
        self.segments.is_empty() || places.is_empty() || places.iter().any(|place| place.iter().all(has))
    }
}

fn spell(segments: &Segments) -> String {
    Vec::from_iter(segments.iter().map(|(name, value)| format!("{name}={value}"))).join(",")
}

fn spell_all(Topology(places): &Topology) -> String {
    Vec::from_iter(places.iter().map(spell)).join(" or ")
}

/// Fails if a create gave a volume that is in none of the places asked for. A plugin may use fewer labels, or more.
pub(crate) fn check_place(asked: &Topology, given: &Topology) -> Result<(), Fault> {
    let agree = |one: &Segments, other: &Segments| {
        one.iter().all(|(name, value)| other.iter().all(|(its, same)| !its.eq_ignore_ascii_case(name) || same == value))
    };
    let is_met = asked.0.iter().any(|one| given.0.iter().any(|other| agree(one, other)));
    if is_met || asked.0.is_empty() || given.0.is_empty() {
        return Ok(());
    }
    let message = format!("CreateVolume gave a volume at {}, and not at {}", spell_all(given), spell_all(asked));
    let hint = "Set `create.topology` to where the volume is. For a new volume, use another name";
    Err(Fault::stalled(Reason::OutsideTopology, message).with_hint(hint))
}

/// Two access modes came late to CSI, and may be sent only to a plugin that announces them.
pub(crate) fn check_mode(volume: &VolumeSettings, has_single_node_modes: bool) -> Result<(), Fault> {
    if has_single_node_modes
        || !matches!(volume.access, AccessMode::SingleNodeSingleWriter | AccessMode::SingleNodeMultiWriter)
    {
        return Ok(());
    }
    let message =
        "the plugin does not announce the access modes `single-node-single-writer` and `single-node-multi-writer`";
    Err(Fault::stalled(Reason::PluginUnable, message).with_hint("Use `single-node-writer`, which allows one claim"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_label_with_another_value_contradicts_a_place() {
        let topology = |value| serde_json::from_value(value).unwrap();
        let asked = topology(json!([{"region": "r1", "zone": "z1"}, {"region": "r1", "zone": "z2"}]));
        let is_met = |given| check_place(&asked, &topology(given)).is_ok();
        assert!(is_met(json!([])) && is_met(json!({"region": "r1"})) && is_met(json!({"zone": "z2", "rack": "7"})));
        assert!(!is_met(json!({"Zone": "z3"})) && !is_met(json!({"region": "r2", "zone": "z1"})));
    }

    #[test]
    fn a_node_needs_every_label_of_one_place() {
        let segments = serde_json::from_value(json!({"Region": "r1", "zone": "z1"})).unwrap();
        let offer = NodeOffer { segments, ..NodeOffer::default() };
        let is_within = |topology| offer.is_within(&serde_json::from_value(topology).unwrap());
        assert!(is_within(json!({"region": "r1"})) && is_within(json!([{"zone": "z2"}, {"zone": "z1"}])));
        assert!(!is_within(json!({"region": "r1", "zone": "z2"})) && !is_within(json!({"rack": "7"})));
    }
}
