//! The NATS permissions that each use of a [`crate::Bus`] takes.

use std::collections::BTreeSet;

use crate::account::{ACCOUNT_INFO, STREAM_LIST};
use crate::domain::qualify;
use crate::provider::PING;
use crate::stream::STATUS;
use crate::{Consumer, Stream, rpc};

/// Any client gets its replies here, unless it is told otherwise.
pub const USUAL_INBOX: &str = "_INBOX";

/// The subjects that a user is allowed. Filters and addresses may hold wildcards.
#[derive(Debug, Default, serde::Serialize)]
pub struct Grants {
    pub publish: BTreeSet<String>,
    pub subscribe: BTreeSet<String>,
}

impl Grants {
    pub fn take_replies(&mut self, inbox: &str) {
        self.subscribe.insert(format!("{inbox}.>"));
    }

    /// NATS's `allow_responses` would be tighter, but it makes the server track every delivery of a replay.
    pub fn reply_to(&mut self, inbox: &str) {
        self.publish.insert(format!("{inbox}.>"));
    }

    /// Allows `incarnation` and `ensure`.
    pub fn inspect(&mut self, stream: Stream) {
        self.publish.insert(format!("$JS.API.STREAM.INFO.{}", stream.name()));
    }

    pub fn read(&mut self, stream: Stream, filter: &str) {
        self.publish.insert(format!("$JS.API.DIRECT.GET.{}.{}", stream.name(), stream.subject(filter)));
    }

    pub fn write(&mut self, stream: Stream, filter: &str) {
        self.publish.insert(stream.subject(filter));
    }

    pub fn watch(&mut self, stream: Stream, filter: &str, consumer: Consumer<'_>) {
        self.inspect(stream);
        let on = match consumer {
            Consumer::Named(name) => format!("{}.{name}", stream.name()),
            Consumer::Throwaway => format!("{}.*", stream.name()),
        };
        self.publish.extend([
            format!("$JS.API.CONSUMER.CREATE.{on}.{}", stream.subject(filter)),
            format!("$JS.API.CONSUMER.INFO.{on}"),
            format!("$JS.FC.{on}.*"),
        ]);
        if let Consumer::Named(_) = consumer {
            self.publish.insert(format!("$JS.API.CONSUMER.DELETE.{on}"));
        }
    }

    pub fn hear_statuses(&mut self, filter: &str) {
        self.subscribe.insert(format!("{STATUS}{filter}"));
    }

    /// Allows `call`, `tell`, `nudge` and `gather`.
    pub fn call(&mut self, address: &str) {
        self.publish.insert(rpc::subject(address));
    }

    pub fn listen(&mut self, address: &str) {
        self.subscribe.insert(rpc::subject(address));
    }

    pub fn announce(&mut self, service: &str) {
        self.subscribe.extend(["$SRV.*".into(), format!("$SRV.*.{service}"), format!("$SRV.*.{service}.*")]);
    }

    pub fn discover(&mut self) {
        self.publish.insert(PING.into());
    }

    /// Allows `set_up`, `account` and `remove`. Removing cannot be limited to some subjects.
    pub fn administer(&mut self, stream: Stream) {
        let verbs = ["INFO", "CREATE", "UPDATE", "MSG.DELETE"];
        self.publish.extend(verbs.map(|verb| format!("$JS.API.STREAM.{verb}.{}", stream.name())));
        self.publish.insert(stream.staging_subject());
        self.publish.extend([ACCOUNT_INFO, STREAM_LIST].map(String::from));
    }

    /// Allows all that is allowed so far through `domain` too. A leaf node checks that form, and the hub the usual one.
    pub fn extend_to(&mut self, domain: Option<&str>) {
        self.publish.extend(self.publish.clone().into_iter().map(|subject| qualify(domain, subject)));
    }
}
