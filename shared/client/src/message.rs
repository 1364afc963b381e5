//! Making desired messages, and publishing them.

use anyhow::bail;
use futures::StreamExt;
use pillion_bus::{Error, Stream, Write};
use pillion_schemas::{Change, Desired, Key};
use serde_json::{Value, json};

use crate::client::Client;
use crate::operations::destruction::DataFate;
use crate::stored::{StoredMessage, StoredResource, WITHDRAWN};
use crate::text::words;

/// Every message is acknowledged, because a newer nats-server drops bursts that are not.
const MAX_IN_FLIGHT: usize = 64;

/// What must be in the stream for a message to be published.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Precondition {
    None,
    /// The last message has this generation, or with 0 there is none. A delayed write then cannot replace a newer one.
    Generation(u64),
    /// The stream holds the message already, so it is only waited for.
    AlreadyStored(StoredMessage),
}

/// A valid desired message that is about to be published.
pub struct Message {
    pub key: Key,
    pub body: String,
    pub desired: Desired<Value>,
    /// Only the tombstone of a volume with `on_delete: destroy` has this.
    pub data: Option<DataFate>,
    pub(crate) precondition: Precondition,
}

impl Message {
    /// Makes a message that replaces `stored`, and nothing that was published after it.
    pub(crate) fn replacing(stored: Option<&StoredResource>, key: Key, desired: Desired<Value>) -> Self {
        let precondition = Precondition::Generation(stored.map_or(0, StoredResource::generation));
        Self { key, body: body_of(&desired).to_string(), desired, data: None, precondition }
    }

    /// A tombstone keeps the labels, so that selectors find it even if no service ever answers.
    pub(crate) fn tombstone(stored: Option<&StoredResource>, key: Key, change: Change<Value>) -> Self {
        let labels = stored.map(StoredResource::labels).unwrap_or_default();
        Self::replacing(stored, key, Desired { change, labels })
    }

    /// A withdrawal is a tombstone that nobody waits for, since no service serves the resource or has ever answered it.
    pub(crate) fn withdrawal(stored: &StoredResource, key: Key, change: Change<Value>) -> Self {
        let labels = [(WITHDRAWN.into(), "true".into())].into();
        Self::replacing(Some(stored), key, Desired { change, labels })
    }

    /// Lets the message in `stored`, which says the same, stand for this one.
    pub(crate) fn mark_unchanged(&mut self, stored: &StoredResource) {
        self.precondition = stored.message.clone().map_or(Precondition::Generation(0), Precondition::AlreadyStored);
    }

    pub fn is_unchanged(&self) -> bool {
        matches!(self.precondition, Precondition::AlreadyStored(_))
    }

    pub fn is_tombstone(&self) -> bool {
        !matches!(self.desired.change, Change::Apply(_))
    }

    pub fn is_withdrawal(&self) -> bool {
        self.is_tombstone() && self.desired.labels.contains_key(WITHDRAWN)
    }
}

pub fn body_of(Desired { change, labels }: &Desired<Value>) -> Value {
    let mut body = match change {
        Change::Apply(spec) => json!({"spec": spec}),
        Change::Delete => json!({"deleted": true}),
        Change::Orphan => json!({"deleted": true, "orphan": true}),
    };
    if !labels.is_empty() {
        body["labels"] = json!(labels);
    }
    body
}

impl Client {
    /// Publishes one message if the last one still has the generation `expected`, and returns the new generation.
    pub async fn publish(&self, key: &str, desired: &Desired<Value>, expected: u64) -> Result<u64, Error> {
        self.send(key, body_of(desired).to_string(), Some(expected)).await
    }

    /// Publishes a body as it is, on the terms of a [`Write`].
    pub async fn send(&self, key: &str, body: String, expected: Option<u64>) -> Result<u64, Error> {
        let write = Write { body: Some(body.into()), expected, author: self.author.as_deref() };
        self.bus.put(Stream::Desired, key, write).await
    }

    /// Publishes the messages in order, and returns their generations.
    pub async fn publish_all(&self, messages: &[Message]) -> anyhow::Result<Vec<u64>> {
        let publish = async |message: &Message| {
            let expected = match &message.precondition {
                Precondition::AlreadyStored(stored) => return Ok(stored.generation),
                Precondition::Generation(generation) => Some(*generation),
                Precondition::None => None,
            };
            self.send(&message.key.to_string(), message.body.clone(), expected).await
        };
        let Some((first, rest)) = messages.split_first() else { return Ok(Vec::new()) };
        // The stream is looked into only once it seems to be missing, so that `--force` needs no right but to publish.
        // With a subscriber on the subject, a missing stream shows as a timeout.
        let mut first_ack = publish(first).await;
        if matches!(first_ack, Err(Error::NoStream | Error::Timeout)) {
            self.bus.ensure(Stream::Desired).await?;
            first_ack = publish(first).await;
        }
        let other_acks = futures::stream::iter(rest).map(publish).buffered(MAX_IN_FLIGHT);
        let mut acks = futures::stream::iter([first_ack]).chain(other_acks);
        let mut generations = Vec::new();
        while let Some(ack) = acks.next().await {
            let (done, total) = (generations.len(), messages.len());
            let name = || words(&messages[done].key);
            match ack {
                Ok(generation) => generations.push(generation),
                Err(Error::Conflict) => bail!(
                    "{} was changed after it was read, and was left as it is (after {done} of {total}); see `pillion diff`, then run this again",
                    name()
                ),
                Err(error) => {
                    bail!("cannot send {} (after {done} of {total}; it is safe to run this again): {error}", name())
                }
            }
        }
        Ok(generations)
    }
}
