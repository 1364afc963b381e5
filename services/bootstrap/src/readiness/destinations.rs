//! The services that a proxy sends requests to: a sidecar's upstreams, or those in a gateway's entries.

use pillion_consul::{Consul, Need, Permission};
use pillion_schemas::Fault;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Registration, Upstream};
use serde::Deserialize;

use super::rights::widest_needs;

#[derive(Debug, Default)]
pub(super) struct Destinations {
    /// Those that are reached through the mesh, and known by name.
    pub(super) named: Vec<Destination>,
    /// What the proxy's kind, or a wildcard, takes of its token.
    pub(super) needs: Vec<Need>,
    /// The ports of a gateway's listeners.
    pub(super) ports: Vec<u16>,
}

#[derive(Debug, Default)]
pub(super) struct Destination {
    pub(super) name: String,
    pub(super) tenancy: Tenancy,
    /// Empty for the proxy's own.
    pub(super) datacenter: String,
    /// The mode of mesh gateways, if the proxy overrides that of the service.
    pub(super) gateway_mode: String,
    /// `name` is that of a prepared query.
    pub(super) is_query: bool,
    /// The port of the listener that Consul makes for it alone, if it has one.
    pub(super) port: Option<u16>,
    /// Its cluster is the user's own JSON, so Consul need not serve endpoints for it.
    pub(super) has_custom_cluster: bool,
}

/// The fields that name services, in the entries of every kind of gateway and of routes.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Block {
    kind: String,
    name: String,
    namespace: String,
    partition: String,
    port: i64,
    listeners: Option<Vec<Block>>,
    services: Option<Vec<Block>>,
    routes: Option<Vec<Block>>,
    rules: Option<Vec<Block>>,
}

/// Unlike those of a [`Block`], its `Services` are a map.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct BoundGateway {
    listeners: Option<Vec<Block>>,
}

fn each(blocks: &Option<Vec<Block>>) -> &[Block] {
    blocks.as_deref().unwrap_or_default()
}

/// Where a service is, if it was named from `home`. The open-source build writes `default` for where nothing else
/// exists, and refuses to be asked about it.
fn tenancy_from(home: &Tenancy, proxy: &Registration, partition: &str, namespace: &str) -> Tenancy {
    let is_open_source = home.is_unset() && proxy.tenancy.is_unset();
    let [partition, namespace] =
        [partition, namespace].map(|name| Some(name).filter(|name| *name != "default" || !is_open_source));
    Tenancy::new(partition, namespace).or(home)
}

impl Destinations {
    /// `consul` has the proxy's token, namespace and partition.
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
            // The entry may name any service. What keeps it from being read is among the rights that are asked about next.
            Err(fault) if fault.is_denial() => {
                // A terminating gateway has no use for reading them.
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
        // Its upstreams are whichever services the intentions allow it.
        if details.mode == "transparent" {
            all.needs.extend(widest_needs(home));
        }
        // A peer's services are open to any mesh token.
        let is_in_catalog = |upstream: &&Upstream| {
            upstream.destination_peer.is_empty() && !upstream.centrally_configured && upstream.destination_name != "*"
        };
        all.named.extend(details.upstreams.iter().filter(is_in_catalog).map(|upstream| {
            Destination {
                name: upstream.destination_name.clone(),
                tenancy: tenancy_from(home, proxy, &upstream.destination_partition, &upstream.destination_namespace),
                datacenter: upstream.datacenter.clone(),
                gateway_mode: [&upstream.mesh_gateway.mode, &details.mesh_gateway.mode]
                    .into_iter()
                    .find(|mode| !mode.is_empty())
                    .cloned()
                    .unwrap_or_default(),
                is_query: upstream.destination_type == "prepared_query",
                port: port(upstream.local_bind_port).filter(|_| !upstream.config.contains_key("envoy_listener_json")),
                has_custom_cluster: upstream.config.contains_key("envoy_cluster_json"),
            }
        }));
        all
    }

    fn add(&mut self, home: &Tenancy, proxy: &Registration, service: &Block, port: Option<u16>) {
        let tenancy = tenancy_from(home, proxy, &service.partition, &service.namespace);
        if service.name == "*" {
            self.needs.extend(widest_needs(&tenancy));
        } else {
            self.named.push(Destination { name: service.name.clone(), tenancy, port, ..Destination::default() });
        }
    }

    async fn read_ingress(&mut self, consul: &Consul, proxy: &Registration) -> Result<(), Fault> {
        let entry: Block = consul.local_entry(&proxy.kind, &proxy.name).await?.unwrap_or_default();
        for listener in each(&entry.listeners) {
            self.ports.extend(port(listener.port));
            let services = each(&listener.services);
            let own_port = port(listener.port).filter(|_| services.len() == 1);
            services.iter().for_each(|service| self.add(consul.tenancy(), proxy, service, own_port));
        }
        Ok(())
    }

    async fn read_api_gateway(&mut self, consul: &Consul, proxy: &Registration) -> Result<(), Fault> {
        self.needs.push(Permission::ReadMesh.within(consul.tenancy()));
        let entry: Block = consul.local_entry(&proxy.kind, &proxy.name).await?.unwrap_or_default();
        self.ports.extend(each(&entry.listeners).iter().filter_map(|listener| port(listener.port)));
        // Consul keeps the routes that it has bound to a gateway in an entry of its own.
        let bound: BoundGateway = consul.local_entry("bound-api-gateway", &proxy.name).await?.unwrap_or_default();
        for route in each(&bound.listeners).iter().flat_map(|listener| each(&listener.routes)) {
            let home = tenancy_from(consul.tenancy(), proxy, &route.partition, &route.namespace);
            let route: Block = consul.within(&home).local_entry(&route.kind, &route.name).await?.unwrap_or_default();
            let of_rules = each(&route.rules).iter().flat_map(|rule| each(&rule.services));
            of_rules.chain(each(&route.services)).for_each(|service| self.add(&home, proxy, service, None));
        }
        Ok(())
    }

    /// Such a gateway holds each service's own certificate, and finds their instances outside the mesh.
    async fn read_terminating(&mut self, consul: &Consul, proxy: &Registration) -> Result<(), Fault> {
        let entry: Block = consul.local_entry(&proxy.kind, &proxy.name).await?.unwrap_or_default();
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
