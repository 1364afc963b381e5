//! The planner's input.

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::service_protocol;
use pillion_consul_config::marks::{Marks, OwnedEntry};
use pillion_consul_config::{Address, ImpliedTenancy, entry_id};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{Entry, IngressSpec};
use pillion_schemas::{Key, Stamp};

use crate::gateway::{self, Service};
use crate::history::Refusals;
use crate::peers::Peer;
use crate::store::StoredState;

/// All that the planner knows about one resource. Each map is keyed by a service's id.
pub(crate) struct Seen {
    pub(crate) key: Key,
    pub(crate) marks: Marks,
    pub(crate) implied: ImpliedTenancy,
    /// The services that the spec routes to.
    pub(crate) services: BTreeMap<String, Service>,
    pub(crate) stored: StoredState,
    /// The gateways that are the resource's own though the store has lost them.
    pub(crate) reclaimed: Vec<OwnedEntry>,
    /// The gateway under the spec's name.
    pub(crate) current: Option<ConfigEntry>,
    /// Whether another resource declares that gateway too, under another address.
    pub(crate) is_declared_twice: bool,
    /// The gateways that the resource may have left behind. They may include the current one, under an old address.
    pub(crate) others: Vec<ConfigEntry>,
    /// The defaults of the services whose protocols the resource manages, or did.
    pub(crate) defaults: BTreeMap<String, ConfigEntry>,
    /// Each partition of those services has one of these at most.
    pub(crate) proxy_defaults: Vec<ConfigEntry>,
    pub(crate) nearby: Nearby,
    /// The other resources that use those services, or the spec's.
    pub(crate) peers: BTreeMap<String, Vec<Peer>>,
    pub(crate) refusals: Refusals,
    /// The newest message that NATS is known to have lost, if the startup scan found no gateway of this resource.
    pub(crate) possible_deletion: Option<Stamp>,
    pub(crate) pacing: Pacing,
}

/// The entries that may rest on a service's protocol. They are read only if one is to change, or defaults are to go.
#[derive(Default)]
pub(crate) struct Nearby {
    pub(crate) gateways: Vec<ConfigEntry>,
    /// These are of other kinds, such as routes and intentions.
    pub(crate) dependents: Vec<ConfigEntry>,
    /// Whether Consul has kept some of either from the token.
    pub(crate) is_partial: bool,
}

#[derive(Default)]
pub(crate) struct Pacing {
    pub(crate) is_flapping: bool,
    pub(crate) delays_repair: bool,
    /// Whether a write would have to wait for the rate limit now.
    pub(crate) is_at_limit: bool,
    /// Whether the last round has done that waiting.
    pub(crate) is_reserved: bool,
}

impl Seen {
    /// Lists the gateways that were read for this resource, whoever owns them.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &ConfigEntry> {
        self.current.iter().chain(&self.others)
    }

    /// Makes the spec's gateway as it is to be written, with `entry` as its content.
    pub(crate) fn gateway(&self, spec: &IngressSpec, entry: Entry) -> ConfigEntry {
        let address = gateway::address(&self.key, spec, &self.implied);
        self.marks.put_on(&gateway::entry(address, entry, self.current.as_ref()))
    }

    /// Returns the id of an entry that a step writes.
    pub(crate) fn id_of(&self, entry: &ConfigEntry) -> String {
        self.implied.id(&Address::of(entry))
    }

    /// Returns the protocol that Consul has for the service now.
    pub(crate) fn protocol(&self, service: &str) -> String {
        let partition = Tenancy::split(service).0.partition;
        let is_its = |entry: &&ConfigEntry| Tenancy::split(&entry_id(entry)).0.partition == partition;
        service_protocol(self.defaults.get(service), self.proxy_defaults.iter().find(is_its))
    }

    pub(crate) fn peers_on(&self, service: &str) -> &[Peer] {
        self.peers.get(service).map_or(&[], Vec::as_slice)
    }
}
