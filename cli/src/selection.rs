//! `[KIND [SCOPE [NAME]]] [-l KEY=VALUE]`.

use pillion_schemas::{Invalid, Key, Name, Segment, kinds};

use crate::labels::Selector;

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// A kind; `pillion explain` lists them
    #[arg(value_parser = kind)]
    pub(crate) kind: Option<Segment>,
    /// A node, a datacenter or a plugin, depending on the kind
    scope: Option<Segment>,
    /// A resource's name
    name: Option<Name>,
    #[command(flatten)]
    pub(crate) labels: Selector,
}

fn kind(text: &str) -> Result<Segment, Invalid> {
    kinds::find(text)?.name.parse()
}

impl Selection {
    /// The one resource that is selected, if all three are given.
    pub(crate) fn key(&self) -> Option<Key> {
        Some(Key { kind: self.kind.clone()?, scope: self.scope.clone()?, name: self.name.clone()? })
    }

    pub(crate) fn filter(&self) -> String {
        match (&self.kind, &self.scope, &self.name) {
            (Some(kind), Some(scope), Some(name)) => format!("{kind}.{scope}.{name}"),
            (Some(kind), Some(scope), None) => format!("{kind}.{scope}.>"),
            (Some(kind), None, _) => format!("{kind}.>"),
            (None, ..) => ">".into(),
        }
    }
}
