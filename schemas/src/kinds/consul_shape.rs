//! What the kinds that embed Consul's own shapes have in common.
//!
//! Such a shape names the fields that pillion reads, in both of Consul's spellings, and passes
//! the rest through, so that a newer Consul needs no new pillion.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::Invalid;
use crate::key::checked_string;
use crate::text::{is_printable, quote};

pub(super) type Rest = Map<String, Value>;

/// Gives one spelling for all that Consul takes as the same key, such as `LocalBindPort` and `local_bind_port`.
pub fn fold_key(key: &str) -> String {
    folded_letters(key).collect()
}

fn folded_letters(key: &str) -> impl Iterator<Item = char> {
    key.chars().filter(|c| *c != '_').map(|c| c.to_ascii_lowercase())
}

/// Finds the field whose key [folds](fold_key) to `folded`.
pub fn field<'a>(fields: &'a Rest, folded: &str) -> Option<&'a Value> {
    fields.iter().find(|(key, _)| folded_letters(key).eq(folded.chars())).map(|(_, value)| value)
}

/// Gives one spelling to all the names that Consul takes as the same entry's.
///
/// Go lowers each letter by itself, to one letter. `str::to_lowercase` does otherwise for `İ` and a final `Σ`.
pub fn fold_name(name: &str) -> String {
    name.chars().filter_map(|c| c.to_lowercase().next()).collect()
}

/// Says whether this is one of Go's zero values, which Consul cannot tell from a field that was left out.
pub fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Bool(true) => false,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_zero),
    }
}

/// Reads a quoted boolean as Consul does, with Go's `strconv.ParseBool`.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// Says whether this key of `Meta` is kept for pillion's ownership marks.
pub fn is_reserved_meta_key(key: &str) -> bool {
    key.starts_with("pillion-")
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
    match keys.find(|key| is_reserved_meta_key(key)) {
        Some(key) => Err(Invalid::new(format!("{} is reserved, like every `pillion-` key", quote(key))).within("Meta")),
        None => Ok(()),
    }
}

/// A config entry's `Meta` must also leave room for the marks.
pub(super) fn check_entry_meta(meta: &BTreeMap<String, String>) -> Result<(), Invalid> {
    check_meta(meta.keys())?;
    let problem = match meta.iter().find(|(key, value)| key.len() > 128 || value.len() > 512) {
        _ if meta.len() > 62 => "there is room for 62 keys: Consul allows 64, and pillion needs two".into(),
        Some((key, _)) => format!("{} is over 128 bytes, or its value over 512", quote(key)),
        None => return Ok(()),
    };
    Err(Invalid::new(problem).within("Meta"))
}

/// Consul stores any name, but refuses a URL with a character that cannot be seen.
pub(super) fn check_visible(name: &ConsulName) -> Result<(), Invalid> {
    let problem = || {
        format!(
            "{} has a character that cannot be seen, which Consul refuses in a URL; remove it",
            quote(name.as_str())
        )
    };
    Invalid::unless(name.as_str().chars().all(is_printable), problem).map_err(|e| e.within("Name"))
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
