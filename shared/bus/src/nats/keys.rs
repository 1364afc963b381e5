//! Reading and writing one key.

use async_nats::header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_SEQUENCE};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::publish::PublishAck;
use async_nats::{HeaderMap, Message, Request, StatusCode};

use super::{Nats, TIMEOUT};
use crate::stream::AUTHOR;
use crate::{Error, Stored, Stream, Write};

const OPERATION: &str = "KV-Operation";

pub(super) fn stored(stream: Stream, key: &str, revision: u64, message: &Message) -> Stored {
    let header = |name: &str| message.headers.as_ref()?.get(name);
    let is_marker = header(OPERATION).is_some();
    let body = if is_marker && stream != Stream::Desired { None } else { Some(message.payload.clone()) };
    Stored { key: key.into(), revision, at: None, body, author: header(AUTHOR).map(ToString::to_string) }
}

pub(super) fn number_header(message: &Message, name: async_nats::HeaderName) -> Option<u64> {
    message.headers.as_ref()?.get_last(name)?.as_str().parse().ok()
}

impl Nats {
    pub(super) async fn delete_message(&self, stream: Stream, revision: u64) -> Result<bool, Error> {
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

    pub(super) async fn publish_key(
        &self,
        stream: Stream,
        key: &str,
        Write { body, expected, author }: Write<'_>,
    ) -> Result<u64, Error> {
        let mut headers = HeaderMap::new();
        if body.is_none() {
            headers.insert(OPERATION, "DEL");
        }
        if let Some(expected) = expected {
            headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, expected.to_string());
        }
        if let Some(author) = author {
            headers.insert(AUTHOR, author);
        }
        let request = Request::new().headers(headers).payload(body.unwrap_or_default());
        match self.jetstream::<PublishAck>(stream.subject(key), request).await {
            Err(Error::NoResponders) => Err(Error::NoStream),
            ack => Ok(ack?.sequence),
        }
    }

    pub(super) async fn direct_get(&self, stream: Stream, key: &str) -> Result<Option<Stored>, Error> {
        let subject = format!("$JS.API.DIRECT.GET.{}.{}", stream.name(), stream.subject(key));
        let mut lenient = self.begin_read(stream, &subject).await?;
        let reply = match &mut lenient {
            Some(lenient) => lenient.request(&self.in_domain(subject.clone()), &self.client.new_inbox()).await,
            None => self.send_request(subject.clone(), Request::new(), TIMEOUT).await,
        };
        let reply = match reply {
            Err(Error::NoResponders) => return Err(Error::NoStream),
            reply => reply?,
        };
        self.end_read(stream, &subject, lenient.as_ref());
        let revision = match number_header(&reply, NATS_SEQUENCE) {
            Some(revision) => revision,
            None if reply.status == Some(StatusCode::NOT_FOUND) => return Ok(None),
            None => return Err(Error::other(reply.description.as_deref().unwrap_or("a read has no sequence"))),
        };
        Ok(Some(stored(stream, key, revision, &reply)))
    }
}
