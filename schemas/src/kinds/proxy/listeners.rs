//! The ports that one Envoy binds.
//!
//! Envoy binds with `SO_REUSEPORT`, so two listeners on one port often start without an error, and share the requests.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde_json::Value;

use super::{ProxyDetails, Registration};
use crate::kinds::field;
use crate::text::quote;

#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    /// What it is for, in words.
    pub purpose: String,
    pub address: SocketAddr,
}

impl Listener {
    pub fn new(purpose: impl Into<String>, address: SocketAddr) -> Self {
        Self { purpose: purpose.into(), address }
    }

    /// Reads a listener from Consul's loose fields, where an empty host stands for `usual`.
    fn read(purpose: String, host: &str, usual: Ipv4Addr, port: i64) -> Result<Self, String> {
        let ip = if host.is_empty() { Ok(usual.into()) } else { host.parse::<IpAddr>() };
        let ip = ip.map_err(|_| format!("{purpose} would bind {}, and Envoy takes only an IP address", quote(host)))?;
        let port = u16::try_from(port).map_err(|_| format!("{purpose} has the port {port}, which does not exist"))?;
        Ok(Self { purpose, address: (ip, port).into() })
    }
}

pub fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let covers = |wide: IpAddr, other: IpAddr| wide.is_unspecified() && wide.is_ipv4() == other.is_ipv4();
    a.port() == b.port() && a.port() != 0 && (a.ip() == b.ip() || covers(a.ip(), b.ip()) || covers(b.ip(), a.ip()))
}

/// The error names the lowest port that two of them share.
pub fn check_listeners(all: &[Listener]) -> Result<(), String> {
    // An address that covers others sorts just before them, so it is enough to compare neighbours.
    let mut order = Vec::from_iter(0..all.len());
    order.sort_by_key(|at| (all[*at].address.port(), all[*at].address.ip()));
    let Some(pair) = order.windows(2).find(|pair| overlap(all[pair[0]].address, all[pair[1]].address)) else {
        return Ok(());
    };
    let (first, second) = (&all[pair[0].min(pair[1])], &all[pair[0].max(pair[1])]);
    Err(format!("{} and {} would both listen on port {}", first.purpose, second.purpose, first.address.port()))
}

/// Consul reads these keys weakly, so a number may be in quotes.
fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

impl Registration {
    /// Lists what Consul will have this proxy bind, and where its application listens. `entry_ports` are a gateway's.
    pub fn listeners(&self, entry_ports: &[u16]) -> Result<Vec<Listener>, String> {
        let mut all = [self.inbound_listeners(entry_ports)?, self.upstream_listeners()?].concat();
        if let Some(details) = self.proxy.as_ref().filter(|_| !self.is_gateway()) {
            // The application is not Envoy's to bind, so a name or an odd port there is left for Consul to judge.
            let (host, port) = (&details.local_service_address, details.local_service_port);
            all.extend(Listener::read("the application".into(), host, Ipv4Addr::LOCALHOST, port).ok());
        }
        Ok(all)
    }

    /// Lists the listeners that take requests from outside.
    pub fn inbound_listeners(&self, entry_ports: &[u16]) -> Result<Vec<Listener>, String> {
        let Some(details) = &self.proxy else { return Ok(Vec::new()) };
        if self.is_gateway() {
            return self.gateway_listeners(details, entry_ports);
        }
        let host = details.config.get("bind_address").and_then(Value::as_str).filter(|host| !host.is_empty());
        let host = host.unwrap_or(&self.address);
        let mut all = Vec::new();
        if !details.config.contains_key("envoy_public_listener_json") {
            let port = details.config.get("bind_port").and_then(number).filter(|port| *port != 0).unwrap_or(self.port);
            all.push(Listener::read("the sidecar".into(), host, Ipv4Addr::UNSPECIFIED, port)?);
        }
        for exposed in &details.expose.paths {
            let purpose = format!("the exposed path {}", quote(&exposed.path));
            all.push(Listener::read(purpose, host, Ipv4Addr::UNSPECIFIED, exposed.listener_port)?);
        }
        Ok(all)
    }

    pub fn upstream_listeners(&self) -> Result<Vec<Listener>, String> {
        let upstreams = self.proxy.iter().flat_map(|details| &details.upstreams);
        let bound = upstreams
            .filter(|upstream| upstream.local_bind_port != 0 && !upstream.config.contains_key("envoy_listener_json"));
        bound
            .map(|upstream| {
                let purpose = format!("the upstream {}", quote(&upstream.destination_name));
                Listener::read(purpose, &upstream.local_bind_address, Ipv4Addr::LOCALHOST, upstream.local_bind_port)
            })
            .collect()
    }

    fn gateway_listeners(&self, details: &ProxyDetails, entry_ports: &[u16]) -> Result<Vec<Listener>, String> {
        let named = details.config.get("envoy_gateway_bind_addresses").and_then(Value::as_object);
        let named = named.into_iter().flatten().filter_map(|(_, place)| {
            // HCL that was turned into JSON has each block as a list of one.
            let place = place.get(0).unwrap_or(place).as_object()?;
            Some((field(place, "address")?.as_str()?, field(place, "port").and_then(number).unwrap_or(0)))
        });
        let mut places = Vec::from_iter(named);
        let no_default = details.config.get("envoy_gateway_no_default_bind");
        if no_default.is_none_or(|off| off == false || off == "false") {
            places.push((&self.address, self.port));
        }
        let mut all = Vec::new();
        for (host, own_port) in places {
            let ports = match self.kind.as_str() {
                "ingress-gateway" | "api-gateway" => Vec::from_iter(entry_ports.iter().copied().map(i64::from)),
                _ => vec![own_port],
            };
            for port in ports {
                all.push(Listener::read("the gateway's listener".into(), host, Ipv4Addr::UNSPECIFIED, port)?);
            }
        }
        // Consul binds each address once, however often it is named.
        all.sort_by_key(|listener| listener.address);
        all.dedup();
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kinds::proxy::Service;

    fn verdict(service: Value, entry_ports: &[u16]) -> Result<(), String> {
        let proxy = serde_json::from_value::<Service>(service).unwrap().registrations().unwrap().pop().unwrap();
        let admin = Listener::new("the admin interface", "127.0.0.1:19000".parse().unwrap());
        check_listeners(&[proxy.listeners(entry_ports)?, vec![admin]].concat())
    }

    #[test]
    fn a_port_is_shared_only_where_the_addresses_meet() {
        let web = |address: &str, bind: &str, port: u16| {
            let upstream = json!({"destination_name": "api", "local_bind_address": bind, "local_bind_port": port});
            let sidecar = json!({"port": 21000, "proxy": {"upstreams": [upstream]}});
            verdict(
                json!({"name": "web", "address": address, "port": 80, "connect": {"sidecar_service": sidecar}}),
                &[],
            )
        };
        assert_eq!(
            web("", "", 21000).unwrap_err(),
            "the sidecar and the upstream `api` would both listen on port 21000"
        );
        assert!(web("", "0.0.0.0", 19000).is_err() && web("", "", 80).is_err() && web("", "localhost", 1).is_err());
        assert_eq!([web("192.0.2.1", "", 21000), web("", "127.0.0.2", 19000)], [Ok(()), Ok(())]);
    }

    #[test]
    fn an_ingress_gateway_binds_its_entrys_ports_and_not_its_own() {
        let gateway = json!({"name": "edge", "kind": "ingress-gateway", "port": 19000});
        assert_eq!(verdict(gateway.clone(), &[8080]), Ok(()));
        assert!(verdict(gateway, &[8080, 19000]).unwrap_err().ends_with("port 19000"));
    }

    #[test]
    fn an_overlap_is_found_among_very_many_addresses_with_one_port() {
        let mut all = Vec::from_iter((1..100_000).map(|ip| Listener::new("one", (Ipv4Addr::from(ip), 80).into())));
        all.push(Listener::new("all of IPv6", "[::]:80".parse().unwrap()));
        assert_eq!(check_listeners(&all), Ok(()));
        all.push(Listener::new("all of IPv4", "0.0.0.0:80".parse().unwrap()));
        assert_eq!(check_listeners(&all).unwrap_err(), "one and all of IPv4 would both listen on port 80");
    }
}
