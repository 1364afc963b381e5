//! Choosing resources by key and by label: `[KIND [SCOPE [NAME]]] [-l KEY=VALUE]`.

use std::fmt;

use pillion_schemas::text::one_line;
use pillion_schemas::{Invalid, Key, Labels, Name, Segment, kinds};

#[derive(clap::Args)]
pub struct Selection {
    /// A kind; `pillion explain` lists them
    #[arg(value_parser = kind)]
    pub kind: Option<Segment>,
    /// A node, a datacenter, a plugin or a group, depending on the kind
    pub scope: Option<Segment>,
    /// A resource's name
    name: Option<Name>,
    #[command(flatten)]
    pub labels: LabelSelector,
}

/// Reads the name of a kind that exists.
pub fn kind(text: &str) -> Result<Segment, Invalid> {
    kinds::find(text)?.name.parse()
}

impl Selection {
    /// Returns the one resource that is selected, if its kind, scope and name are all given.
    pub fn key(&self) -> Option<Key> {
        Some(Key { kind: self.kind.clone()?, scope: self.scope.clone()?, name: self.name.clone()? })
    }

    pub fn filter(&self) -> String {
        match (&self.kind, &self.scope, &self.name) {
            (Some(kind), Some(scope), Some(name)) => format!("{kind}.{scope}.{name}"),
            (Some(kind), Some(scope), None) => format!("{kind}.{scope}.>"),
            (Some(kind), None, _) => format!("{kind}.>"),
            (None, ..) => ">".into(),
        }
    }
}

#[derive(Default, clap::Args)]
pub struct LabelSelector {
    /// Only resources with this label. Repeat it, or separate several with commas; all must match
    #[arg(short = 'l', long = "selector", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = pair)]
    pub pairs: Vec<(String, String)>,
}

/// An empty value is refused, since it is what an unset shell variable leaves.
fn pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, value)) if key.ends_with('!') || value.starts_with('=') => Err("the only comparison is KEY=VALUE"),
        Some((key, value)) if !key.is_empty() && !value.is_empty() => Ok((key.into(), value.into())),
        _ => Err("expected KEY=VALUE, with neither empty"),
    }
}

impl LabelSelector {
    pub(crate) fn of(labels: Labels) -> Self {
        Self { pairs: labels.into_iter().collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.pairs.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.pairs.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&one_line(&pairs.join(","), 300))
    }
}
