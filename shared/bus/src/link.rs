//! What the server says apart from its replies: that the connection is up or down, and what it denies.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use async_nats::{Event, ServerError};
use tokio::sync::watch;

use crate::{Denial, Error};

/// Longer than the longest pause between two tries, so that a denial which lasts never looks healed.
const RECENT: Duration = Duration::from_secs(45);
const MOST_REMEMBERED: usize = 256;

#[derive(Default)]
pub(crate) struct Link {
    pub(crate) up: bool,
    /// Counts connections, so that a quick reconnect cannot pass unseen.
    pub(crate) number: u64,
    complaint: Option<String>,
    /// Counts denials. Permissions can be reloaded, so only one that follows a request can be its own.
    denials: u64,
    /// The subjects that could not be published to, each with its number and time.
    unpublished: HashMap<String, (u64, Instant)>,
    /// These stay lost until the next connection.
    unsubscribed: Vec<String>,
}

impl Link {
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
                Some(denial) if self.remember(&denial) => return tracing::warn!("{denial}"),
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

    /// Returns whether it is news.
    fn remember(&mut self, denial: &Denial) -> bool {
        self.denials += 1;
        match denial {
            Denial::Publish(subject) => {
                if self.unpublished.len() >= MOST_REMEMBERED {
                    self.unpublished.clear();
                }
                self.unpublished.insert(subject.clone(), (self.denials, Instant::now())).is_none()
            }
            Denial::Subscribe(subject) => {
                let is_news = self.unsubscribed.len() < MOST_REMEMBERED && !self.unsubscribed.contains(subject);
                self.unsubscribed.extend(is_news.then(|| subject.clone()));
                is_news
            }
        }
    }

    /// A subscription that is missing, and that a service cannot work without. It can without discovery.
    pub(crate) fn deafness(&self) -> Option<Denial> {
        self.unsubscribed.iter().find(|subject| !subject.starts_with("$SRV.")).cloned().map(Denial::Subscribe)
    }

    /// What keeps a service from its work. Calls to JetStream's API are left to their callers to judge.
    pub(crate) fn trouble(&self) -> Option<String> {
        if !self.up {
            return Some(format!("not connected to NATS: {}", self.complaint.as_deref().unwrap_or("no answer yet")));
        }
        let is_ours = |subject: &str| subject.starts_with("$KV.") || subject.starts_with("pillion.");
        let recent = self.unpublished.iter().filter(|(subject, (_, at))| is_ours(subject) && at.elapsed() < RECENT);
        let latest = recent.max_by_key(|(_, (number, _))| number).map(|(subject, _)| Denial::Publish(subject.clone()));
        self.deafness().or(latest).map(|denial| denial.to_string())
    }

    fn denial_since(&self, number: u64, subject: &str) -> Option<Denial> {
        let no_replies = self.unsubscribed.iter().find(|subject| subject.starts_with("_INBOX"));
        let unsent = self.unpublished.get(subject).filter(|(its, _)| *its > number);
        unsent.map(|_| Denial::Publish(subject.into())).or_else(|| no_replies.cloned().map(Denial::Subscribe))
    }
}

/// One unbroken connection. What was watched during it cannot be trusted after it.
pub struct Session {
    link: watch::Receiver<Link>,
    pub(crate) number: u64,
    denials: u64,
}

impl Session {
    pub(crate) fn current(receiver: &watch::Receiver<Link>) -> Result<Self, Error> {
        let link = receiver.borrow();
        let session = || Self { link: receiver.clone(), number: link.number, denials: link.denials };
        link.up.then(session).ok_or(Error::Disconnected)
    }

    pub async fn ended(&mut self) {
        let _ = self.link.wait_for(|link| !link.up || link.number != self.number).await;
    }

    /// Why what was sent to `subject`, since this value was made, did not go or cannot be answered.
    pub(crate) fn denial(&self, subject: &str) -> Option<Denial> {
        self.link.borrow().denial_since(self.denials, subject)
    }

    /// Waits until no reply to a request on `subject` can come. A denied request gets none.
    pub(crate) async fn hopeless(&mut self, subject: &str) -> Error {
        let (number, denials) = (self.number, self.denials);
        let is_over = |link: &Link| !link.up || link.number != number || link.denial_since(denials, subject).is_some();
        let _ = self.link.wait_for(is_over).await;
        self.denial(subject).map_or(Error::Disconnected, Error::Denied)
    }
}
