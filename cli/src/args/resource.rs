//! `KIND SCOPE NAME`, for the commands that take exactly one resource.

use pillion_schemas::{Key, Name, Segment};

#[derive(clap::Args)]
pub(crate) struct Resource {
    /// A kind; `pillion explain` lists them
    #[arg(value_parser = pillion_client::kind)]
    kind: Segment,
    /// A node, a datacenter, a plugin or a group, depending on the kind
    scope: Segment,
    /// The resource's name
    name: Name,
}

impl Resource {
    pub(crate) fn key(self) -> Key {
        Key { kind: self.kind, scope: self.scope, name: self.name }
    }
}
