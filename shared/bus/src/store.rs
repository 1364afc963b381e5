//! Reading and writing one key.

use std::time::SystemTime;

use async_nats::header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_SEQUENCE};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::publish::PublishAck;
use async_nats::{HeaderMap, Message, Request, StatusCode};
use bytes::Bytes;
use futures::StreamExt;

use crate::connection::TIMEOUT;
use crate::layout::STATUS;
use crate::{Bus, Error, Stream};

const OPERATION: &str = "KV-Operation";

/// The last message under a key.
#[derive(Debug)]
pub struct Stored {
    pub key: String,
    pub revision: u64,
    /// When NATS stored it, by its own clock. Only a watch tells.
    pub at: Option<SystemTime>,
    /// `None` for a bucket's delete marker. It borrows the connection's read buffer: copy it to keep it.
    pub body: Option<Bytes>,
}

impl Stored {
    pub(crate) fn new(stream: Stream, key: &str, revision: u64, message: &Message) -> Self {
        let marked = message.headers.as_ref().is_some_and(|headers| headers.get(OPERATION).is_some());
        let body = (stream == Stream::Desired || !marked).then(|| message.payload.clone());
        Self { key: key.into(), revision, at: None, body }
    }
}

pub(crate) fn number_header(message: &Message, name: async_nats::HeaderName) -> Option<u64> {
    message.headers.as_ref()?.get_last(name)?.as_str().parse().ok()
}

impl Bus {
    /// Stores `body`, if the key is still at `expected` (0: it has no message). Returns the new revision.
    pub async fn write(&self, stream: Stream, key: &str, body: Bytes, expected: Option<u64>) -> Result<u64, Error> {
        self.store(stream, key, HeaderMap::new(), body, expected).await
    }

    /// Leaves a delete marker in a bucket, and returns its revision.
    pub async fn erase(&self, stream: Stream, key: &str, expected: u64) -> Result<u64, Error> {
        let mut headers = HeaderMap::new();
        headers.insert(OPERATION, "DEL");
        self.store(stream, key, headers, Bytes::new(), Some(expected)).await
    }

    /// Removes one message without a marker, so no subscriber hears of it. Returns false if it was gone, or replaced.
    pub async fn remove(&self, stream: Stream, revision: u64) -> Result<bool, Error> {
        let request = serde_json::json!({"seq": revision, "no_erase": true}).to_string();
        let subject = format!("$JS.API.STREAM.MSG.DELETE.{}", stream.name());
        match self.jetstream::<serde::de::IgnoredAny>(subject, Request::new().payload(request.into())).await {
            Err(error) if error.has_code(ErrorCode::SEQUENCE_NOT_FOUND) => Ok(false),
            // Which of the two codes it is depends on the server's version, and on where in its files the message was.
            Err(error)
                if error.has_code(ErrorCode::STREAM_MESSAGE_DELETE_FAILED)
                    && error.to_string().contains("no message found") =>
            {
                Ok(false)
            }
            removed => removed.map(|_| true),
        }
    }

    async fn store(
        &self,
        stream: Stream,
        key: &str,
        mut headers: HeaderMap,
        body: Bytes,
        expected: Option<u64>,
    ) -> Result<u64, Error> {
        if let Some(expected) = expected {
            headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, expected.to_string());
        }
        match self.jetstream::<PublishAck>(stream.subject(key), Request::new().headers(headers).payload(body)).await {
            Err(Error::NoResponders) => Err(Error::NoStream),
            ack => Ok(ack?.sequence),
        }
    }

    /// In a cluster the answer can be stale, so only a conditional write may rest on it. A replay is never stale.
    pub async fn read(&self, stream: Stream, key: &str) -> Result<Option<Stored>, Error> {
        let subject = format!("$JS.API.DIRECT.GET.{}.{}", stream.name(), stream.subject(key));
        let mut detour = self.begin_read(stream, &subject).await?;
        let reply = match &mut detour {
            Some(detour) => detour.request(&subject, &self.client.new_inbox()).await,
            None => self.request(subject.clone(), Request::new(), TIMEOUT).await,
        };
        let reply = match reply {
            Err(Error::NoResponders) => return Err(Error::NoStream),
            reply => reply?,
        };
        self.end_read(stream, &subject, detour.as_ref());
        let revision = match number_header(&reply, NATS_SEQUENCE) {
            Some(revision) => revision,
            None if reply.status == Some(StatusCode::NOT_FOUND) => return Ok(None),
            None => return Err(Error::other(reply.description.as_deref().unwrap_or("a read has no sequence"))),
        };
        Ok(Some(Stored::new(stream, key, revision, &reply)))
    }

    /// The bodies of statuses as they change. What changes during a disconnect is missed.
    pub async fn status_changes(&self, filter: &str) -> Result<impl futures::Stream<Item = Bytes> + use<>, Error> {
        let changes = self.client.subscribe(format!("{STATUS}{filter}")).await.map_err(Error::other)?;
        Ok(changes.map(|message| message.payload))
    }
}
