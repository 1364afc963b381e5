//! Who serves what, as NATS's own service discovery tells it.

use std::collections::HashMap;

use async_nats::service::PingResponse;

pub(crate) const PING: &str = "$SRV.PING";

/// What one running service answers for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    /// The program's name, such as `pillion-resolver`.
    pub service: String,
    pub version: String,
    /// The instance tells the process from its replicas.
    pub instance: String,
    pub kind: String,
    /// The scope is `*` for a service that serves all.
    pub scope: String,
    /// A prefix limits the service to the names that start with this and a dot.
    pub name_prefix: Option<String>,
    /// The service waits for the lease, or has yet to look at each resource, so an old status may no longer be true.
    pub is_standing_by: bool,
}

impl Provider {
    pub(crate) fn metadata(&self) -> HashMap<String, String> {
        let fields = [
            ("kind", Some(self.kind.as_str())),
            ("scope", Some(&self.scope)),
            ("instance", Some(&self.instance)),
            ("name_prefix", self.name_prefix.as_deref()),
            ("standby", self.is_standing_by.then_some("true")),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect()
    }

    pub(crate) fn from_pong(body: &[u8]) -> Option<Self> {
        let PingResponse { name, version, mut metadata, .. } = serde_json::from_slice(body).ok()?;
        name.starts_with("pillion-").then_some(Self {
            service: name,
            version,
            instance: metadata.remove("instance").unwrap_or_default(),
            kind: metadata.remove("kind")?,
            scope: metadata.remove("scope")?,
            name_prefix: metadata.remove("name_prefix"),
            is_standing_by: metadata.contains_key("standby"),
        })
    }
}
