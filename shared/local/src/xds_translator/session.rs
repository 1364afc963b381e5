//! The state of one xDS stream. It turns Consul's whole sets of resources into changes, and does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use pillion_envoy::proto::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse, Resource, ResourceType,
};

use super::resources::upgrade;

/// What to send after a message from either side.
#[derive(Default)]
pub(super) struct Outgoing {
    pub(super) to_consul: Option<DiscoveryRequest>,
    pub(super) to_client: Option<DeltaDiscoveryResponse>,
}

#[derive(Default)]
pub(super) struct Session {
    /// A client need only name its node in its first request.
    node: Option<Vec<u8>>,
    subscriptions: BTreeMap<ResourceType, Subscription>,
}

impl Session {
    /// An ACK or a NACK changes nothing here: Envoy logs what it rejects, and Consul 1.8 would not act on it.
    pub(super) fn on_request(&mut self, request: DeltaDiscoveryRequest) -> Outgoing {
        self.node = self.node.take().or(request.node);
        let Some(resource_type) = ResourceType::ALL.into_iter().find(|known| known.v3_url() == request.type_url) else {
            // Consul, too, ignores a type that it does not serve.
            return Outgoing::default();
        };
        let mut to_consul = None;
        let subscription = self.subscriptions.entry(resource_type).or_insert_with(|| {
            // Consul sends every resource of a type, whichever names are asked for, so it is only asked once.
            let (node, type_url) = (self.node.clone(), resource_type.v2_url());
            to_consul = Some(DiscoveryRequest { node, type_url, ..Default::default() });
            Subscription {
                is_wildcard: request.resource_names_subscribe.is_empty(),
                client_versions: request.initial_resource_versions,
                ..Default::default()
            }
        });
        for name in request.resource_names_unsubscribe {
            subscription.client_versions.remove(&name);
            subscription.names.remove(&name);
        }
        for name in request.resource_names_subscribe {
            // The protocol has a subscription answered even if the client should still have the resource.
            subscription.client_versions.remove(&name);
            subscription.names.insert(name);
        }
        Outgoing { to_consul, to_client: subscription.next_response(resource_type) }
    }

    pub(super) fn on_response(&mut self, response: DiscoveryResponse) -> anyhow::Result<Outgoing> {
        let (&resource_type, subscription) = self
            .subscriptions
            .iter_mut()
            .find(|(subscribed, _)| subscribed.v2_url() == response.type_url)
            .with_context(|| format!("Consul sent {}, which was not asked for", response.type_url))?;
        let mut resources = BTreeMap::new();
        for v2 in &response.resources {
            let resource = upgrade(resource_type, &v2.value)?;
            resources.insert(resource.name.clone(), resource);
        }
        subscription.resources = Some(resources);
        let to_client = subscription.next_response(resource_type);

        if let (ResourceType::Cluster, Some(changes)) = (resource_type, &to_client) {
            self.resend_endpoints_of(&changes.resources);
        }
        let ack = DiscoveryRequest {
            node: self.node.clone(),
            type_url: response.type_url,
            version_info: response.version_info,
            response_nonce: response.nonce,
            error_detail: None,
        };
        Ok(Outgoing { to_consul: Some(ack), to_client })
    }

    /// Envoy does not use a changed cluster until it has had its endpoints again, and does not ask for them.
    /// Consul follows clusters with endpoints, so it is enough to forget that these were sent.
    fn resend_endpoints_of(&mut self, clusters: &[Resource]) {
        if let Some(endpoints) = self.subscriptions.get_mut(&ResourceType::Endpoints) {
            for cluster in clusters {
                endpoints.client_versions.remove(&cluster.name);
            }
        }
    }
}

/// What the client wants and has of one type of resource.
#[derive(Default)]
struct Subscription {
    /// A first request that names no resource subscribes to all, whatever their type.
    is_wildcard: bool,
    names: BTreeSet<String>,
    /// What Consul last sent, by name. It is `None` while Consul is silent.
    resources: Option<BTreeMap<String, Resource>>,
    client_versions: BTreeMap<String, String>,
    responses_sent: u64,
}

impl Subscription {
    /// Returns the response that brings the client up to date, if it needs one.
    fn next_response(&mut self, resource_type: ResourceType) -> Option<DeltaDiscoveryResponse> {
        let current = self.resources.as_ref()?;
        let changed: Vec<Resource> = current
            .values()
            .filter(|resource| self.is_wildcard || self.names.contains(&resource.name))
            .filter(|resource| self.client_versions.get(&resource.name) != Some(&resource.version))
            .cloned()
            .collect();
        let removed: Vec<String> =
            self.client_versions.keys().filter(|name| !current.contains_key(*name)).cloned().collect();
        // The client waits for a first response, even if there is nothing to put in it.
        if changed.is_empty() && removed.is_empty() && self.responses_sent > 0 {
            return None;
        }
        self.client_versions.retain(|name, _| current.contains_key(name));
        self.client_versions.extend(changed.iter().map(|resource| (resource.name.clone(), resource.version.clone())));
        self.responses_sent += 1;
        Some(DeltaDiscoveryResponse {
            type_url: resource_type.v3_url(),
            nonce: self.responses_sent.to_string(),
            resources: changed,
            removed_resources: removed,
        })
    }
}
