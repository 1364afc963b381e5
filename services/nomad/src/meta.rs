//! Whose value a node's image meta holds. It does no I/O.
//!
//! What a pin replaced is recorded in the node's meta too, by the same write. So it needs no other store, and no
//! crash can part the two.

use std::collections::BTreeMap;

use pillion_nomad_api::{NodeMeta, image_key, image_unset};
use pillion_schemas::kinds::image::{Role, Version};
use pillion_schemas::{Fault, Reason};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct PinRecord {
    format: u32,
    /// While the key still holds this, nobody else has set it.
    wrote: String,
    /// The operator had set this through the API. If it is not set, the agent's configuration counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaced: Option<String>,
    /// If this is not set, `wrote` is the operator's own value, given back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pin: Option<Pin>,
}

/// How a pinned image was chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub(crate) template: String,
    pub(crate) version: Option<Version>,
    /// NATS stored the resolver's answer at this time, in milliseconds since 1970.
    #[serde(default)]
    pub(crate) answered_at: u64,
}

#[derive(Debug, PartialEq)]
pub struct ImageMeta {
    role: Role,
    /// New proxies get this image.
    pub effective: String,
    /// They would get this one, had pillion never written.
    pub own: String,
    pub(crate) pin: Option<Pin>,
    replaced: Option<String>,
}

pub type MetaWrite = BTreeMap<String, String>;

pub fn record_key(role: Role) -> String {
    image_key(role).replace("connect.", "pillion.")
}

impl ImageMeta {
    pub fn read(meta: &NodeMeta, role: Role) -> Result<Self, Fault> {
        let (key, record_key) = (image_key(role), record_key(role));
        let unreadable = || {
            let message = format!("the meta `{record_key}` is damaged, or from a newer pillion");
            let hint = format!("Upgrade, or set `{key}` yourself and run `nomad node meta apply -unset {record_key}`");
            Fault::stalled(Reason::StateUnavailable, message).with_hint(hint)
        };
        let parse =
            |text: &String| serde_json::from_str::<PinRecord>(text).ok().filter(|record| record.format == FORMAT);
        let record = match meta.dynamic.get(&record_key) {
            Some(Some(text)) => Some(parse(text).ok_or_else(unreadable)?),
            _ => None,
        };
        let (configured, dynamic) = (meta.configured.get(key), meta.dynamic.get(key));
        let unset = || image_unset(role);
        let effective = meta.effective(key);
        let (replaced, pin) = match (record, effective) {
            // Unsetting a pin by hand takes the configured value with it, which is never what was meant.
            (Some(PinRecord { replaced, .. }), None) => (replaced, None),
            (Some(PinRecord { replaced, pin, wrote, .. }), Some(value)) if dynamic.is_some() && wrote == *value => {
                (replaced, pin)
            }
            (_, Some(value)) => ((effective != configured).then(|| value.clone()), None),
            (None, None) => return Err(unset()),
        };
        let effective = effective.cloned().unwrap_or_default();
        let own = replaced.as_ref().or(configured).ok_or_else(unset)?.clone();
        Ok(Self { role, effective, own, pin, replaced })
    }

    /// Returns the write that pins `image`, unless the node has that pin already.
    pub(crate) fn pinning(&self, image: &str, pin: Pin) -> Option<MetaWrite> {
        let is_same = |held: &Pin| held.template == pin.template && held.version == pin.version;
        (self.effective != image || !self.pin.as_ref().is_some_and(is_same)).then(|| self.write(image, Some(pin)))
    }

    /// Nomad's API cannot restore a meta key to the value in the agent's configuration, and a null would remove that
    /// value too. So the value is written back as dynamic meta.
    pub(crate) fn restoring(&self) -> Option<MetaWrite> {
        (self.effective != self.own).then(|| self.write(&self.own, None))
    }

    fn write(&self, value: &str, pin: Option<Pin>) -> MetaWrite {
        let record = PinRecord { format: FORMAT, wrote: value.into(), replaced: self.replaced.clone(), pin };
        [(image_key(self.role).into(), value.into()), (record_key(self.role), serde_json::json!(record).to_string())]
            .into()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    const KEY: &str = "connect.sidecar_image";

    /// A node's meta, changed as Nomad changes it.
    pub(crate) struct Meta(pub(crate) NodeMeta);

    impl Meta {
        pub(crate) fn configured(value: &str) -> Self {
            let mut meta = Self(NodeMeta::default());
            meta.configure(value);
            meta
        }

        pub(crate) fn configure(&mut self, value: &str) {
            self.0.configured.insert(KEY.into(), value.into());
        }

        pub(crate) fn apply(&mut self, write: Option<MetaWrite>) {
            self.0.dynamic.extend(write.into_iter().flatten().map(|(key, value)| (key, Some(value))));
        }

        pub(crate) fn setting(&self) -> ImageMeta {
            ImageMeta::read(&self.0, Role::Sidecar).unwrap()
        }

        fn pin(&mut self, image: &str) {
            self.apply(
                self.setting().pinning(image, Pin { template: self.setting().own, version: None, answered_at: 0 }),
            );
        }

        fn undo(&mut self) -> String {
            self.apply(self.setting().restoring());
            self.setting().effective
        }
    }

    #[test]
    fn the_operators_value_outlives_any_number_of_pins() {
        let mut meta = Meta::configured("file");
        assert_eq!(meta.setting().restoring(), None);
        meta.pin("one");
        meta.pin("two");
        meta.configure("edited");
        assert_eq!(meta.undo(), "edited");
        // What was given back is still known to be ours, so it does not hide the file for ever.
        meta.configure("edited again");
        assert_eq!(meta.undo(), "edited again");

        meta.pin("three");
        meta.apply(Some([(KEY.into(), "by hand".into())].into()));
        assert_eq!((meta.setting().pin, meta.setting().restoring()), (None, None));
        meta.pin("four");
        assert_eq!(meta.undo(), "by hand");
    }

    #[test]
    fn the_first_format_is_read_and_a_newer_one_is_left_alone() {
        let with = |value: Option<&str>, record: &str| {
            let mut meta = Meta::configured("file").0;
            meta.dynamic
                .extend([(KEY.into(), value.map(Into::into)), ("pillion.sidecar_image".into(), Some(record.into()))]);
            ImageMeta::read(&meta, Role::Sidecar)
        };
        let first =
            r#"{"format":1,"wrote":"e:1","replaced":"own","pin":{"template":"own","version":"1.14.5"},"later":0}"#;
        let setting = with(Some("e:1"), first).unwrap();
        assert_eq!((setting.own.as_str(), setting.pin.unwrap().version), ("own", "1.14.5".parse().ok()));
        assert_eq!(with(None, first).unwrap().restoring().unwrap()[KEY], "own");
        assert_eq!(with(Some("e:1"), r#"{"format":2,"wrote":"e:1"}"#).unwrap_err().reason, Reason::StateUnavailable);
    }
}
