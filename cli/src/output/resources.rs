//! Printing resources as files that `apply` takes.

use serde::Serialize;
use serde_json::Value;

use super::escape;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Syntax {
    Yaml,
    Json,
}

/// A document has a resource's fields in the order in which people write them.
struct Document<'a>(&'a Value);

impl Serialize for Document<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = ["kind", "scope", "name", "labels", "spec", "deleted", "orphan"].map(|name| (name, &self.0[name]));
        serializer.collect_map(fields.into_iter().filter(|(_, value)| !value.is_null()))
    }
}

impl Syntax {
    pub(crate) fn print(self, resources: &[Value]) -> anyhow::Result<()> {
        let documents = resources.iter().map(Document);
        match self {
            Self::Json => super::print_json(&Vec::from_iter(documents)),
            Self::Yaml => documents.into_iter().try_for_each(|document| {
                let mut yaml = serde_saphyr::to_string(&document)?;
                // Only double quotes take an escape. JSON has them throughout, and is YAML too.
                if escape::is_needed(&yaml) {
                    yaml = escape::for_yaml(&serde_json::to_string_pretty(&document)?).into();
                }
                super::print(format_args!("---\n{}", yaml.strip_suffix('\n').unwrap_or(&yaml)))
            }),
        }
    }
}
