//! The handle that the other modules add their methods to.

use std::fmt::Display;

use pillion_bus::Bus;
use pillion_schemas::text::one_line;
use pillion_schemas::{AUTHOR_LIMIT, Status};

/// What a client tells its user while a call goes on.
pub enum Notice<'a> {
    Text(String),
    /// A wait has a new status for one of its `total` messages, of which `settled` have a verdict.
    Progress {
        settled: usize,
        total: usize,
        status: &'a Status,
    },
}

#[derive(Clone)]
pub struct Client {
    pub bus: Bus,
    pub(crate) consumer: Option<String>,
    /// The messages that this client publishes are signed with this name.
    pub(crate) author: Option<String>,
    pub(crate) notify: fn(Notice<'_>),
}

impl Client {
    pub fn new(bus: Bus, notify: fn(Notice<'_>)) -> Self {
        Self { bus, consumer: None, author: None, notify }
    }

    /// Makes a client for a service, whose NATS permissions allow only a consumer of this name. A listing replaces
    /// that consumer, so only one may run at a time.
    pub fn with_consumer(bus: Bus, name: String) -> Self {
        Self { bus, consumer: Some(name), author: None, notify: |_| {} }
    }

    pub fn signed(self, author: &str) -> Self {
        Self { author: Some(one_line(author, AUTHOR_LIMIT)).filter(|name| !name.is_empty()), ..self }
    }

    pub(crate) fn note(&self, text: impl Display) {
        (self.notify)(Notice::Text(text.to_string()));
    }
}
