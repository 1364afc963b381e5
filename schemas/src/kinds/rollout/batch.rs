//! How many nodes a rollout changes at once.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Invalid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum Batch {
    Count(u32),
    Percent(u32),
}

impl Default for Batch {
    fn default() -> Self {
        Self::Percent(25)
    }
}

impl Batch {
    /// A share is rounded down, so that it is never exceeded, but not to nothing.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count as usize,
            Self::Percent(percent) => (nodes * percent as usize / 100).max(1),
        }
    }
}

impl TryFrom<Value> for Batch {
    type Error = Invalid;

    fn try_from(value: Value) -> Result<Self, Invalid> {
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
        let batch = match text.strip_suffix('%') {
            Some(share) => share.trim_end().parse().ok().filter(|share| (1..=100).contains(share)).map(Self::Percent),
            None => text.parse().ok().filter(|count| *count > 0).map(Self::Count),
        };
        batch.ok_or_else(|| Invalid::new("expected a count above 0, or a whole share from 1% to 100%"))
    }
}

impl From<Batch> for Value {
    fn from(batch: Batch) -> Self {
        match batch {
            Batch::Count(count) => count.into(),
            Batch::Percent(percent) => format!("{percent}%").into(),
        }
    }
}

impl JsonSchema for Batch {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Batch".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["integer", "string"], "minimum": 1, "pattern": "^[0-9]+ ?%?$"})
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_batch_is_a_count_or_a_share_and_never_empty() {
        let size = |value| Batch::try_from(value).ok().map(|batch| batch.of(50));
        assert_eq!([json!(7), json!("7"), json!("25%"), json!("1 %")].map(size), [7, 7, 12, 1].map(Some));
        assert_eq!([json!(0), json!("0%"), json!("101%"), json!(0.25), json!(-1), json!([])].map(size), [None; 6]);
    }
}
