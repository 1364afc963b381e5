//! What the server says apart from its replies: that the connection is up or down, and what it denies.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::{Event, ServerError};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::domain::unqualify;
use crate::{Denial, Error, PROBE, Stream};

/// A denial is reported for longer than the longest pause between two tries, so that a denial which lasts never looks
/// healed.
const RECENT: Duration = Duration::from_secs(45);
const MAX_DENIALS: usize = 256;

#[derive(Default)]
pub struct ConnectionState {
    pub(crate) up: bool,
    /// Connections are numbered, so that a quick reconnect cannot pass unseen.
    pub(crate) number: u64,
    complaint: Option<String>,
    /// Denials are numbered. Permissions can be reloaded, so only one that follows a request can be its own.
    denials: u64,
    /// The subjects that could not be published to, each with its denial's number and time.
    denied_publishes: HashMap<String, (u64, Instant)>,
    /// Denied subscriptions stay lost until the next connection.
    denied_subscriptions: Vec<String>,
}

/// A service that is denied these subjects works on: it keeps no history, and takes a lease only when that expires.
fn is_optional(subject: &str) -> bool {
    let is_probe = subject.starts_with("pillion.rpc.") && subject.split('.').nth(4) == Some(PROBE);
    is_probe || unqualify(subject).starts_with(Stream::History.prefix())
}

impl ConnectionState {
    pub(crate) fn note(&mut self, event: Event) {
        let complaint = match event {
            Event::Connected => {
                tracing::info!("connected to NATS");
                *self = Self { up: true, number: self.number + 1, ..Self::default() };
                return;
            }
            Event::Disconnected | Event::Closed => {
                self.up = false;
                "the connection is down".into()
            }
            Event::ServerError(ServerError::Other(text)) => match Denial::in_complaint(&text) {
                Some(denial) if self.remember(&denial) && !is_optional(denial.subject()) => {
                    return tracing::warn!("{denial}");
                }
                Some(_) => return,
                None => text,
            },
            Event::ServerError(error) => error.to_string(),
            Event::ClientError(error) => error.to_string(),
            _ => return,
        };
        if self.complaint.as_ref() != Some(&complaint) {
            tracing::warn!("NATS: {complaint}");
            self.complaint = Some(complaint);
        }
    }

    /// Returns whether the denial is new.
    fn remember(&mut self, denial: &Denial) -> bool {
        self.denials += 1;
        match denial {
            Denial::Publish(subject) => {
                if self.denied_publishes.len() >= MAX_DENIALS {
                    self.denied_publishes.clear();
                }
                self.denied_publishes.insert(subject.clone(), (self.denials, Instant::now())).is_none()
            }
            Denial::Subscribe(subject) => {
                let is_new =
                    self.denied_subscriptions.len() < MAX_DENIALS && !self.denied_subscriptions.contains(subject);
                if is_new {
                    self.denied_subscriptions.push(subject.clone());
                }
                is_new
            }
        }
    }

    /// Finds a denied subscription that a service cannot work without. It can work without discovery.
    pub(crate) fn denied_subscription(&self) -> Option<Denial> {
        let is_needed = |subject: &&String| !subject.starts_with("$SRV.") && !is_optional(subject);
        self.denied_subscriptions.iter().find(is_needed).cloned().map(Denial::Subscribe)
    }

    /// Says what keeps a service from its work. Calls to JetStream's API are left to their callers to judge.
    pub(crate) fn problem(&self) -> Option<String> {
        if !self.up {
            return Some(format!("not connected to NATS: {}", self.complaint.as_deref().unwrap_or("no answer yet")));
        }
        let is_ours = |subject: &str| {
            (unqualify(subject).starts_with("$KV.") || subject.starts_with("pillion.")) && !is_optional(subject)
        };
        let recent =
            self.denied_publishes.iter().filter(|(subject, (_, at))| is_ours(subject) && at.elapsed() < RECENT);
        let latest = recent.max_by_key(|(_, (number, _))| number).map(|(subject, _)| Denial::Publish(subject.clone()));
        self.denied_subscription().or(latest).map(|denial| denial.to_string())
    }

    fn denial_since(&self, number: u64, subject: &str) -> Option<Denial> {
        if self.denials == 0 {
            return None;
        }
        let no_replies = self.denied_subscriptions.iter().find(|subject| subject.starts_with("_INBOX"));
        let is_denied = |subject: &String| self.denied_publishes.get(subject).is_some_and(|(its, _)| *its > number);
        let unsent = [subject.into(), unqualify(subject)].into_iter().find(is_denied);
        unsent.map(Denial::Publish).or_else(|| no_replies.cloned().map(Denial::Subscribe))
    }
}

/// One unbroken connection. What was watched during it cannot be trusted after it.
pub struct Session {
    state: watch::Receiver<ConnectionState>,
    pub(crate) number: u64,
    denials: u64,
}

impl Session {
    pub(crate) fn current(receiver: &watch::Receiver<ConnectionState>) -> Result<Self, Error> {
        let state = receiver.borrow();
        if !state.up {
            return Err(Error::Disconnected);
        }
        Ok(Self { state: receiver.clone(), number: state.number, denials: state.denials })
    }

    /// Waits for a connection.
    pub(crate) async fn next(mut receiver: watch::Receiver<ConnectionState>) -> Self {
        while receiver.wait_for(|state| state.up).await.is_ok() {
            if let Ok(session) = Self::current(&receiver) {
                return session;
            }
        }
        std::future::pending().await
    }

    pub async fn ended(&mut self) {
        let _ = self.state.wait_for(|state| !state.up || state.number != self.number).await;
    }

    /// Says why what was sent to `subject`, since this value was made, did not go or cannot be answered.
    pub(crate) fn denial(&self, subject: &str) -> Option<Denial> {
        self.state.borrow().denial_since(self.denials, subject)
    }

    /// Waits until no reply to a request on `subject` can come. A denied request gets none.
    pub(crate) async fn unanswerable(&mut self, subject: &str) -> Error {
        let (number, denials) = (self.number, self.denials);
        let is_over = |state: &ConnectionState| {
            !state.up || state.number != number || state.denial_since(denials, subject).is_some()
        };
        let _ = self.state.wait_for(is_over).await;
        self.denial(subject).map_or(Error::Disconnected, Error::Denied)
    }
}
