//! Recognises the listeners and endpoints that a probe waits for in Consul's responses. It does no I/O.

use std::collections::BTreeSet;

use bytes::Bytes;
use prost::{DecodeError, Message};

use crate::proto::{Any, ResourceType};

/// The parts of a proxy's configuration that a probe can wait for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct XdsResources {
    pub listener_ports: BTreeSet<u16>,
    /// A cluster counts as served once it has an endpoint, healthy or not.
    pub clusters: BTreeSet<String>,
}

impl XdsResources {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Takes a resource that Consul has served out of this set. `type_url` is that of the response.
    pub(super) fn remove_served(&mut self, type_url: &str, resource: &Any) -> Result<(), DecodeError> {
        let is_type = |known: ResourceType| type_url == known.v2_url() || type_url == known.v3_url();
        if is_type(ResourceType::Listener) {
            let socket = Listener::decode(&resource.value[..])?.address.and_then(|address| address.socket);
            let port = socket.map(|socket| socket.port);
            self.listener_ports.retain(|wanted| Some(u32::from(*wanted)) != port);
        } else if is_type(ResourceType::Endpoints) {
            let ClusterLoadAssignment { cluster, localities } = Message::decode(&resource.value[..])?;
            if localities.iter().any(|locality| !locality.endpoints.is_empty()) {
                // An upstream's own settings put a hash and `~` before its cluster's name.
                self.clusters.remove(cluster.rsplit('~').next().unwrap_or_default());
            }
        }
        Ok(())
    }
}

#[derive(Message)]
struct Listener {
    #[prost(message, optional, tag = "2")]
    address: Option<Address>,
}

#[derive(Message)]
struct Address {
    #[prost(message, optional, tag = "1")]
    socket: Option<SocketAddress>,
}

#[derive(Message)]
struct SocketAddress {
    #[prost(uint32, tag = "3")]
    port: u32,
}

#[derive(Message)]
struct ClusterLoadAssignment {
    #[prost(string, tag = "1")]
    cluster: String,
    #[prost(message, repeated, tag = "2")]
    localities: Vec<Locality>,
}

#[derive(Message)]
struct Locality {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    endpoints: Vec<Bytes>,
}
