//! Putting secrets into an entry's fields, and keeping them out of whatever leaves the process.

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_schemas::SecretName;
use pillion_schemas::kinds::entry::{EntryKind, holds_private_key};
use serde_json::Value;

use crate::Difference;
use crate::fields::{Fields, path_to};
use crate::marks::secret_fields;
use crate::shape::respell_path;

/// For each field's path, the file that holds its value.
pub type SecretFields = BTreeMap<String, SecretName>;

const HIDDEN: &str = "<secret>";

pub fn insert(entry: &mut ConfigEntry, path: &str, secret: &str) {
    let mut keys = respell_path(&entry.kind, path);
    let Some(last) = keys.pop() else { return };
    let mut block = &mut entry.fields;
    for key in keys {
        let inner = block.entry(key).or_insert(Value::Null);
        if inner.is_null() {
            *inner = Fields::new().into();
        }
        let Some(inner) = inner.as_object_mut() else { return };
        block = inner;
    }
    block.insert(last, secret.into());
}

/// Takes out the fields that the marks call secrets, and every private key. Returns the paths of all that it took.
pub fn remove(entry: &mut ConfigEntry) -> Vec<String> {
    fn visit(block: &mut Fields, above: &str, named: &[String], taken: &mut Vec<String>) {
        block.retain(|key, value| {
            let path = path_to(above, key);
            if let Some(inner) = value.as_object_mut() {
                visit(inner, &path, named, taken);
                return true;
            }
            let is_secret = named.contains(&path) || holds_private_key(&value.to_string());
            taken.extend(is_secret.then_some(path));
            !is_secret
        });
    }
    let (named, mut taken) = (paths(entry), Vec::new());
    visit(&mut entry.fields, "", &named, &mut taken);
    taken
}

/// Replaces each secret value with a word, so that only the fact of a difference is left.
pub fn hide<'a>(sides: impl Iterator<Item = &'a ConfigEntry>, differences: &mut [Difference]) {
    let named = Vec::from_iter(sides.flat_map(paths));
    for Difference { path, before, after } in differences {
        let is_named = named.iter().any(|secret| secret == path || secret.starts_with(&format!("{path}.")));
        for value in [before, after] {
            if !value.is_null() && (is_named || holds_private_key(&value.to_string())) {
                *value = HIDDEN.into();
            }
        }
    }
}

fn paths(entry: &ConfigEntry) -> Vec<String> {
    let always = (EntryKind::of(&entry.kind) == EntryKind::InlineCertificate).then(|| "PrivateKey".into());
    secret_fields(entry).into_keys().chain(always).collect()
}

/// Tells whether a message, which may have been cut short, has some part of the secret.
pub fn is_quoted_in(message: &str, secret: &str) -> bool {
    // Consul's own words about a key may have those of its PEM header.
    let [message, secret] =
        [message, secret].map(|text| text.to_lowercase().replace("private key", "").replace("certificate", ""));
    pillion_sys::redact::quotes(&message, &secret)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::differences;
    use crate::marks::mark_secrets;

    #[test]
    fn a_secret_goes_in_by_any_spelling_and_is_hidden_or_taken_out_again() {
        let named = SecretFields::from([("json_web_key_set.local.jwks".into(), "keys".parse().unwrap())]);
        let fields = json!({"Kind": "jwt-provider", "Name": "a", "Issuer": "-----BEGIN EC PRIVATE KEY-----hush"});
        let mut entry: ConfigEntry = serde_json::from_value(fields).unwrap();
        mark_secrets(&mut entry, &named);
        insert(&mut entry, "json_web_key_set.local.jwks", "hush");
        assert_eq!(entry.fields["JSONWebKeySet"], json!({"Local": {"JWKS": "hush"}}));

        let mut shown = differences(None, &entry);
        hide([&entry].into_iter(), &mut shown);
        assert!(shown.len() == 4 && !json!(shown).to_string().contains("hush"), "{shown:?}");
        assert_eq!(remove(&mut entry), ["Issuer", "JSONWebKeySet.Local.JWKS"]);
        assert!(!json!(entry).to_string().contains("hush"));
    }

    #[test]
    fn a_secret_is_found_in_a_message_that_was_cut_short() {
        assert!(is_quoted_in("cannot parse \"0f0e0d0c-0b...", "0f0e0d0c-0b0a-4908"));
        assert!(is_quoted_in("invalid mode \"pin\"", "pin"));
        assert!(is_quoted_in(r#"invalid duration "hunter2\"SEC\\RET""#, r#"hunter2"SEC\RET"#));
        assert!(!is_quoted_in("private key does not match public key", "-----BEGIN PRIVATE KEY-----\nMIIE"));
    }
}
