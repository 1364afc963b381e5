//! Clients and servers for the part of the Container Storage Interface that pillion speaks. They are generated from
//! `proto/csi.proto`, which is the place to start reading.
#![doc(hidden)]

use std::fmt;
use std::path::PathBuf;

tonic::include_proto!("csi.v1");

/// A plugin with this capability has a controller.
pub const CONTROLLER_SERVICE: i32 = 1;
/// A controller with this capability has to attach volumes.
pub const PUBLISH_UNPUBLISH_VOLUME: i32 = 2;
/// A controller with this capability can attach read-only.
pub const PUBLISH_READONLY: i32 = 8;
/// A controller with this capability lists volumes with the nodes that they are attached to.
pub const LIST_VOLUMES_PUBLISHED_NODES: i32 = 10;
/// A node with this capability has to stage volumes.
pub const STAGE_UNSTAGE_VOLUME: i32 = 1;

impl Capabilities {
    pub fn of(numbers: &[i32]) -> Self {
        Self { capabilities: numbers.iter().map(|&number| Capability { what: Some(Numbered { number }) }).collect() }
    }

    pub fn has(&self, number: i32) -> bool {
        self.capabilities.iter().any(|capability| capability.what == Some(Numbered { number }))
    }
}

macro_rules! debug_without_secrets {
    ($($message:ident)*) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).field("volume_id", &self.volume_id).finish_non_exhaustive()
            }
        }
    )*};
}
debug_without_secrets!(Attach Detach Stage Publish);

/// Reads an endpoint such as `unix:///run/csi.sock`.
pub fn socket_path(endpoint: &str) -> Result<PathBuf, String> {
    let path = endpoint.strip_prefix("unix://").unwrap_or(endpoint);
    match path.len() {
        _ if !path.starts_with('/') => Err("expected unix:///PATH, with an absolute path".into()),
        0..=107 => Ok(path.into()),
        length => Err(format!("the socket's path is {length} bytes, and Linux allows 107")),
    }
}
