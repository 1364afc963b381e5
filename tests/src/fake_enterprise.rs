//! A fake Consul Enterprise, which keeps config entries in namespaces and admin partitions.
//!
//! Enterprise's source is closed, so this follows its documentation and the open-source half of its endpoints. Of the
//! rules between entries, it has only those about the protocols of listeners and of HTTP intentions. A blocking query
//! returns at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::Url;
use serde_json::{Value, json};

use crate::{ConsulApi, FakeHttp};

pub struct FakeEnterprise {
    /// For the test's own calls. They have no token, so they go to `default` unless they say otherwise.
    pub api: ConsulApi,
    state: Arc<Mutex<State>>,
    server: FakeHttp,
}

/// An entry's kind, partition, namespace and name, in lower case.
type Id = [String; 4];

#[derive(Default)]
struct State {
    entries: BTreeMap<Id, Value>,
    index: u64,
    /// The start of the requests to refuse, with the status and the body to give them.
    refusal: Option<(String, u16, String)>,
}

impl FakeEnterprise {
    /// A token such as `in-shop` belongs to that namespace. Any other belongs to `default`.
    pub async fn start() -> Self {
        let state = Arc::new(Mutex::new(State { index: 10, ..State::default() }));
        let shared = state.clone();
        let server = FakeHttp::start(move |request, _| {
            let mut state = shared.lock();
            let (status, body) = state.answer(request);
            (status, format!("X-Consul-Index: {}", state.index), body)
        })
        .await;
        Self { api: ConsulApi { address: server.address.parse().unwrap(), token: String::new() }, state, server }
    }

    /// `PARTITION/NAMESPACE/NAME` for each entry of this kind.
    pub fn names(&self, kind: &str) -> Vec<String> {
        self.state.lock().entries.keys().filter(|id| id[0] == kind).map(|id| id[1..].join("/")).collect()
    }

    /// The entry that [`Self::names`] calls `name`, or null.
    pub fn entry(&self, kind: &str, name: &str) -> Value {
        let state = self.state.lock();
        let found = state.entries.iter().find(|(id, _)| id[0] == kind && id[1..].join("/") == name);
        found.map(|(_, entry)| entry.clone()).unwrap_or_default()
    }

    /// How many requests have had `text` in their first line.
    pub fn count(&self, text: &str) -> usize {
        self.server.requests().iter().filter(|request| request.lines().next().unwrap_or("").contains(text)).count()
    }

    pub fn refuse(&self, start: &str, status: u16, body: &str) {
        self.state.lock().refusal = Some((start.into(), status, body.into()));
    }

    pub fn heal(&self) {
        self.state.lock().refusal = None;
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_lowercase()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn id(kind: &str, object: &Value) -> Id {
    let name = if kind == "mesh" { kind.into() } else { text(&object["Name"]) };
    [kind.into(), text(&object["Partition"]), text(&object["Namespace"]), name]
}

/// Gives an entry or a service its namespace and partition, in the spelling in which Consul answers.
fn fill_in(object: &mut Value, partition: &str, namespace: &str) {
    for (key, otherwise) in [("Partition", partition), ("Namespace", namespace)] {
        let lower_case = object.as_object_mut().unwrap().remove(&key.to_lowercase()).unwrap_or_default();
        let own = [text(&object[key]), text(&lower_case)].into_iter().find(|name| !name.is_empty());
        object[key] = own.unwrap_or(otherwise.into()).into();
    }
}

/// Consul decodes weakly, so `true` as a header's value becomes `"1"`.
fn store_headers_as_text(service: &mut Value) {
    let headers = service.pointer_mut("/RequestHeaders/Set").and_then(Value::as_object_mut);
    for value in headers.into_iter().flat_map(|headers| headers.values_mut()) {
        if let Some(flag) = value.as_bool() {
            *value = u8::from(flag).to_string().into();
        }
    }
}

/// Refuses a set of entries in which a listener and one of its services differ in protocol. Consul lets a service
/// leave tcp under a gateway other than the one that is `written`.
fn check_protocols(entries: &BTreeMap<Id, Value>, written: &Id) -> Result<(), String> {
    let gateways = entries.iter().filter(|(id, _)| id[0] == "ingress-gateway");
    let listeners = gateways.flat_map(|(id, gateway)| items(&gateway["Listeners"]).map(move |listener| (id, listener)));
    for (_, listener) in listeners.filter(|(id, listener)| *id == written || listener["Protocol"] != "tcp") {
        for service in items(&listener["Services"]).filter(|service| service["Name"] != "*") {
            let global = json!({"Partition": service["Partition"], "Namespace": "default", "Name": "global"});
            let own = entries.get(&id("service-defaults", service)).and_then(|entry| entry["Protocol"].as_str());
            let shared =
                entries.get(&id("proxy-defaults", &global)).and_then(|entry| entry["Config"]["protocol"].as_str());
            let (actual, wanted) = (own.or(shared).unwrap_or("tcp"), listener["Protocol"].as_str().unwrap_or("tcp"));
            if actual != wanted {
                let name = id("", service)[1..].join("/");
                return Err(format!(
                    "service {name:?} has protocol {actual:?}, which does not match defined listener protocol {wanted:?}"
                ));
            }
        }
    }
    Ok(())
}

/// Refuses a set of entries in which an intention has HTTP permissions for a service whose defaults say tcp.
fn check_intentions(entries: &BTreeMap<Id, Value>) -> Result<(), String> {
    let has_permissions = |entry: &&Value| items(&entry["Sources"]).any(|source| source["Permissions"].is_array());
    for intentions in entries.values().filter(has_permissions) {
        if entries.get(&id("service-defaults", intentions)).is_some_and(|defaults| defaults["Protocol"] == "tcp") {
            let name = &intentions["Name"];
            return Err(format!(
                "service {name} has protocol \"tcp\", which is incompatible with L7 intentions permissions"
            ));
        }
    }
    Ok(())
}

impl State {
    fn answer(&mut self, request: &str) -> (u16, String) {
        if let Some((_, status, body)) = self.refusal.as_ref().filter(|(start, ..)| request.starts_with(start)) {
            return (*status, body.clone());
        }
        let Some((head, body)) = request.split_once("\r\n\r\n") else { return (400, String::new()) };
        let mut words = head.split(' ');
        let (method, url) =
            (words.next().unwrap(), Url::parse(&format!("http://fake{}", words.next().unwrap())).unwrap());
        let query: BTreeMap<_, _> =
            url.query_pairs().map(|(key, value)| (key.to_string(), value.to_lowercase())).collect();
        let of_token = head.lines().find_map(|line| line.strip_prefix("x-consul-token: in-"));
        let namespace = query.get("ns").map(String::as_str).or(of_token).unwrap_or("default");
        let partition = query.get("partition").map_or("default", String::as_str);
        let cas = query.get("cas").map(|index| index.parse().unwrap());
        let named = |kind: &str, name: &str| [kind, partition, namespace, name].map(str::to_lowercase);

        match (method, &url.path_segments().unwrap().skip(1).collect::<Vec<_>>()[..]) {
            ("GET", ["agent", "self"]) => {
                (200, json!({"Config": {"Version": "1.16.4+ent", "Datacenter": "dc1"}}).to_string())
            }
            ("GET", ["config", kind]) => {
                let is_listed =
                    |id: &Id| id[0] == *kind && id[1] == partition && [id[2].as_str(), "*"].contains(&namespace);
                let listed = self.entries.iter().filter(|(id, _)| is_listed(id)).map(|(_, entry)| entry.clone());
                (200, Value::from_iter(listed).to_string())
            }
            _ if namespace == "*" => (400, "Invalid query parameter: \"ns\" - wildcard is not allowed".into()),
            ("GET", ["config", kind, name]) => match self.entries.get(&named(kind, name)) {
                Some(entry) => (200, entry.to_string()),
                None => (404, format!("Config entry not found for {kind:?} / {name:?}")),
            },
            ("DELETE", ["config", kind, name]) => self.change(named(kind, name), None, cas),
            ("PUT", ["config"]) => {
                let mut entry: Value = serde_json::from_str(body).unwrap();
                fill_in(&mut entry, partition, namespace);
                let id = id(&text(&entry["Kind"]), &entry);
                let listeners = entry.get_mut("Listeners").filter(|_| id[0] == "ingress-gateway");
                for listener in listeners.and_then(Value::as_array_mut).into_iter().flatten() {
                    listener["Protocol"] = listener["Protocol"].as_str().unwrap_or("tcp").to_lowercase().into();
                    for service in listener["Services"].as_array_mut().into_iter().flatten() {
                        fill_in(service, &id[1], &id[2]);
                        store_headers_as_text(service);
                    }
                }
                self.change(id, Some(entry), cas)
            }
            _ => (404, String::new()),
        }
    }

    /// Writes an entry, or deletes it.
    fn change(&mut self, id: Id, entry: Option<Value>, cas: Option<u64>) -> (u16, String) {
        let mut entries = self.entries.clone();
        let old = entries.remove(&id).unwrap_or_default();
        if cas.is_some_and(|index| index != old["ModifyIndex"].as_u64().unwrap_or(0)) {
            return (200, "false".into());
        }
        let index = self.index + 1;
        if let Some(mut entry) = entry {
            entry["CreateIndex"] = old["CreateIndex"].as_u64().unwrap_or(index).into();
            entry["ModifyIndex"] = index.into();
            entry["Hash"] = (u64::MAX - index).into();
            entries.insert(id.clone(), entry);
        }
        if let Err(words) = check_protocols(&entries, &id).and_then(|()| check_intentions(&entries)) {
            return (500, words);
        }
        (self.entries, self.index) = (entries, index);
        (200, "true".into())
    }
}
