//! Reads the JSON that Go writes.

use serde::{Deserialize, Deserializer};

/// Go writes an empty list or map as null.
pub(crate) fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(reader: D) -> Result<T, D::Error> {
    Option::deserialize(reader).map(Option::unwrap_or_default)
}
