//! What can go wrong on the bus, in words that name the fix.

use async_nats::jetstream::{self, ErrorCode};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Settings(String),
    #[error("cannot connect to NATS at {servers}: {cause}; {fix}")]
    Connect { servers: String, cause: String, fix: &'static str },
    /// A write that was under way may still land.
    #[error("the connection to NATS is down")]
    Disconnected,
    /// A write may still land.
    #[error("no answer on NATS in time")]
    Timeout,
    #[error("{0}")]
    Denied(Denial),
    #[error(
        "pillion's streams do not exist, and NATS denied this user the right to make them; run `pillion setup` as an admin"
    )]
    NotSetUp,
    #[error(
        "nothing on NATS answers; run `pillion setup`, and check that JetStream is on, or on a leaf node, that --js-domain names the hub's"
    )]
    NoResponders,
    #[error("pillion's streams do not exist yet; run `pillion setup`")]
    NoStream,
    #[error("someone else wrote first")]
    Conflict,
    #[error("the watch broke: {0}")]
    WatchBroken(&'static str),
    #[error("NATS refused: {0}")]
    Refused(jetstream::Error),
    #[error("{0}")]
    Other(String),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error("NATS denied this user the right to publish to `{0}`; `pillion permissions` prints what each role needs")]
    Publish(String),
    #[error("NATS denied this user the right to subscribe to `{0}`; `pillion permissions` prints what each role needs")]
    Subscribe(String),
}

impl Denial {
    pub(crate) fn subject(&self) -> &str {
        let (Self::Publish(subject) | Self::Subscribe(subject)) = self;
        subject
    }

    pub(crate) fn in_complaint(text: &str) -> Option<Self> {
        let (action, rest) = text.split_once("Permissions Violation for ")?.1.split_once('"')?;
        let subject = rest.split('"').next()?.into();
        Some(if action.starts_with("Subscription") { Self::Subscribe(subject) } else { Self::Publish(subject) })
    }
}

impl Error {
    pub(crate) fn other(cause: impl std::fmt::Display) -> Self {
        Self::Other(format!("NATS: {cause}"))
    }

    pub(crate) fn has_code(&self, code: ErrorCode) -> bool {
        matches!(self, Self::Refused(error) if error.error_code() == code)
    }
}

impl From<jetstream::Error> for Error {
    fn from(error: jetstream::Error) -> Self {
        /// A cluster answers this when two conditional writes are in flight at once.
        const CONCURRENT_WRITE: ErrorCode = ErrorCode(10164);
        match error.error_code() {
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE | CONCURRENT_WRITE => Self::Conflict,
            ErrorCode::STREAM_NOT_FOUND => Self::NoStream,
            _ => Self::Refused(error),
        }
    }
}
