//! The message that a publisher sends to `pillion.desired.<kind>.<scope>.<name>`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::text::quote;
use crate::{Invalid, Key, Kind, Labels, decode, labels};

/// A valid message.
#[derive(Clone, Debug, PartialEq)]
pub struct Desired<Spec> {
    pub change: Change<Spec>,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change<Spec> {
    Apply(Spec),
    Delete,
    /// Stop managing the resource, and leave the world as it is.
    Orphan,
}

/// Desired state: either a `spec`, or `deleted: true`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Envelope<Spec> {
    /// If given, it must match the subject.
    kind: Option<String>,
    /// If given, it must match the subject.
    scope: Option<String>,
    /// If given, it must match the subject.
    name: Option<String>,
    /// What the resource should be.
    spec: Option<Spec>,
    /// Echoed in the status. At most 64, with keys of 128 bytes and values of 256.
    #[serde(default)]
    labels: Labels,
    /// Makes this message a tombstone.
    #[serde(default)]
    deleted: bool,
    /// With `deleted`: stop managing the resource, and leave the world as it is.
    #[serde(default)]
    orphan: bool,
}

impl<Spec: serde::de::DeserializeOwned> Desired<Spec> {
    /// Reads the body of a message that was sent for `key`.
    pub fn decode<K: Kind<Spec = Spec>>(key: &Key, body: &[u8]) -> Result<Self, Invalid> {
        Self::from_tree::<K>(key, &decode::tree(body)?)
    }

    pub(crate) fn from_tree<K: Kind<Spec = Spec>>(key: &Key, tree: &Value) -> Result<Self, Invalid> {
        let envelope: Envelope<Spec> = decode::typed(tree)?;
        for (field, given, subject) in [
            ("kind", &envelope.kind, key.kind.as_str()),
            ("scope", &envelope.scope, key.scope.as_str()),
            ("name", &envelope.name, key.name.as_str()),
        ] {
            if let Some(given) = given.as_deref().filter(|given| *given != subject) {
                let problem = format!("the body says {}, but the subject says `{subject}`", quote(given));
                return Err(Invalid::new(problem).within(field));
            }
        }
        K::check_key(key)?;
        labels::check(&envelope.labels).map_err(|e| e.within("labels"))?;

        let change = match (envelope.spec, envelope.deleted, envelope.orphan) {
            (Some(spec), false, false) => {
                K::check(key, &spec).map_err(|e| e.within("spec"))?;
                Change::Apply(spec)
            }
            (None, true, false) => Change::Delete,
            (None, true, true) => Change::Orphan,
            (_, false, true) => return Err(Invalid::new("`orphan` goes only with `deleted: true`")),
            (Some(_), true, _) => return Err(Invalid::new("it has both `spec` and `deleted: true`; send one")),
            (None, false, false) => {
                return Err(Invalid::new("it needs `spec` (`{}` for all defaults) or `deleted: true`"));
            }
        };
        Ok(Self { change, labels: envelope.labels })
    }
}
