//! The labels that a publisher puts on a resource.

use std::collections::BTreeMap;

use crate::Invalid;
use crate::text::quote;

pub type Labels = BTreeMap<String, String>;

/// Labels are copied into every status, so they have to stay small.
pub(crate) fn check(labels: &Labels) -> Result<(), Invalid> {
    Invalid::unless(labels.len() <= 64, || format!("there are {}, over the limit of 64", labels.len()))?;
    labels.iter().try_for_each(|(key, value)| {
        Invalid::unless((1..=128).contains(&key.len()) && value.len() <= 256, || {
            format!("{} needs a key of 1 to 128 bytes and a value of at most 256", quote(key))
        })
    })
}
