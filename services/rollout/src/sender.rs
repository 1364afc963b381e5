//! Publishing children, and reading those that the watches cannot tell of.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use pillion_bus::{Consumer, Error, Stored, Stream};
use pillion_client::Client;
use pillion_client::text::words;
use pillion_schemas::{Fault, Key, Reason, Segment};
use pillion_sys::failpoint;

use crate::cache::Cache;
use crate::pings::agent_of;

const MAX_IN_FLIGHT: usize = 64;

pub(crate) struct Sender {
    pub(crate) client: Client,
    pub(crate) cache: Arc<Cache>,
}

/// A child's key, its next message, and the generation that this replaces.
pub(crate) type Replacement = (Key, String, u64);

fn bus_fault(error: Error) -> Fault {
    match error {
        Error::Denied(_) => Fault::stalled(Reason::NatsDenied, error.to_string()),
        _ => Fault::passing(Reason::StateUnavailable, format!("cannot reach the nodes' resources: {error}")),
    }
}

impl Sender {
    /// A message that is not sent because the cache was out of date is no failure: the next plan knows better.
    pub(crate) async fn send_all(&self, rollout: &Key, messages: Vec<Replacement>) -> Result<(), Fault> {
        let client = &self.client.clone().signed(&words(rollout));
        let each = futures::stream::iter(messages).map(|message| self.send(client, message));
        each.buffer_unordered(MAX_IN_FLIGHT).try_collect().await.map_err(bus_fault)
    }

    async fn send(&self, client: &Client, (key, body, mut replaces): Replacement) -> Result<(), Error> {
        if replaces == 0 && self.cache.known.lock().child(&key).is_none() {
            // The cache has only children, so the name may be another resource's, or have an old tombstone.
            replaces = self.read(&key).await?;
            let known = self.cache.known.lock();
            if known.child(&key).is_some() || !known.nodes.contains_key(&key.scope) {
                return Ok(());
            }
        }
        match client.send(&key.to_string(), body.clone(), Some(replaces)).await {
            Ok(revision) => {
                let stored = Stored { key: key.to_string(), revision, at: None, body: Some(body.into()), author: None };
                self.cache.update(&key, |child| {
                    if revision > child.generation() {
                        child.set_message(stored);
                    }
                });
                failpoint("after a child");
                Ok(())
            }
            Err(Error::Conflict) => self.read(&key).await.map(drop),
            Err(error) => Err(error),
        }
    }

    /// Notices what `pillion node forget` and `pillion gc` have removed, since no watch hears of that.
    pub(crate) async fn read_all(&self, keys: Vec<Key>) -> Result<(), Fault> {
        let each = futures::stream::iter(keys).map(|key| async move { self.read(&key).await.map(drop) });
        each.buffer_unordered(MAX_IN_FLIGHT).try_collect().await.map_err(bus_fault)
    }

    async fn drop_if_forgotten(&self, node: &Segment) -> Result<(), Error> {
        let heard_at = || self.cache.known.lock().nodes.get(node).map(|facts| facts.heard_at);
        let (before, agent) = (heard_at(), agent_of(node).map(|agent| agent.to_string()).unwrap_or_default());
        // After a loss of NATS, a node's status is missing until its agent has written it back.
        let is_recovering = self.cache.known.lock().is_recovering();
        if before.is_none() || is_recovering || self.client.bus.read(Stream::Status, &agent).await?.is_some() {
            return Ok(());
        }
        // A read can be stale, and nothing would bring the node back. A listing cannot.
        let mut is_there = false;
        self.client.bus.replay(Stream::Status, &agent, Consumer::Throwaway, |_| is_there = true).await?;
        if !is_there && heard_at() == before {
            self.cache.take_node(node.as_str(), None);
        }
        Ok(())
    }

    /// Brings a child and its node up to date in the cache, and returns the generation that NATS has for the child.
    async fn read(&self, key: &Key) -> Result<u64, Error> {
        let cached = self.cache.known.lock().child(key).map(|child| child.stored.generation());
        let id = key.to_string();
        let (found, ()) = futures::try_join!(self.client.get(&id), self.drop_if_forgotten(&key.scope))?;
        let generation = found.generation();
        // A read may be stale, or have been overtaken by a watch, so it replaces nothing that is newer.
        let is_news = |known: u64| generation > known || (generation == 0 && known == cached.unwrap_or_default());
        let now_cached = self.cache.known.lock().child(key).map(|child| child.stored.clone());
        let is_unchanged = now_cached.as_ref().map_or(found.message.is_none() && found.status().is_none(), |known| {
            known.generation() == generation && known.status() == found.status()
        });
        if !is_unchanged && is_news(now_cached.map_or(0, |known| known.generation())) {
            self.cache.update(key, |child| *child = found);
        }
        Ok(generation)
    }
}
