use async_nats::jetstream::{self, ErrorCode};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Settings(String),
    #[error("cannot connect to NATS at {servers}: {cause}; start it, or set --nats (NATS_URL)")]
    Connect { servers: String, cause: String },
    /// A write that was under way may still land.
    #[error("the connection to NATS is down")]
    Disconnected,
    /// A write may still land.
    #[error("no answer on NATS in time")]
    Timeout,
    #[error("NATS denied the request: {0}")]
    Denied(String),
    #[error("nothing on NATS answers; run `pillion setup`, and check that JetStream is on")]
    NoResponders,
    #[error("pillion's streams do not exist yet; run `pillion setup`, or start a service")]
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
        /// What a cluster answers when two conditional writes are in flight at once.
        const CONCURRENT_WRITE: ErrorCode = ErrorCode(10164);
        match error.error_code() {
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE | CONCURRENT_WRITE => Self::Conflict,
            ErrorCode::STREAM_NOT_FOUND => Self::NoStream,
            _ => Self::Refused(error),
        }
    }
}
