//! Random sets of config entries that fit together, and what traffic a set allows.
//!
//! This knows nothing of pillion, so that it can judge it. The writer's own tests of its order use it too.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

/// Each entry is under `KIND.NAME`.
pub type EntrySet = BTreeMap<String, Value>;

const SERVICES: [&str; 4] = ["a", "b", "c", "d"];
const CLIENTS: [&str; 4] = ["web", "edge", "side", "front"];

pub fn key_of(entry: &Value) -> String {
    format!("{}.{}", entry["Kind"].as_str().unwrap(), entry["Name"].as_str().unwrap_or("mesh"))
}

/// With `has_all_kinds`, the set needs Consul 1.16. Otherwise 1.8 will do.
pub fn random(rng: &mut Rng, has_all_kinds: bool) -> EntrySet {
    let mut maker = Maker { rng, has_all_kinds, set: EntrySet::new() };
    maker.protocols();
    maker.chains();
    maker.gateways();
    if has_all_kinds {
        maker.intentions();
        maker.api_gateway();
    }
    maker.set
}

/// Gives a set that differs from `set` only in its protocols, which is the change that no order of writes allows.
pub fn with_protocols_swapped(set: &EntrySet) -> EntrySet {
    let swap = |entry: &Value| {
        let text = entry.to_string().replace("\"http\"", "\"was\"").replace("\"grpc\"", "\"http\"");
        serde_json::from_str(&text.replace("\"was\"", "\"grpc\"")).unwrap()
    };
    let kept = set.iter().filter(|(key, _)| !key.starts_with("http-route") && !key.starts_with("tcp-route"));
    let kept = kept.filter(|(key, _)| !key.starts_with("api-gateway"));
    kept.map(|(key, entry)| (key.clone(), swap(entry))).collect()
}

struct Maker<'a> {
    rng: &'a mut Rng,
    has_all_kinds: bool,
    set: EntrySet,
}

impl Maker<'_> {
    fn add(&mut self, kind: &str, name: &str, mut entry: Value) {
        (entry["Kind"], entry["Name"]) = (kind.into(), name.into());
        self.set.insert(key_of(&entry), entry);
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> Option<T> {
        self.rng.choice(choices).cloned()
    }

    fn protocols(&mut self) {
        let names = [("proxy-defaults", "global")].into_iter().chain(SERVICES.map(|name| ("service-defaults", name)));
        for (kind, name) in names {
            if self.one_in(3) {
                continue;
            }
            let protocol = self.pick(&["tcp", "http", "http", "grpc"]);
            let mut entry = if name == "global" {
                json!({"Config": {"protocol": protocol}})
            } else {
                json!({"Protocol": protocol})
            };
            if self.has_all_kinds && self.one_in(4) {
                entry["MutualTLSMode"] = self.pick(&["permissive", "strict"]).into();
                self.add("mesh", "mesh", json!({"AllowEnablingPermissiveMutualTLS": true}));
            }
            self.add(kind, name, entry);
        }
    }

    /// A service leads only to those before it in a random order, so there are no circles.
    fn chains(&mut self) {
        let mut order = SERVICES;
        self.rng.shuffle(&mut order);
        for (at, name) in order.into_iter().enumerate() {
            let own = protocol(&self.set, name);
            let others = Vec::from_iter(order[..at].iter().copied().filter(|other| protocol(&self.set, other) == own));
            self.resolver(name, &others);
            let reachable = [&others[..], &[name]].concat();
            if own != "tcp" && self.one_in(2) {
                let mut splits = [self.target(&reachable), self.target(&reachable)].to_vec();
                splits.dedup();
                let weight = 100 / splits.len();
                splits.iter_mut().for_each(|split| split["Weight"] = weight.into());
                self.add("service-splitter", name, json!({"Splits": splits}));
            }
            if own != "tcp" && self.one_in(2) {
                let route = json!({"Match": {"HTTP": {"PathPrefix": "/a"}}, "Destination": self.target(&reachable)});
                self.add("service-router", name, json!({"Routes": [route]}));
            }
        }
    }

    fn resolver(&mut self, name: &str, others: &[&str]) {
        let entry = match self.rng.u8(..5) {
            0 if !others.is_empty() => json!({"Redirect": self.target(others)}),
            1 if !others.is_empty() => json!({"Failover": {"*": self.target(others)}}),
            2 | 3 => {
                let subsets = self.pick(&[&["v1"][..], &["v2"], &["v1", "v2"]]).unwrap();
                let filter =
                    |subset: &&str| (subset.to_string(), json!({"Filter": format!("Service.Meta.v == {subset}")}));
                let default = if self.one_in(2) { subsets[0] } else { "" };
                json!({"Subsets": Value::Object(subsets.iter().map(filter).collect()), "DefaultSubset": default})
            }
            _ => return,
        };
        self.add("service-resolver", name, entry);
    }

    fn target(&mut self, services: &[&str]) -> Value {
        let service = self.pick(services).unwrap();
        let resolver = self.set.get(&format!("service-resolver.{service}"));
        let subsets = Vec::from_iter(
            resolver.and_then(|one| one["Subsets"].as_object()).into_iter().flat_map(|all| all.keys().cloned()),
        );
        match self.pick(&subsets).filter(|_| !self.one_in(4)) {
            Some(subset) => json!({"Service": service, "ServiceSubset": subset}),
            None => json!({"Service": service}),
        }
    }

    fn some_services(&mut self) -> Vec<&'static str> {
        SERVICES.into_iter().filter(|_| self.one_in(2)).collect()
    }

    fn gateways(&mut self) {
        for name in ["edge", "side"] {
            let listener = |port: usize, protocol: &str, service: &str| json!({"Port": 8000 + port, "Protocol": protocol, "Services": [{"Name": service}]});
            let services = self.some_services();
            let mut listeners =
                Vec::from_iter((0..).zip(services).map(|(at, one)| listener(at, &protocol(&self.set, one), one)));
            listeners.extend(self.one_in(4).then(|| listener(9, "http", "*")));
            match self.rng.u8(..6) {
                0 => self.add("terminating-gateway", name, json!({"Services": [{"Name": "legacy"}]})),
                1 => {}
                _ => self.add("ingress-gateway", name, json!({"Listeners": listeners})),
            }
        }
        let exported =
            self.some_services().into_iter().map(|name| json!({"Name": name, "Consumers": [{"Peer": "west"}]}));
        let exported = Vec::from_iter(exported);
        if self.has_all_kinds && !exported.is_empty() && self.one_in(2) {
            self.add("exported-services", "default", json!({"Services": exported}));
        }
    }

    fn intentions(&mut self) {
        for name in SERVICES.into_iter().chain(["*"]) {
            let is_http = name != "*" && protocol(&self.set, name) != "tcp";
            let mut sources = Vec::new();
            for source in CLIENTS.into_iter().chain(["*"]) {
                let (action, path) = (self.pick(&["allow", "deny"]), self.pick(&["/a", "/b"]));
                match self.rng.u8(..6) {
                    0 if is_http => sources.push(
                        json!({"Name": source, "Permissions": [{"Action": action, "HTTP": {"PathExact": path}}]}),
                    ),
                    0 | 1 => sources.push(json!({"Name": source, "Action": action})),
                    _ => {}
                }
            }
            if sources.is_empty() || self.one_in(4) {
                continue;
            }
            let mut entry = json!({"Sources": sources});
            if is_http && self.one_in(4) {
                let provider = self.pick(&["okta", "dex"]).unwrap();
                entry["JWT"] = json!({"Providers": [{"Name": provider}]});
                self.add("jwt-provider", provider, json!({"JSONWebKeySet": {"Local": {"Filename": "/keys.json"}}}));
            }
            self.add("service-intentions", name, entry);
        }
    }

    fn api_gateway(&mut self) {
        if self.one_in(2) {
            return;
        }
        let listeners =
            [("http", 9000), ("tcp", 9001)].map(|(name, port)| json!({"Name": name, "Protocol": name, "Port": port}));
        self.add("api-gateway", "front", json!({"Listeners": listeners}));
        for wanted in ["http", "tcp"] {
            let fitting = Vec::from_iter(SERVICES.into_iter().filter(|name| protocol(&self.set, name) == wanted));
            let Some(service) = self.pick(&fitting) else { continue };
            let services = json!({"Services": [{"Name": service}]});
            let mut route = if wanted == "http" { json!({"Rules": [services]}) } else { services };
            route["Parents"] = json!([{"Name": "front", "SectionName": wanted}]);
            self.add(&format!("{wanted}-route"), "shop", route);
        }
    }
}

fn get<'a>(set: &'a EntrySet, kind: &str, name: &str) -> &'a Value {
    set.get(&format!("{kind}.{name}")).unwrap_or(&Value::Null)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn protocol(set: &EntrySet, service: &str) -> String {
    let own = get(set, "service-defaults", service)["Protocol"].as_str();
    own.or(get(set, "proxy-defaults", "global")["Config"]["protocol"].as_str()).unwrap_or("tcp").into()
}

/// Lists the requests that `during` lets through and that both `before` and `after` deny.
pub fn leaks(before: &EntrySet, during: &EntrySet, after: &EntrySet) -> Vec<String> {
    let either = &allowed(before) | &allowed(after);
    Vec::from_iter(&allowed(during) - &either)
}

fn allowed(set: &EntrySet) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for service in SERVICES {
        let modes = [("service-defaults", service), ("proxy-defaults", "global")];
        if modes.into_iter().find_map(|(kind, name)| get(set, kind, name)["MutualTLSMode"].as_str())
            == Some("permissive")
        {
            all.insert(format!("plain text to {service}"));
        }
        for client in CLIENTS.into_iter().chain(["other"]) {
            let requests = ["/a", "/b"].into_iter().flat_map(|path| ["", "okta", "dex"].map(|jwt| (path, jwt)));
            for ((path, jwt), by_default) in requests.flat_map(|request| [(request, false), (request, true)]) {
                if intentions_allow(set, client, service, path, jwt).unwrap_or(by_default) {
                    let request = format!("{client} to {service}{path}, JWT {jwt:?}, allowed by default: {by_default}");
                    all.extend(is_behind(set, client, service).then(|| format!("from outside through {request}")));
                    all.insert(request);
                }
            }
        }
    }
    all
}

/// Returns `None` if the ACLs' default policy decides.
fn intentions_allow(set: &EntrySet, client: &str, service: &str, path: &str, jwt: &str) -> Option<bool> {
    let precedence = [(service, client), (service, "*"), ("*", client), ("*", "*")];
    let (entry, source) = precedence.into_iter().find_map(|(destination, source)| {
        let entry = get(set, "service-intentions", destination);
        Some((entry, items(&entry["Sources"]).find(|one| one["Name"] == source)?))
    })?;
    let provider = entry["JWT"]["Providers"][0]["Name"].as_str().filter(|_| protocol(set, service) != "tcp");
    if provider.is_some_and(|provider| provider != jwt) {
        return Some(false);
    }
    let permission = items(&source["Permissions"]).find(|one| one["HTTP"]["PathExact"] == path);
    permission.unwrap_or(source)["Action"].as_str().map(|action| action == "allow")
}

fn is_behind(set: &EntrySet, gateway: &str, service: &str) -> bool {
    let is_on = |listener: &Value| {
        let takes = |one: &Value| {
            one["Name"] == service || (one["Name"] == "*" && listener["Protocol"] == protocol(set, service))
        };
        items(&listener["Services"]).any(takes)
    };
    let routed = [&get(set, "http-route", "shop")["Rules"][0], get(set, "tcp-route", "shop")];
    items(&get(set, "ingress-gateway", gateway)["Listeners"]).any(is_on)
        || (!get(set, "api-gateway", gateway).is_null()
            && routed.iter().any(|rule| rule["Services"][0]["Name"] == service))
}
