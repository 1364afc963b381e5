//! From an ingress gateway to an API gateway and routes. Each field is taken out as it is translated, and whatever is
//! left over is a gap, so that even a field which pillion does not know is never dropped in silence.

use std::collections::BTreeSet;

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::fields::{Fields, items};
use pillion_consul_config::{essentials, marks};
use pillion_schemas::kinds::entry::{Entry, EntryKind};
use pillion_schemas::kinds::{Tenancy, is_reserved_meta_key};
use pillion_schemas::text::quote;
use pillion_schemas::{Kind, Segment, decode};
use serde_json::{Value, json};

use super::Migration;
use crate::export::{self, resource_for};

const TENANCY: [&str; 2] = ["Namespace", "Partition"];

/// `behind` has the service-defaults, the routers and the resolvers of the gateway's services.
pub fn translate(datacenter: &Segment, gateway: &ConfigEntry, behind: Vec<ConfigEntry>) -> Migration {
    let mut rest = essentials(gateway);
    let tenancy = take_all(&mut rest, &TENANCY);
    let mut translator = Translator { datacenter, name: &gateway.name, tenancy, migration: Migration::default() };
    let (defaults, routing): (Vec<_>, _) = behind.into_iter().partition(|entry| entry.kind == SERVICE_DEFAULTS);
    // Defaults that `manage_protocols` made would be nobody's once the ingress is gone.
    let is_managed = |entry: &ConfigEntry| entry.meta(marks::OWNER).is_some() && marks::resource(entry).is_none();
    translator.migration.resources = export::resources(datacenter, defaults.into_iter().filter(is_managed).collect());
    translator.migration.gaps.extend(routing.iter().filter_map(routing_gap));

    let shared_tls = block(rest.remove("TLS"));
    let listeners = Vec::from_iter(items(rest.remove("Listeners").as_ref()).cloned());
    if json!(shared_tls).to_string().len() * listeners.len() > decode::MAX_BYTES {
        translator
            .gap("each listener needs a copy of the gateway's `TLS`, which would be over the limit of 256 KiB".into());
        return translator.migration;
    }
    let listeners =
        Vec::from_iter(listeners.into_iter().filter_map(|one| translator.listener(block(Some(one)), &shared_tls)));
    translator.leftovers("the gateway", rest);
    let has_certificate = listeners.iter().any(|listener| listener.get("TLS").is_some());
    if has_certificate {
        translator.certificate();
    }
    let mut meta = gateway.meta.clone().unwrap_or_default();
    meta.retain(|key, _| !is_reserved_meta_key(key));
    if listeners.is_empty() {
        translator.gap("no listener is left, so there is no API gateway".into());
    } else {
        translator.add(EntryKind::ApiGateway, &gateway.name, json!({"Listeners": listeners, "Meta": meta}));
    }
    translator.migration
}

fn routing_gap(entry: &ConfigEntry) -> Option<String> {
    let service = quote(&entry.name);
    match EntryKind::of(&entry.kind) {
        EntryKind::Router => {
            Some(format!("an API gateway does not follow the service-router of {service}; add its routes as rules"))
        }
        _ => essentials(entry).contains_key("RequestTimeout").then(|| {
            format!("an API gateway ignores the `RequestTimeout` in the service-resolver of {service}, and waits 15 s; from Consul 1.17, give its rule a `TimeoutFilter`")
        }),
    }
}

fn block(value: Option<Value>) -> Fields {
    match value {
        Some(Value::Object(fields)) => fields,
        _ => Fields::new(),
    }
}

fn take_all(fields: &mut Fields, keys: &[&str]) -> Fields {
    keys.iter().filter_map(|key| fields.remove_entry(*key)).collect()
}

fn take_text(fields: &mut Fields, key: &str) -> Option<String> {
    fields.remove(key)?.as_str().map(Into::into)
}

struct Translator<'a> {
    datacenter: &'a Segment,
    /// The API gateway keeps the name, so that the intentions and the token of the old one hold for it.
    name: &'a str,
    tenancy: Fields,
    migration: Migration,
}

impl Translator<'_> {
    fn gap(&mut self, gap: String) {
        self.migration.gaps.push(gap);
    }

    fn leftovers(&mut self, place: &str, rest: Fields) {
        rest.keys().for_each(|key| self.gap(format!("{} of {place} has no equivalent", quote(key))));
    }

    fn add(&mut self, kind: EntryKind, name: &str, fields: Value) -> &mut Value {
        let mut entry = block(Some(fields));
        entry.retain(|_, value| !value.is_null() && *value != json!({}) && *value != json!([]));
        entry.extend([("Kind".into(), kind.name().into()), ("Name".into(), name.into())]);
        entry.extend(self.tenancy.clone());
        let (_, name) = resource_for(kind.name(), name, &Tenancy::of(&entry));
        let (at, resources) = (self.migration.resources.len(), &mut self.migration.resources);
        resources.push(json!({"kind": Entry::NAME, "scope": self.datacenter, "name": name, "spec": {"entry": entry}}));
        &mut resources[at]
    }

    fn certificate_name(&self) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        format!("{}-tls", String::from_iter(self.name.chars().map(plain).take(100)))
    }

    /// The listeners name this certificate, so they stay closed until it is there, and never speak plain text.
    fn certificate(&mut self) {
        let name = self.certificate_name();
        let (certificate, key) = (format!("{name}.crt"), format!("{name}.key"));
        self.gap(format!(
            "an API gateway gets no certificate from the mesh's CA or by SDS; put one in the writer's --secrets-dir, as `{certificate}` and `{key}`"
        ));
        self.add(EntryKind::InlineCertificate, &name, json!({}))["spec"]["secrets"] =
            json!({"Certificate": certificate, "PrivateKey": key});
    }

    fn listener(&mut self, mut rest: Fields, shared_tls: &Fields) -> Option<Value> {
        let port = rest.remove("Port").and_then(|port| port.as_u64()).unwrap_or_default();
        let protocol = take_text(&mut rest, "Protocol").unwrap_or("tcp".into());
        let services = Vec::from_iter(items(rest.remove("Services").as_ref()).map(|one| block(Some(one.clone()))));
        let (place, name) = (format!("the listener on port {port}"), format!("{protocol}-{port}"));
        if !["tcp", "http"].contains(&protocol.as_str()) {
            self.gap(format!("{place} is left out: it speaks {protocol}, and an API gateway only tcp and http"));
            return None;
        }
        let mut listener = json!({"Name": name, "Port": port, "Protocol": protocol});
        let own_tls = block(rest.remove("TLS"));
        let has_service_tls = services.iter().any(|service| service.contains_key("TLS"));
        if let Some(tls) = self.tls(&place, shared_tls.clone().into_iter().chain(own_tls).collect(), has_service_tls) {
            listener["TLS"] = tls;
        }
        self.leftovers(&place, rest);
        let all_hosts = Vec::from_iter(services.iter().flat_map(|service| hosts(service, port)));
        let names_every_host = services.iter().all(|service| service.contains_key("Hosts"));
        let hostname = listener_hostname(&all_hosts).filter(|_| names_every_host);
        if let Some(hostname) = hostname {
            listener["Hostname"] = hostname.into();
        }
        for service in services {
            self.route(&listener, hostname, service);
        }
        Some(listener)
    }

    fn tls(&mut self, place: &str, mut rest: Fields, has_service_tls: bool) -> Option<Value> {
        if take_all(&mut rest, &["Enabled", "SDS"]).is_empty() && !has_service_tls {
            return None;
        }
        let mut tls =
            json!({"Certificates": [{"Kind": EntryKind::InlineCertificate.name(), "Name": self.certificate_name()}]});
        for (old, new) in
            [("TLSMinVersion", "MinVersion"), ("TLSMaxVersion", "MaxVersion"), ("CipherSuites", "CipherSuites")]
        {
            if let Some(value) = rest.remove(old) {
                tls[new] = value;
            }
        }
        self.leftovers(&format!("the TLS of {place}"), rest);
        Some(tls)
    }

    fn route(&mut self, listener: &Value, hostname: Option<&str>, mut rest: Fields) {
        let port = listener["Port"].as_u64().unwrap_or_default();
        let hosts = hosts(&rest, port);
        rest.remove("Hosts");
        let name = take_text(&mut rest, "Name").unwrap_or_default();
        let place = format!("{} on port {port}", quote(&name));
        if name == "*" {
            return self
                .gap(format!("the service `*` on port {port} has no equivalent; add an http-route for each service"));
        }
        let mut service = take_all(&mut rest, &TENANCY);
        let start = format!("{}-{port}-{name}", self.name);
        let words = [start.as_str()].into_iter().chain(service.values().filter_map(Value::as_str));
        let route_name = Vec::from_iter(words).join("-");
        service.insert("Name".into(), name.as_str().into());
        let parents = json!([{"Name": self.name, "SectionName": listener["Name"]}]);
        let mut route = json!({"Parents": parents, "Meta": rest.remove("Meta")});
        if listener["Protocol"] == "tcp" {
            route["Services"] = json!([service]);
            self.add(EntryKind::TcpRoute, &route_name, route);
        } else if let Some(hostnames) = self.hostnames(&name, &place, hosts, hostname) {
            (route["Hostnames"], route["Rules"]) = (hostnames.into(), json!([{"Services": [service]}]));
            if let Some(headers) = rest.remove("RequestHeaders") {
                route["Rules"][0]["Filters"] = json!({"Headers": [headers]});
            }
            self.add(EntryKind::HttpRoute, &route_name, route);
        }
        self.leftovers(&place, rest);
    }

    /// A route with no hostnames takes all that its listener does. Returns `None` if it could take none of its hosts.
    fn hostnames(
        &mut self,
        service: &str,
        place: &str,
        hosts: Vec<String>,
        listener: Option<&str>,
    ) -> Option<Vec<String>> {
        if hosts.is_empty() {
            let usual = [format!("{service}.ingress.consul"), format!("{service}.ingress.{}.consul", self.datacenter)];
            self.gap(format!(
                "{place} has no `Hosts`, so it takes any `{service}.ingress.*`. Its route takes only two such names, which Consul's DNS stops answering with the ingress; list the real ones"
            ));
            return Some(usual.into());
        }
        let (wildcards, exact): (Vec<_>, Vec<_>) = hosts.into_iter().partition(|host| host.starts_with('*'));
        let takes_all = wildcards.iter().any(|host| host == listener.unwrap_or("*"));
        for host in wildcards.iter().filter(|_| !takes_all) {
            self.gap(format!(
                "the host {} of {place} has no equivalent beside the listener's other hosts",
                quote(host)
            ));
        }
        if takes_all { Some(Vec::new()) } else { Some(exact).filter(|exact| !exact.is_empty()) }
    }
}

/// Consul adds the listener's port to each host by itself, and Envoy refuses a host that it gets twice.
fn hosts(service: &Fields, port: u64) -> Vec<String> {
    let hosts = || items(service.get("Hosts")).filter_map(Value::as_str);
    let (all, suffix) = (BTreeSet::from_iter(hosts()), format!(":{port}"));
    let is_repeat = |host: &str| host.strip_suffix(&suffix).is_some_and(|bare| all.contains(bare));
    hosts().filter(|host| !is_repeat(host)).map(String::from).collect()
}

/// A wildcard can only be a whole listener's, so every other host has to be within it.
fn listener_hostname(hosts: &[String]) -> Option<&str> {
    let wildcard = hosts.iter().find(|host| host.starts_with("*."))?;
    let is_within = |host: &String| host == wildcard || (!host.starts_with('*') && host.ends_with(&wildcard[1..]));
    hosts.iter().all(is_within).then_some(wildcard)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_is_repeated_with_its_port_is_dropped_even_among_very_many() {
        let all = (0..50_000).map(|host| format!("{host}:80")).chain(["7".into()]);
        let kept = hosts(&block(Some(json!({"Hosts": Value::from_iter(all)}))), 80);
        assert!(kept.len() == 50_000 && !kept.contains(&"7:80".into()));
    }

    #[test]
    fn shared_tls_is_not_copied_beyond_what_a_message_holds() {
        let (tls, listeners) =
            (json!({"Enabled": true, "CipherSuites": vec!["a"; 1000]}), vec![json!({"Port": 1}); 100]);
        let gateway = json!({"Kind": "ingress-gateway", "Name": "edge", "TLS": tls, "Listeners": listeners});
        let migration = translate(&"dc1".parse().unwrap(), &serde_json::from_value(gateway).unwrap(), Vec::new());
        assert!(migration.resources.is_empty() && migration.gaps[0].ends_with("over the limit of 256 KiB"));
    }
}
