//! Clients and servers for the part of the Container Storage Interface that pillion speaks. They are generated from
//! `proto/csi.proto`, which is the place to start reading.
#![doc(hidden)]

use std::fmt;
use std::path::PathBuf;

use capability::Kind;

tonic::include_proto!("csi.v1");

/// What a plugin as a whole can announce.
pub mod plugin_can {
    pub const CONTROLLER_SERVICE: i32 = 1;
    /// Not every volume can be reached from every node.
    pub const VOLUME_ACCESSIBILITY_CONSTRAINTS: i32 = 2;
}

/// When a plugin can grow a volume.
pub mod expands {
    pub const ONLINE: i32 = 1;
    /// The volume must not be on any node.
    pub const OFFLINE: i32 = 2;
}

/// What a plugin's controller can announce.
pub mod controller_can {
    pub const CREATE_DELETE_VOLUME: i32 = 1;
    /// Volumes have to be attached.
    pub const PUBLISH_UNPUBLISH_VOLUME: i32 = 2;
    pub const LIST_VOLUMES: i32 = 3;
    /// It can attach read-only.
    pub const PUBLISH_READONLY: i32 = 8;
    pub const EXPAND_VOLUME: i32 = 9;
    /// It lists volumes with the nodes that they are attached to.
    pub const LIST_VOLUMES_PUBLISHED_NODES: i32 = 10;
    pub const VOLUME_CONDITION: i32 = 11;
    pub const GET_VOLUME: i32 = 12;
    /// It knows the access modes `SINGLE_NODE_SINGLE_WRITER` and `SINGLE_NODE_MULTI_WRITER`.
    pub const SINGLE_NODE_MULTI_WRITER: i32 = 13;
}

/// What a plugin's node can announce.
pub mod node_can {
    /// Volumes have to be staged.
    pub const STAGE_UNSTAGE_VOLUME: i32 = 1;
    pub const EXPAND_VOLUME: i32 = 3;
    pub const VOLUME_CONDITION: i32 = 4;
    pub const SINGLE_NODE_MULTI_WRITER: i32 = 5;
    pub const VOLUME_MOUNT_GROUP: i32 = 6;
}

impl Capabilities {
    pub fn of(numbers: &[i32]) -> Self {
        let listed = |&number| Capability { kind: Some(Kind::What(Numbered { number })) };
        Self { capabilities: numbers.iter().map(listed).collect() }
    }

    /// Adds one of [`expands`].
    pub fn and_expansion(mut self, number: i32) -> Self {
        self.capabilities.push(Capability { kind: Some(Kind::Expansion(Numbered { number })) });
        self
    }

    pub fn has(&self, number: i32) -> bool {
        self.capabilities.contains(&Capability { kind: Some(Kind::What(Numbered { number })) })
    }

    pub fn has_expansion(&self, number: i32) -> bool {
        self.capabilities.contains(&Capability { kind: Some(Kind::Expansion(Numbered { number })) })
    }
}

impl Capacity {
    pub fn at_least(required_bytes: i64) -> Option<Self> {
        Some(Self { required_bytes, limit_bytes: 0 })
    }
}

macro_rules! debug_without_secrets {
    ($($message:ident)*) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}
debug_without_secrets!(Attach Detach Stage Publish Validate NewVolume Expand Destroy NodeExpand);

/// Reads an endpoint such as `unix:///run/csi.sock`.
pub fn socket_path(endpoint: &str) -> Result<PathBuf, String> {
    let path = endpoint.strip_prefix("unix://").unwrap_or(endpoint);
    match path.len() {
        _ if !path.starts_with('/') => Err("expected unix:///PATH, with an absolute path".into()),
        0..=107 => Ok(path.into()),
        length => Err(format!("the socket's path is {length} bytes, and Linux allows 107")),
    }
}
