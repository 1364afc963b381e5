//! Builds a request to an agent.

use std::time::Duration;

use pillion_schemas::{Fault, Reason};
use reqwest::Method;

const BLOCKING_WAIT: Duration = Duration::from_secs(60);

/// `P` is the product's type of ACL permission.
pub struct Request<'a, P> {
    pub(crate) method: Method,
    pub(crate) path: &'a [&'a str],
    pub(crate) query: Vec<(&'a str, String)>,
    pub(crate) body: Vec<u8>,
    /// The server may hold the request this long on purpose.
    pub(crate) blocks_for: Duration,
    /// A denial names these permissions.
    pub permissions: Vec<P>,
    /// Consul's client adds its namespace and partition to a scoped request.
    pub is_scoped: bool,
}

impl<'a, P> Request<'a, P> {
    /// `path` holds the segments after `/v1`. Each is escaped, so a name stays one segment.
    pub fn new(method: Method, path: &'a [&'a str]) -> Self {
        let (query, body, permissions) = Default::default();
        Self { method, path, query, body, permissions, blocks_for: Duration::ZERO, is_scoped: false }
    }

    pub fn get(path: &'a [&'a str]) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn scoped(self) -> Self {
        Self { is_scoped: true, ..self }
    }

    pub fn needs(mut self, permission: P) -> Self {
        self.permissions.push(permission);
        self
    }

    pub fn query(mut self, name: &'a str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub fn optional_query(self, name: &'a str, value: Option<impl ToString>) -> Self {
        match value {
            Some(value) => self.query(name, value),
            None => self,
        }
    }

    /// Makes this a blocking query, which waits up to a minute for the Raft index to pass `index`, unless that is 0.
    pub fn after(mut self, index: u64) -> Self {
        if index == 0 {
            return self;
        }
        // The server adds up to a sixteenth, so that its clients do not all come back at once.
        self.blocks_for = BLOCKING_WAIT + BLOCKING_WAIT / 16;
        self.query("index", index).query("wait", format!("{}s", BLOCKING_WAIT.as_secs()))
    }

    pub fn json(self, body: &impl serde::Serialize) -> Result<Self, Fault> {
        match serde_json::to_vec(body) {
            Ok(body) => Ok(Self { body, ..self }),
            Err(error) => Err(Fault::stalled(Reason::InvalidMessage, error.to_string())),
        }
    }
}
