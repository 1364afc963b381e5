//! Turns a service in a group into the `proxy` resource that registers it, with no I/O.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::proxy::{ProxySpec, XdsAddress};
use pillion_schemas::kinds::workload::{AddressMode, Check, CheckType, PortRef, Service, WorkloadSpec};
use serde_json::{Map, Value, json};

use crate::group::Group;
use crate::ports::{self, Ports};
use crate::record::NodeFacts;

/// A placement says where a group runs: on which node and ports, and at which addresses, as far as those are known.
pub(crate) struct Placement<'a> {
    pub(crate) group: &'a Group,
    pub(crate) spec: &'a WorkloadSpec,
    pub(crate) ports: &'a Ports,
    pub(crate) node: &'a NodeFacts,
    pub(crate) consul: &'a Endpoint,
    pub(crate) alloc: Option<IpAddr>,
    /// This is the address of the task that the service is declared in.
    pub(crate) driver: Option<IpAddr>,
}

impl Placement<'_> {
    fn host(&self) -> Option<IpAddr> {
        ports::addresses(self.node, "default").ok().map(|all| all[0])
    }

    /// Returns `None` until the address is known. With no IP, Consul gives the service its node's.
    fn address(&self, mode: AddressMode, port: Option<&PortRef>) -> Option<(Option<IpAddr>, u16)> {
        let (on_host, inner) = match port {
            Some(PortRef::Label(label)) => {
                let mapping = self.ports.get(label.as_str())?;
                ((Some(mapping.ip), mapping.port), mapping.to)
            }
            Some(PortRef::Number(number)) => ((None, *number), *number),
            None => ((self.host(), 0), 0),
        };
        self.address_of(mode, on_host, inner)
    }

    fn address_of(
        &self,
        mode: AddressMode,
        on_host: (Option<IpAddr>, u16),
        inner: u16,
    ) -> Option<(Option<IpAddr>, u16)> {
        match mode {
            AddressMode::Auto | AddressMode::Host => Some(on_host),
            AddressMode::Driver => Some((Some(self.driver?), inner)),
            AddressMode::Alloc => Some((Some(self.alloc?), inner)),
        }
    }

    fn inner_port(&self, service: &Service) -> Option<u16> {
        match service.port.as_ref()? {
            PortRef::Label(label) => self.ports.get(label.as_str()).map(|port| port.to),
            PortRef::Number(number) => Some(*number),
        }
    }

    /// Returns where Envoy's admin interface, and a gateway's `/ready`, listen. In the host's network they must take a port that is the group's.
    pub(crate) fn listeners(&self, service: &Service) -> Option<[SocketAddr; 2]> {
        let ports = match self.spec.network.is_isolated() {
            true => {
                let index = self.spec.services.iter().position(|other| other.name == service.name)?;
                [19000, 19100].map(|base| base + index as u16)
            }
            false => [self.address(AddressMode::Host, service.port.as_ref())?.1; 2],
        };
        Some([(Ipv4Addr::new(127, 0, 0, 2), ports[0]).into(), (Ipv4Addr::LOCALHOST, ports[1]).into()])
    }

    /// `grpc` is where the agent's port is, seen from the host.
    pub(crate) fn proxy(&self, service: &Service, grpc: Option<&XdsAddress>) -> Option<Value> {
        let (ip, port) = self.address(service.address_mode, service.port.as_ref())?;
        let checks = service.checks.iter().enumerate().map(|(index, check)| self.check(service, index, check));
        let mut definition = json!({
            "ID": self.group.service_id(&service.name), "Name": service.name, "Address": ip.map_or(String::new(), |ip| ip.to_string()), "Port": port,
            "Tags": service.tags, "Meta": service.meta, "Checks": checks.collect::<Option<Vec<_>>>()?,
        });
        let mut spec = json!({"token": service.token});
        if service.connect.native {
            definition["Connect"] = json!({"Native": true});
        } else if service.connect.sidecar_service.is_some() {
            definition["Connect"] = json!({"SidecarService": self.sidecar(service)?});
        } else if let Some(gateway) = &service.connect.gateway {
            let mut config = Map::from_iter([("connect_timeout_ms".into(), 5000.into())]);
            // The service's address is the host's, which Envoy cannot bind in the group's network.
            let is_about_binding = |key: &String| key.starts_with("envoy_gateway_") && key.contains("bind");
            if self.spec.network.is_isolated() && !gateway.proxy.config.keys().any(is_about_binding) {
                let any = json!({"default": {"address": "0.0.0.0", "port": self.inner_port(service)?}});
                config.insert("envoy_gateway_no_default_bind".into(), true.into());
                config.insert("envoy_gateway_bind_addresses".into(), any);
            }
            config.extend(gateway.proxy.config.clone());
            (definition["Kind"], definition["Proxy"]) = ("ingress-gateway".into(), json!({"Config": config}));
            spec["ready_bind"] = json!(self.listeners(service)?[1]);
        }
        if service.proxy_name().is_some() {
            spec["admin_bind"] = json!(self.listeners(service)?[0]);
            (spec["relay"], spec["relay_path"]) = (true.into(), format!("/secrets/{}", ProxySpec::RELAY_SOCKET).into());
            if self.spec.network.is_isolated() {
                // A `probe_address` also says that Envoy's ports are not the host's.
                (spec["xds_address"], spec["probe_address"]) = (json!(grpc?), json!(grpc?));
            }
        }
        let tenancy = &self.consul.tenancy;
        for (field, name) in [("namespace", &tenancy.namespace), ("partition", &tenancy.partition)] {
            if let Some(name) = name {
                spec[field] = json!(name);
            }
        }
        spec["services"] = json!([definition]);
        Some(spec)
    }

    fn sidecar(&self, service: &Service) -> Option<Value> {
        let (sidecar, port) = (service.connect.sidecar_service.as_ref()?, self.ports.get(&service.proxy_name()?)?);
        let mut config =
            Map::from_iter([("bind_address".into(), "0.0.0.0".into()), ("bind_port".into(), port.to.into())]);
        config.extend(sidecar.proxy.config.clone());
        let upstreams = service.upstreams().map(|upstream| {
            let local = upstream.address();
            let mut definition = json!({"DestinationName": upstream.destination_name, "LocalBindAddress": local.ip(), "LocalBindPort": local.port(), "Datacenter": upstream.datacenter});
            if !upstream.config.is_empty() {
                definition["Config"] = json!(upstream.config);
            }
            definition
        });
        let service_id = self.group.service_id(&service.name);
        let mut checks = vec![json!({"Name": "the service behind the sidecar", "AliasService": service_id})];
        if !sidecar.disable_default_tcp_check {
            let address = SocketAddr::new(port.ip, port.port);
            checks.push(json!({"Name": "the sidecar listens", "TCP": address, "Interval": "10s"}));
        }
        let mut definition = json!({
            "Address": port.ip, "Port": port.port, "Checks": checks,
            "Proxy": {
                "LocalServiceAddress": sidecar.proxy.local_service_address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
                "LocalServicePort": sidecar.proxy.local_service_port.or(self.inner_port(service)),
                "Upstreams": Vec::from_iter(upstreams), "Config": config,
            },
        });
        let paths = self.exposed_paths(service)?;
        if !paths.is_empty() {
            definition["Proxy"]["Expose"] = json!({"Paths": paths});
        }
        Some(definition)
    }

    /// Lists the paths that the sidecar serves with no mTLS: those that it names, and those of its exposed checks.
    fn exposed_paths(&self, service: &Service) -> Option<Vec<Value>> {
        let path = |path: &str, protocol: &str, local: u16, label: &str| {
            let listener = self.ports.get(label)?.to;
            Some(json!({"Path": path, "Protocol": protocol, "LocalPathPort": local, "ListenerPort": listener}))
        };
        let proxy = &service.connect.sidecar_service.as_ref()?.proxy;
        let mut all = Vec::new();
        for named in &proxy.expose.paths {
            all.push(path(&named.path, named.protocol.as_str(), named.local_path_port, named.listener_port.as_str())?);
        }
        for (index, check) in service.checks.iter().enumerate() {
            let Some(label) = service.exposed_port(index) else { continue };
            let local = proxy.local_service_port.or(self.inner_port(service))?;
            all.push(match &check.path {
                // Envoy matches a path without its query.
                Some(target) => path(target.split('?').next()?, "http", local, &label)?,
                None => path("/grpc.health.v1.Health/Check", "http2", local, &label)?,
            });
        }
        Some(all)
    }

    fn check(&self, service: &Service, index: usize, check: &Check) -> Option<Value> {
        let millis = |span: Duration| format!("{}ms", span.as_millis());
        let name = check.name.clone().unwrap_or_else(|| format!("service: \"{}\" check", service.name));
        let mut definition = json!({"CheckID": self.group.check_id(&service.name, index), "Name": name});
        if check.r#type == CheckType::Script {
            // The TTL is long enough for a slow run, and for a restart of the runner.
            definition["TTL"] = millis(check.interval.0.max(check.timeout.0) + Duration::from_secs(31)).into();
            return Some(definition);
        }
        let mode = check.address_mode.unwrap_or(AddressMode::Host);
        let (ip, port) = match service.exposed_port(index) {
            Some(label) => {
                self.ports.get(&label).and_then(|port| self.address_of(mode, (Some(port.ip), port.port), port.to))
            }
            None => self.address(mode, check.port.as_ref().or(service.port.as_ref())),
        }?;
        let address = SocketAddr::new(ip.or(self.host()).unwrap_or(Ipv4Addr::LOCALHOST.into()), port);
        (definition["Interval"], definition["Timeout"]) =
            (millis(check.interval.0).into(), millis(check.timeout.0).into());
        match (check.r#type, &check.path) {
            (CheckType::Http, Some(path)) => {
                definition["HTTP"] = format!("{}://{address}{path}", check.scheme()).into();
                (definition["Method"], definition["Header"]) = (json!(check.method), json!(check.header));
            }
            (CheckType::Grpc, _) => definition["GRPC"] = json!(address),
            _ => definition["TCP"] = json!(address),
        }
        Some(definition)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    fn registered(mode: &str, service: Value) -> Value {
        let spec: WorkloadSpec = from_value(json!({"network": {"mode": mode}, "services": [service]})).unwrap();
        let ports = from_value(json!({"web": {"ip": "10.0.0.5", "port": 24001, "to": 9999}, "same": {"ip": "10.1.0.5", "port": 25000, "to": 25000}})).unwrap();
        let [alloc, driver] = ["10.9.0.7", "172.17.0.2"].map(|ip| ip.parse().ok());
        let node = &from_value(json!({"networks": {"default": ["10.0.0.5"]}})).unwrap();
        let (group, consul) = (&crate::group::example(), &Endpoint::default());
        let place = Placement { group, spec: &spec, ports: &ports, node, consul, alloc, driver };
        place.proxy(&spec.services[0], "127.0.0.1:8502".parse().ok().as_ref()).unwrap()
    }

    #[test]
    fn each_mode_has_its_address_and_a_check_does_not_inherit_the_mode() {
        for (mode, port, address, checked) in [
            ("alloc", "web", "10.9.0.7:9999", "10.0.0.5:24001"),
            ("auto", "same", "10.1.0.5:25000", "10.1.0.5:25000"),
            ("driver", "same", "172.17.0.2:25000", "10.1.0.5:25000"),
            ("host", "9000", ":9000", "10.0.0.5:9000"),
            ("alloc", "9000", "10.9.0.7:9000", "10.0.0.5:9000"),
        ] {
            let check = json!({"type": "tcp", "interval": "1s", "timeout": "1s"});
            let service = &registered(
                "bridge",
                json!({"name": "shop", "port": port, "address_mode": mode, "checks": [check]}),
            )["services"][0];
            assert_eq!(format!("{}:{}", service["Address"].as_str().unwrap(), service["Port"]), address);
            assert_eq!(service["Checks"][0]["TCP"], checked);
        }
    }

    #[test]
    fn a_gateways_admin_listener_takes_the_services_port_only_in_the_hosts_network() {
        let gateway = json!({"name": "edge", "port": "web", "connect": {"gateway": {"ingress": {}}}});
        let (host, bridge) = (registered("host", gateway.clone()), registered("bridge", gateway));
        assert_eq!(json!([host["admin_bind"], host["xds_address"]]), json!(["127.0.0.2:24001", null]));
        assert_eq!(json!([bridge["admin_bind"], bridge["xds_address"]]), json!(["127.0.0.2:19000", "127.0.0.1:8502"]));
        assert_eq!(
            [&host, &bridge]
                .map(|spec| spec["services"][0]["Proxy"]["Config"]["envoy_gateway_no_default_bind"] == true),
            [false, true]
        );
    }
}
