//! `entry`: one of Consul's config entries, of any kind.

mod known;

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use known::EntryKind;

use super::consul_shape::{Rest, check_entry_meta, check_visible, field, fold_key};
use super::{ConsulName, Kind, Tenancy, envoy_rules, is_default};
use crate::text::quote;
use crate::{Invalid, Key, Reason, SecretName, Segment, Warning, decode};

pub struct Entry;

impl Kind for Entry {
    const NAME: &'static str = "entry";
    const SUMMARY: &'static str = "A config entry of any kind in Consul, kept as declared.";
    const SCOPE: &'static str = "primary datacenter";
    const SERVED_BY: &'static str = "pillion serve ingress --datacenter {scope}";

    type Spec = EntrySpec;
    type Result = EntryResult;

    fn check(_: &Key, spec: &EntrySpec) -> Result<(), Invalid> {
        let fields = Rest::from(spec.entry.clone());
        check_entry(&fields).map_err(|e| e.within("entry"))?;
        check_secrets(&spec.secrets, &fields).map_err(|e| e.within("secrets"))
    }

    fn warnings(spec: &EntrySpec) -> Vec<Warning> {
        let fields = Rest::from(spec.entry.clone());
        let kind = kind_of(&fields);
        if EntryKind::of(&kind) != EntryKind::Other {
            // Consul stores any word as a protocol, and takes one that it does not know for TCP.
            let protocol = field(&fields, "protocol").and_then(Value::as_str).unwrap_or_default();
            let lowercase = protocol.to_lowercase();
            let is_known = matches!(lowercase.as_str(), "" | "tcp") || is_http_like(&lowercase);
            let doubt = format!("the protocol {} is none of tcp, http, http2 and grpc", quote(protocol));
            return Vec::from_iter((!is_known).then(|| Warning::new(Reason::Unsupported, doubt)));
        }
        let is_slip = |known: &&EntryKind| (1..=2).contains(&strsim::damerau_levenshtein(known.name(), &kind));
        let meant = EntryKind::KNOWN.iter().find(is_slip);
        let doubt =
            |meant: &EntryKind| format!("the kind {} is unknown; did you mean `{}`?", quote(&kind), meant.name());
        Vec::from_iter(meant.map(|meant| Warning::new(Reason::Unsupported, doubt(meant))))
    }
}

/// Says whether Consul can route and split the requests of this protocol.
pub fn is_http_like(protocol: &str) -> bool {
    matches!(protocol, "http" | "http2" | "grpc")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EntrySpec {
    /// The entry, in Consul's own shape, in snake_case or CamelCase, with its `Kind` and `Name`.
    #[schemars(with = "Rest")]
    pub entry: PackedFields,
    /// Take over an entry that was written by hand or by another installation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adopt: bool,
    /// For a field of the entry, such as `PrivateKey`, the file in the service's `--secrets-dir` that holds its value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, SecretName>,
}

/// An entry's fields as JSON text. Thousands of specs may wait for their turn, and parsed ones take ten times the room.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Rest", into = "Rest")]
pub struct PackedFields(Box<str>);

impl From<Rest> for PackedFields {
    fn from(fields: Rest) -> Self {
        Self(Value::from(fields).to_string().into())
    }
}

impl From<PackedFields> for Rest {
    fn from(packed: PackedFields) -> Self {
        serde_json::from_str(&packed.0).unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EntryResult {
    /// The entry's `ModifyIndex` in Consul.
    pub modify_index: u64,
    /// What Consul says of an API gateway or a route.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Condition {
    /// Such as `Accepted` or `Bound`.
    pub r#type: String,
    /// `True`, `False` or `Unknown`.
    pub status: String,
    pub reason: String,
    pub message: String,
    /// The gateway that it is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub gateway: String,
    /// The listener that it is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub listener: String,
}

/// Reads an entry's `Kind`, in lower case.
pub fn kind_of(fields: &Rest) -> String {
    field(fields, "kind").and_then(Value::as_str).unwrap_or_default().to_lowercase()
}

/// Reads an entry's `Name`, which a kind with only one entry may leave out.
pub fn name_of(fields: &Rest) -> Option<String> {
    match field(fields, "name") {
        Some(Value::String(name)) if !name.is_empty() => Some(name.clone()),
        Some(Value::Number(name)) => Some(name.to_string()),
        _ => EntryKind::of(&kind_of(fields)).only_name().map(Into::into),
    }
}

/// Tells whether the text has a private key in PEM.
pub fn holds_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY-----")
}

fn check_entry(fields: &Rest) -> Result<(), Invalid> {
    let mut keys = BTreeSet::new();
    if let Some(again) = fields.keys().find(|key| !keys.insert(fold_key(key))) {
        return Err(Invalid::new(format!("{} appears twice, in two spellings", quote(again))));
    }
    let kind = kind_of(fields);
    Invalid::unless(!kind.is_empty(), || "the entry needs a `Kind`, as text".into())?;
    kind.parse::<Segment>().map_err(|e| e.within("Kind"))?;
    let kind = EntryKind::of(&kind);
    Invalid::unless(kind != EntryKind::BoundApiGateway, || "only Consul itself writes a `bound-api-gateway`".into())?;
    let name = name_of(fields).ok_or_else(|| Invalid::new("the entry needs a `Name`, as text"))?;
    if let Some(only) = kind.only_name().filter(|only| *only != name) {
        return Err(Invalid::new(format!("a {} entry can only be called `{only}`", kind.name())).within("Name"));
    }
    check_visible(&name.parse::<ConsulName>().map_err(|e| e.within("Name"))?)?;
    Tenancy::check(fields)?;
    if let Some(meta) = field(fields, "meta").filter(|meta| !meta.is_null()) {
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let meta: Rest = decode::typed(meta).map_err(|e| e.within("Meta"))?;
        check_entry_meta(&meta.into_iter().map(|(key, value)| (key, text(value))).collect())?;
    }
    use EntryKind::{HttpRoute, IngressGateway, Intentions, Router, Splitter};
    if matches!(kind, Router | Splitter | Intentions | IngressGateway | HttpRoute) {
        envoy_rules::check(fields)?;
    }
    let is_key = |key: &str| kind == EntryKind::InlineCertificate && fold_key(key) == "privatekey";
    match fields.iter().find(|(key, value)| (is_key(key) && !value.is_null()) || holds_private_key(&value.to_string()))
    {
        Some((key, _)) => Err(Invalid::new(INLINE_KEY).within(key)),
        None => Ok(()),
    }
}

const INLINE_KEY: &str = "a private key must not cross the bus; put it in a file in the service's --secrets-dir, and name that file in an `entry` resource, as in `secrets: {PrivateKey: front-key}`";

/// One more mark in `Meta` lists the secrets' fields and files.
fn check_secrets(secrets: &BTreeMap<String, SecretName>, fields: &Rest) -> Result<(), Invalid> {
    let mark_bytes: usize = secrets.iter().map(|(path, name)| path.len() + name.as_str().len() + 2).sum();
    Invalid::unless(mark_bytes <= 512, || "the fields' and files' names may have about 500 bytes in all".into())?;
    let meta_keys = field(fields, "meta").and_then(Value::as_object).map_or(0, Rest::len);
    Invalid::unless(secrets.is_empty() || meta_keys <= 61, || "with secrets, `Meta` has room for 61 keys".into())?;
    secrets.keys().try_for_each(|path| check_secret(path, fields))
}

/// A secret's path has the keys of blocks, joined by dots.
fn check_secret(path: &str, fields: &Rest) -> Result<(), Invalid> {
    let is_key = |key: &str| !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
    // The text is not quoted: it may be the secret itself.
    Invalid::unless(path.split('.').take(9).count() <= 8 && path.split('.').all(is_key), || {
        "each key is a field's name, such as `PrivateKey` or `JSONWebKeySet.Local.JWKS`".into()
    })?;
    let keys = Vec::from_iter(path.split('.').map(fold_key));
    Invalid::unless(!["kind", "name", "namespace", "partition", "meta"].contains(&keys[0].as_str()), || {
        format!("{} cannot be a secret", quote(path))
    })?;
    let mut block = fields;
    for (depth, key) in (1..).zip(&keys) {
        match field(block, key) {
            None | Some(Value::Null) => break,
            Some(Value::Object(inner)) if depth < keys.len() => block = inner,
            Some(_) => return Err(Invalid::new(format!("the entry already has a value at {}", quote(path)))),
        }
    }
    Ok(())
}
