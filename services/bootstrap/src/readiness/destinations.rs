//! Lists the services that a proxy sends requests to: a sidecar's upstreams, or those in a gateway's config entries.

use pillion_consul::{Consul, Permission, ScopedPermission};
use pillion_schemas::Fault;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Registration, Upstream};
use serde::Deserialize;

use super::rights::widest_needs;

#[derive(Debug, Default)]
pub(super) struct Destinations {
    /// These destinations are reached through the mesh, and known by name.
    pub(super) named: Vec<Destination>,
    /// The proxy's kind, or a wildcard, needs these rights of its token.
    pub(super) needs: Vec<ScopedPermission>,
    /// A gateway's listeners have these ports.
    pub(super) ports: Vec<u16>,
}

#[derive(Debug, Default)]
pub(super) struct Destination {
    pub(super) name: String,
    pub(super) tenancy: Tenancy,
    /// The datacenter is empty if it is the proxy's own.
    pub(super) datacenter: String,
    /// The mode of mesh gateways is set only if the proxy overrides that of the service.
    pub(super) gateway_mode: String,
    /// The name is that of a prepared query.
    pub(super) is_query: bool,
    /// Consul makes a listener on this port for this destination alone.
    pub(super) port: Option<u16>,
    /// The cluster is the user's own JSON, so Consul need not serve endpoints for it.
    pub(super) has_custom_cluster: bool,
}

/// The fields that name services, in the entries of every kind of gateway and of routes.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct EntryFields {
    kind: String,
    name: String,
    namespace: String,
    partition: String,
    port: i64,
    listeners: Option<Vec<EntryFields>>,
    services: Option<Vec<EntryFields>>,
    routes: Option<Vec<EntryFields>>,
    rules: Option<Vec<EntryFields>>,
}

/// A `bound-api-gateway` entry needs its own type, since its `Services` are a map.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct BoundApiGateway {
    listeners: Option<Vec<EntryFields>>,
}

fn each(blocks: &Option<Vec<EntryFields>>) -> &[EntryFields] {
    blocks.as_deref().unwrap_or_default()
}

/// Finds where a service is that was named from `home`. The open-source build writes `default` where nothing else
/// exists, and refuses to be asked about it.
fn tenancy_from(home: &Tenancy, proxy: &Registration, partition: &str, namespace: &str) -> Tenancy {
    let is_open_source = home.is_unset() && proxy.tenancy.is_unset();
    let [partition, namespace] =
        [partition, namespace].map(|name| Some(name).filter(|name| *name != "default" || !is_open_source));
    Tenancy::new(partition, namespace).or(home)
}

impl Destinations {
    /// `consul` must have the proxy's token, namespace and partition.
    pub(super) async fn of(consul: &Consul, proxy: &Registration) -> Result<Self, Fault> {
        let (mut all, home) = (Self::default(), consul.tenancy());
        let read = match proxy.kind.as_str() {
            "ingress-gateway" => all.read_ingress(consul, proxy).await,
            "api-gateway" => all.read_api_gateway(consul, proxy).await,
            "terminating-gateway" => all.read_terminating(consul, proxy).await,
            "mesh-gateway" => {
                all.needs.extend(widest_needs(home));
                Ok(())
            }
            _ => return Ok(Self::of_sidecar(home, proxy)),
        };
        match read {
            // The entry may name any service. The right to read it is among those that are asked about next.
            Err(fault) if fault.is_denial() => {
                // A terminating gateway has no use for the right to read those services.
                if proxy.kind != "terminating-gateway" {
                    all.needs.extend(widest_needs(home));
                }
            }
            read => read?,
        }
        Ok(all)
    }

    fn of_sidecar(home: &Tenancy, proxy: &Registration) -> Self {
        let mut all = Self::default();
        let Some(details) = &proxy.proxy else { return all };
        // A transparent proxy's upstreams are whichever services the intentions allow it.
        if details.mode == "transparent" {
            all.needs.extend(widest_needs(home));
        }
        // A peer's services are open to any mesh token.
        let is_in_catalog = |upstream: &&Upstream| {
            upstream.destination_peer.is_empty() && !upstream.centrally_configured && upstream.destination_name != "*"
        };
        for upstream in details.upstreams.iter().filter(is_in_catalog) {
            let own_mode = &upstream.mesh_gateway.mode;
            let has_custom_listener = upstream.config.contains_key("envoy_listener_json");
            all.named.push(Destination {
                name: upstream.destination_name.clone(),
                tenancy: tenancy_from(home, proxy, &upstream.destination_partition, &upstream.destination_namespace),
                datacenter: upstream.datacenter.clone(),
                gateway_mode: if own_mode.is_empty() { &details.mesh_gateway.mode } else { own_mode }.clone(),
                is_query: upstream.destination_type == "prepared_query",
                port: if has_custom_listener { None } else { port(upstream.local_bind_port) },
                has_custom_cluster: upstream.config.contains_key("envoy_cluster_json"),
            });
        }
        all
    }

    fn add(&mut self, home: &Tenancy, proxy: &Registration, service: &EntryFields, port: Option<u16>) {
        let tenancy = tenancy_from(home, proxy, &service.partition, &service.namespace);
        if service.name == "*" {
            self.needs.extend(widest_needs(&tenancy));
        } else {
            self.named.push(Destination { name: service.name.clone(), tenancy, port, ..Destination::default() });
        }
    }

    async fn read_ingress(&mut self, consul: &Consul, proxy: &Registration) -> Result<(), Fault> {
        let entry: EntryFields = consul.local_entry(&proxy.kind, &proxy.name).await?.unwrap_or_default();
        for listener in each(&entry.listeners) {
            self.ports.extend(port(listener.port));
            let services = each(&listener.services);
            let own_port = if services.len() == 1 { port(listener.port) } else { None };
            services.iter().for_each(|service| self.add(consul.tenancy(), proxy, service, own_port));
        }
        Ok(())
    }

    async fn read_api_gateway(&mut self, consul: &Consul, proxy: &Registration) -> Result<(), Fault> {
        self.needs.push(Permission::ReadMesh.within(consul.tenancy()));
        let entry: EntryFields = consul.local_entry(&proxy.kind, &proxy.name).await?.unwrap_or_default();
        self.ports.extend(each(&entry.listeners).iter().filter_map(|listener| port(listener.port)));
        // Consul keeps the routes that it has bound to a gateway in an entry of its own.
        let bound: BoundApiGateway = consul.local_entry("bound-api-gateway", &proxy.name).await?.unwrap_or_default();
        for route in each(&bound.listeners).iter().flat_map(|listener| each(&listener.routes)) {
            let home = tenancy_from(consul.tenancy(), proxy, &route.partition, &route.namespace);
            let route: EntryFields =
                consul.within(&home).local_entry(&route.kind, &route.name).await?.unwrap_or_default();
            let of_rules = each(&route.rules).iter().flat_map(|rule| each(&rule.services));
            of_rules.chain(each(&route.services)).for_each(|service| self.add(&home, proxy, service, None));
        }
        Ok(())
    }

    /// A terminating gateway holds each service's own certificate, and finds their instances outside the mesh.
    async fn read_terminating(&mut self, consul: &Consul, proxy: &Registration) -> Result<(), Fault> {
        let entry: EntryFields = consul.local_entry(&proxy.kind, &proxy.name).await?.unwrap_or_default();
        for service in each(&entry.services) {
            let tenancy = tenancy_from(consul.tenancy(), proxy, &service.partition, &service.namespace);
            let write = if service.name == "*" {
                Permission::WriteServices
            } else {
                Permission::WriteService(service.name.clone())
            };
            self.needs.extend([write, Permission::ReadNodes].map(|permission| permission.within(&tenancy)));
        }
        Ok(())
    }
}

fn port(number: i64) -> Option<u16> {
    u16::try_from(number).ok().filter(|port| *port != 0)
}
