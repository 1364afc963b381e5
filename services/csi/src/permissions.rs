//! Lists the NATS permissions that the controller and a node need for one plugin.

use pillion_bus::{Grants, inbox};
use pillion_runtime::{Permissions, Selector};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Kind, Segment};

use crate::protocol::{node_address, return_address, roll_call_address};
use crate::{CONTROLLER, NODE};

pub fn controller(grants: &mut Grants, plugin: &Segment) {
    let mut manager = Permissions::cluster_manager(grants, CONTROLLER, plugin.as_str());
    manager.resources::<Volume>(&Selector::Scope(plugin.clone()));
    manager.resources::<Claim>(&Selector::NamePrefix(plugin.clone()));
    ["holds", "receipt", "written-off", "memory"].into_iter().for_each(|name| manager.store(name));
    manager.ask_presence(Node::NAME);
    grants.call(&node_address(plugin, "*"));
    grants.call(&roll_call_address(plugin));
    grants.listen(&return_address(plugin, "*"));
}

pub fn node(grants: &mut Grants, plugin: &Segment, node: &Segment) {
    Permissions::node_manager(grants, NODE, node.as_str());
    grants.listen(&node_address(plugin, node.as_str()));
    grants.listen(&roll_call_address(plugin));
    grants.call(&return_address(plugin, node.as_str()));
    grants.reply_to(&inbox(CONTROLLER, None));
}
