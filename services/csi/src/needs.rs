//! The NATS permissions of each half, for one plugin.

use pillion_bus::{Grants, inbox};
use pillion_runtime::{Needs, Selector};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Kind, Token};

use crate::calls::{node_address, return_address, roll_call_address};
use crate::{CONTROLLER, NODE};

pub fn controller(grants: &mut Grants, plugin: &Token) {
    let mut unit = Needs::cluster_unit(grants, CONTROLLER, plugin.as_str());
    unit.resources::<Volume>(&Selector::Scope(plugin.clone()));
    unit.resources::<Claim>(&Selector::NamePrefix(plugin.clone()));
    ["holds", "receipt", "written-off", "memory"].into_iter().for_each(|name| unit.ledger(name));
    unit.ask_presence(Node::NAME);
    grants.call(&node_address(plugin, "*"));
    grants.call(&roll_call_address(plugin));
    grants.listen(&return_address(plugin, "*"));
}

pub fn node(grants: &mut Grants, plugin: &Token, node: &Token) {
    Needs::node_unit(grants, NODE, node.as_str());
    grants.listen(&node_address(plugin, node.as_str()));
    grants.listen(&roll_call_address(plugin));
    grants.call(&return_address(plugin, node.as_str()));
    grants.reply_to(&inbox(CONTROLLER, None));
}
