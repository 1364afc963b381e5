//! Who serves what, through NATS's own service discovery.

use std::collections::HashMap;

use async_nats::service::{PingResponse, Service, ServiceExt};
use bytes::Bytes;
use futures::StreamExt;
use pillion_schemas::Key;

use crate::{Bus, Error};

/// What one running service answers for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    /// Such as `pillion-resolver`.
    pub service: String,
    pub kind: String,
    /// A scope, or `*` for all.
    pub scope: String,
    /// Limits it to the names that start with this and a dot.
    pub name_prefix: Option<String>,
}

impl Provider {
    pub fn serves(&self, key: &Key) -> bool {
        let first = key.name.as_str().split('.').next();
        self.kind == key.kind.as_str()
            && (self.scope == "*" || self.scope == key.scope.as_str())
            && self.name_prefix.as_deref().is_none_or(|prefix| Some(prefix) == first)
    }

    fn from_pong(body: &[u8]) -> Option<Self> {
        let PingResponse { name, mut metadata, .. } = serde_json::from_slice(body).ok()?;
        name.starts_with("pillion-").then_some(Self {
            service: name,
            kind: metadata.remove("kind")?,
            scope: metadata.remove("scope")?,
            name_prefix: metadata.remove("name_prefix"),
        })
    }
}

/// Answers `$SRV.PING`, `$SRV.INFO` and `$SRV.STATS` for as long as the process runs.
pub struct Announcement(#[expect(dead_code, reason = "held for its subscriptions")] Service);

impl Bus {
    pub async fn announce(&self, provider: Provider) -> Result<Announcement, Error> {
        let mut metadata = HashMap::from([("kind".into(), provider.kind), ("scope".into(), provider.scope)]);
        metadata.extend(provider.name_prefix.map(|prefix| ("name_prefix".into(), prefix)));
        let started =
            self.client.service_builder().metadata(metadata).start(provider.service, env!("CARGO_PKG_VERSION"));
        started.await.map(Announcement).map_err(Error::other)
    }

    /// Asks once who is there. The answers have no end: stop reading when enough time has passed.
    pub async fn providers(&self) -> Result<impl futures::Stream<Item = Provider> + use<>, Error> {
        self.current_session()?;
        let inbox = self.client.new_inbox();
        let pongs = self.client.subscribe(inbox.clone()).await.map_err(Error::other)?;
        self.client.publish_with_reply("$SRV.PING", inbox, Bytes::new()).await.map_err(Error::other)?;
        Ok(pongs.filter_map(|pong| std::future::ready(Provider::from_pong(&pong.payload))))
    }
}
