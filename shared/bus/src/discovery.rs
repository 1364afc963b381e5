//! Who serves what, through NATS's own service discovery.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::service::{PingResponse, Service, ServiceExt};
use bytes::Bytes;
use futures::StreamExt;
use pillion_schemas::Key;

use crate::{Bus, Error};

pub(crate) const PING: &str = "$SRV.PING";

/// What one running service answers for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    /// Such as `pillion-resolver`.
    pub service: String,
    pub version: String,
    /// Tells the process from its replicas.
    pub instance: String,
    pub kind: String,
    /// A scope, or `*` for all.
    pub scope: String,
    /// Limits it to the names that start with this and a dot.
    pub name_prefix: Option<String>,
    /// It waits for the lease, or has yet to look at each resource, so an old status may no longer be true.
    pub is_standing_by: bool,
}

impl Provider {
    pub fn serves(&self, key: &Key) -> bool {
        let first = key.name.as_str().split('.').next();
        self.kind == key.kind.as_str()
            && (self.scope == "*" || self.scope == key.scope.as_str())
            && self.name_prefix.as_deref().is_none_or(|prefix| Some(prefix) == first)
    }

    fn from_pong(body: &[u8]) -> Option<Self> {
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

/// Answers `$SRV.PING`, `$SRV.INFO` and `$SRV.STATS` until it is withdrawn.
pub struct Announcement(Service);

impl Announcement {
    pub async fn withdraw(self) -> Result<(), Error> {
        self.0.stop().await.map_err(Error::other)
    }
}

impl Bus {
    pub async fn announce(&self, provider: Provider) -> Result<Announcement, Error> {
        let mut metadata = HashMap::from([
            ("kind".into(), provider.kind),
            ("scope".into(), provider.scope),
            ("instance".into(), provider.instance),
        ]);
        metadata.extend(provider.name_prefix.map(|prefix| ("name_prefix".into(), prefix)));
        metadata.extend(provider.is_standing_by.then(|| ("standby".into(), "true".into())));
        let started = self.client.service_builder().metadata(metadata).start(provider.service, provider.version);
        started.await.map(Announcement).map_err(Error::other)
    }

    /// Who answers within `patience`. It ends early once `is_enough` has said so of an answer.
    pub async fn providers(
        &self,
        patience: Duration,
        mut is_enough: impl FnMut(&Provider) -> bool,
    ) -> Result<Vec<Provider>, Error> {
        let (mut session, inbox) = (self.current_session()?, self.client.new_inbox());
        let pongs = self.client.subscribe(inbox.clone()).await.map_err(Error::other)?;
        self.client.publish_with_reply(PING, inbox, Bytes::new()).await.map_err(Error::other)?;
        let (mut pongs, mut all) = (std::pin::pin!(pongs.take_until(tokio::time::sleep(patience))), Vec::new());
        loop {
            // Silence says nothing if it was our own connection that broke, or if we may not ask.
            let pong = tokio::select! {
                biased;
                why = session.hopeless(PING) => return Err(why),
                pong = pongs.next() => pong,
            };
            match pong.map(|pong| Provider::from_pong(&pong.payload)) {
                None => return Ok(all),
                Some(None) => {}
                Some(Some(provider)) => {
                    let is_last = is_enough(&provider);
                    all.push(provider);
                    if is_last {
                        return Ok(all);
                    }
                }
            }
        }
    }
}
