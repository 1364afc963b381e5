//! `-l KEY=VALUE`.

use std::fmt;

use pillion_schemas::Labels;
use pillion_schemas::text::one_line;

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Selector {
    /// Only resources with this label. Repeat it, or separate several with commas; all must match
    #[arg(short = 'l', long = "selector", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = pair)]
    pub(crate) pairs: Vec<(String, String)>,
}

/// An empty value is refused, since it is what an unset shell variable leaves.
fn pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, value)) if key.ends_with('!') || value.starts_with('=') => Err("the only comparison is KEY=VALUE"),
        Some((key, value)) if !key.is_empty() && !value.is_empty() => Ok((key.into(), value.into())),
        _ => Err("expected KEY=VALUE, with neither empty"),
    }
}

impl Selector {
    pub(crate) fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.pairs.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

impl From<&Labels> for Selector {
    fn from(labels: &Labels) -> Self {
        Self { pairs: labels.clone().into_iter().collect() }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.pairs.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&one_line(&pairs.join(","), 300))
    }
}
