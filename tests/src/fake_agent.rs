//! A fake agent of a newer Consul, or of Consul Enterprise, for services that have no checks and no `sidecar_service`.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::Url;
use serde_json::{Value, json};

use crate::FakeHttp;

#[derive(Default)]
struct State {
    /// By partition, namespace and id.
    services: BTreeMap<[String; 3], Value>,
    /// By the start of a path after `/v1/`: a status, header lines and a body.
    answers: BTreeMap<String, (u16, String, String)>,
    /// Where a request that names no namespace goes, as it would with a token of that namespace. `None` is open source.
    usual_namespace: Option<String>,
}

pub struct FakeAgent {
    pub http: FakeHttp,
    state: Arc<Mutex<State>>,
}

impl FakeAgent {
    /// It has ACLs off, and says that it is 1.16.4 with these gRPC ports, where -1 is off.
    pub async fn start(plaintext_port: i32, tls_port: i32) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let agent = Self { http: FakeHttp::start(move |request, _| shared.lock().answer(request)).await, state };
        let ports = json!({"Plaintext": plaintext_port, "TLS": tls_port});
        let own = json!({"Config": {"Version": "1.16.4", "Datacenter": "dc1"}, "xDS": {"Ports": ports}});
        agent.answers("agent/self", 200, own);
        agent.answers("agent/checks", 200, "{}");
        agent.answers("agent/connect/ca/", 200, "{}");
        agent.answers("status/leader", 200, "\"127.0.0.1:8300\"");
        for kind in ["api-gateway", "bound-api-gateway", "ingress-gateway", "terminating-gateway"] {
            agent.answers(&format!("config/{kind}"), 200, "[]");
            agent.answers(&format!("config/{kind}/"), 404, "Config entry not found");
        }
        agent.answers("acl/", 401, "ACL support disabled");
        agent.answers("internal/acl/", 401, "ACL support disabled");
        agent
    }

    pub fn as_enterprise(self, usual_namespace: &str) -> Self {
        self.state.lock().usual_namespace = Some(usual_namespace.into());
        self
    }

    /// Fixes the answer for every path that starts with `path`, unless a longer one is fixed too.
    pub fn answers(&self, path: &str, status: u16, body: impl ToString) {
        self.answers_with(path, status, "", body);
    }

    pub fn answers_with(&self, path: &str, status: u16, headers: &str, body: impl ToString) {
        self.state.lock().answers.insert(path.into(), (status, headers.into(), body.to_string()));
    }

    pub fn answers_as_usual(&self, path: &str) {
        self.state.lock().answers.remove(path);
    }

    /// Turns ACLs on. The token may do all but what is `denied`, given as `RESOURCE:ACCESS:NAME`.
    pub fn denies(&self, denied: &[&str]) {
        self.answers("internal/acl/authorize", 200, denied.join(" "));
        self.answers("acl/token/self", 200, json!({"AccessorID": "a"}));
    }

    /// Each as `PARTITION/NAMESPACE/ID`.
    pub fn services(&self) -> Vec<String> {
        self.state.lock().services.keys().map(|key| key.join("/")).collect()
    }

    /// Lays fields over a registration's `Proxy`, as central configuration does.
    pub fn merge(&self, id: &str, key: &str, value: Value) {
        let mut state = self.state.lock();
        state.services.iter_mut().find(|([.., known], _)| known == id).unwrap().1["Proxy"][key] = value;
    }
}

impl State {
    fn answer(&mut self, request: &str) -> (u16, String, String) {
        let url = Url::parse(&format!("http://agent{}", request.split(' ').nth(1).unwrap())).unwrap();
        let path = url.path().trim_start_matches("/v1/");
        let body: Value = serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap_or_default();
        if let Some((_, fixed)) = self.answers.iter().rfind(|(start, _)| path.starts_with(*start)) {
            let is_a_list_of_denials = path == "internal/acl/authorize" && fixed.0 == 200;
            return if is_a_list_of_denials { (200, String::new(), verdicts(&body, &fixed.2)) } else { fixed.clone() };
        }
        let query = |name: &str| url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned());
        let usual = self.usual_namespace.clone().unwrap_or("default".into());
        let (partition, namespace) = (query("partition").unwrap_or("default".into()), query("ns").unwrap_or(usual));
        let key = |id: &str| [partition.clone(), namespace.clone(), id.to_owned()];
        let (route, id) = path.rsplit_once('/').unwrap();
        let (status, answer) = match (route, id) {
            ("agent/service", "register") => {
                let mut service = body;
                service["Service"] = service.as_object_mut().unwrap().remove("Name").unwrap();
                let id = service.get("ID").unwrap_or(&service["Service"]).as_str().unwrap().to_owned();
                service["ID"] = id.as_str().into();
                if service["Kind"].is_string() && service["Proxy"].is_null() {
                    service["Proxy"] = json!({});
                }
                if self.usual_namespace.is_some() {
                    (service["Partition"], service["Namespace"]) = (json!(partition), json!(namespace));
                }
                self.services.insert(key(&id), service);
                (200, Value::Null)
            }
            ("agent/service/deregister", id) => {
                (if self.services.remove(&key(id)).is_some() { 200 } else { 404 }, json!("Unknown service ID"))
            }
            ("agent/service", id) => {
                self.services.get(&key(id)).map_or((404, json!("unknown service ID")), |found| (200, found.clone()))
            }
            ("agent/health/service/id", id) => {
                let found = self.services.get(&key(id));
                (if found.is_some() { 200 } else { 404 }, json!({"AggregatedStatus": "passing", "Service": found}))
            }
            ("agent", "services") => {
                let here = self.services.iter().filter(|(known, _)| **known == key(&known[2]));
                (200, here.map(|([.., id], service)| (id.clone(), service.clone())).collect())
            }
            _ => (404, json!("the fake has no such path")),
        };
        (status, String::new(), answer.to_string())
    }
}

fn verdicts(questions: &Value, denied: &str) -> String {
    let verdict = |question: &Value| {
        let asked = ["Resource", "Access", "Segment"].map(|key| question[key].as_str().unwrap()).join(":");
        json!({"Allow": denied.split(' ').all(|one| one != asked)})
    };
    Value::from_iter(questions.as_array().unwrap().iter().map(verdict)).to_string()
}
