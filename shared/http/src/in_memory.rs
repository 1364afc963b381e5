//! Where the simulation puts its model of an agent, in place of the network.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;

use reqwest::{Method, StatusCode};

use crate::Request;

/// The answer is `None` if the connection fails.
pub type InMemoryAgent = Arc<dyn Fn(Call) -> Pin<Box<dyn Future<Output = Option<Answer>> + Send>> + Send + Sync>;

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    /// These are the segments after `/v1`.
    pub path: Vec<String>,
    pub query: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub struct Answer {
    pub status: StatusCode,
    /// This stands for the header with the Raft index.
    pub index: u64,
    pub body: Vec<u8>,
}

impl<P> From<Request<'_, P>> for Call {
    fn from(Request { method, path, query, body, .. }: Request<'_, P>) -> Self {
        let path = path.iter().map(ToString::to_string).collect();
        Self { method, path, query: query.into_iter().map(|(name, value)| (name.into(), value)).collect(), body }
    }
}
