//! A way around a stored message that cannot be delivered.
//!
//! The server stores any header, but the client library drops the connection on one that is
//! malformed, such as a name with a space. Every new snapshot would meet that message again, and
//! one careless publisher would stop a service. So after snapshots have died twice with their
//! connection, the next is read through JetStream's JSON interface, which is slow but tolerant.

use std::collections::{HashMap, VecDeque};

use async_nats::Request;
use async_nats::jetstream::ErrorCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::{Bus, Error, Stored, Stream};

/// For each consumer's name, the connections on which its snapshot began and did not end.
#[derive(Default)]
pub(crate) struct Detours(Mutex<HashMap<String, Vec<u64>>>);

impl Detours {
    /// Notes that a snapshot begins, and says whether it should take the detour.
    pub(crate) fn begin(&self, name: &str, connection: u64) -> bool {
        let mut all = self.0.lock();
        let connections = all.entry(name.into()).or_default();
        if !connections.contains(&connection) {
            connections.push(connection);
        }
        connections.len() > 2 && all.remove(name).is_some()
    }

    pub(crate) fn end(&self, name: &str) {
        self.0.lock().remove(name);
    }
}

#[derive(Deserialize)]
struct Reply {
    message: Message,
}

#[derive(Deserialize)]
struct Message {
    subject: String,
    seq: u64,
    time: String,
    #[serde(default)]
    data: String,
}

impl Bus {
    /// The desired messages that match `filter`, oldest first, one request each.
    pub(crate) async fn read_one_by_one(&self, filter: &str) -> Result<VecDeque<Stored>, Error> {
        tracing::warn!(
            "snapshots keep ending with the connection; a message may have a malformed header, so reading one by one"
        );
        let (stream, mut all) = (Stream::Desired, VecDeque::<Stored>::new());
        loop {
            let from = all.back().map_or(1, |last| last.revision + 1);
            let query = serde_json::json!({"seq": from, "next_by_subj": stream.subject(filter)}).to_string();
            let subject = format!("$JS.API.STREAM.MSG.GET.{}", stream.name());
            let message = match self.jetstream::<Reply>(subject, Request::new().payload(query.into())).await {
                Err(error) if error.has_code(ErrorCode::NO_MESSAGE_FOUND) => return Ok(all),
                reply => reply?.message,
            };
            let key = message.subject.trim_start_matches(stream.prefix()).into();
            let body = BASE64_STANDARD.decode(message.data).map_err(Error::other)?;
            let at = Some(humantime::parse_rfc3339(&message.time).map_err(Error::other)?);
            all.push_back(Stored { key, revision: message.seq, at, body: Some(body.into()) });
        }
    }
}
