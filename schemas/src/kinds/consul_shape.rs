//! What the kinds that embed Consul's own shapes have in common.
//!
//! Such a shape names the fields that pillion reads, in both of Consul's spellings, and passes
//! the rest through, so that a newer Consul needs no new pillion.

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::Invalid;
use crate::key::checked_string;
use crate::text::quote;

pub(super) type Rest = Map<String, Value>;

/// One spelling for all that Consul takes as the same key: `LocalBindPort`, `local_bind_port`.
pub fn fold_key(key: &str) -> String {
    key.chars().filter(|c| *c != '_').map(|c| c.to_ascii_lowercase()).collect()
}

/// The field whose key [folds](fold_key) to `folded`.
pub fn field<'a>(fields: &'a Rest, folded: &str) -> Option<&'a Value> {
    fields.iter().find(|(key, _)| fold_key(key) == folded).map(|(_, value)| value)
}

/// Consul would honour a third spelling of a field that we read, while we would miss it.
pub(super) fn check_spelling(rest: &Rest, known: &[&str]) -> Result<(), Invalid> {
    for key in rest.keys() {
        if let Some(name) = known.iter().find(|name| fold_key(name) == fold_key(key)) {
            return Err(Invalid::new(format!("write {} as `{name}`", quote(key))));
        }
    }
    Ok(())
}

/// pillion marks what it owns in `Meta`, so a spec must not forge those marks.
pub(super) fn check_meta<'a>(mut keys: impl Iterator<Item = &'a String>) -> Result<(), Invalid> {
    match keys.find(|key| key.starts_with("pillion-")) {
        Some(key) => Err(Invalid::new(format!("{} is reserved, like every `pillion-` key", quote(key))).within("Meta")),
        None => Ok(()),
    }
}

/// Consul prints an empty list or map as null.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(reader: D) -> Result<T, D::Error> {
    Option::deserialize(reader).map(Option::unwrap_or_default)
}

/// Templates put ports in quotes, which Consul takes from its own files but not through its API.
pub(super) fn with_bare_ports<'de, D: Deserializer<'de>>(reader: D) -> Result<Rest, D::Error> {
    fn unquote(fields: &mut Rest) {
        for (key, value) in fields {
            match (fold_key(key).as_str(), value) {
                // The keys in these are the user's own.
                ("config" | "meta" | "header", _) => {}
                ("port" | "localbindport" | "localserviceport" | "listenerport" | "localpathport", value) => {
                    if let Some(port) = value.as_str().and_then(|text| text.parse::<u16>().ok()) {
                        *value = port.into();
                    }
                }
                (_, Value::Object(inner)) => unquote(inner),
                (_, Value::Array(items)) => items.iter_mut().filter_map(Value::as_object_mut).for_each(unquote),
                _ => {}
            }
        }
    }
    let mut rest = Rest::deserialize(reader)?;
    unquote(&mut rest);
    Ok(rest)
}

checked_string!(
    /// A name or id in Consul.
    ConsulName,
    |text| {
        Invalid::unless((1..=512).contains(&text.len()) && !text.contains(char::is_control), || {
            "must be 1 to 512 bytes, with no control characters".into()
        })?;
        // Consul cleans URL paths after decoding them, so such an id would address another object.
        Invalid::unless(text.split('/').all(|part| !matches!(part, "" | "." | "..")), || {
            format!("{} cannot be addressed in Consul's API: no part between slashes may be empty, `.` or `..`", quote(text))
        })
    }
);
