//! Config entries of every kind, as `entry` resources and as the files that people keep.

mod envoy;
mod folders;
mod gateways;
mod ingress_files;
mod life;
mod order;
mod public;
mod traffic;

use pillion_tests::entry_sets::{EntrySet, key_of};
use pillion_tests::{ConsulApi, Run, Service, World, http, skipped};
use serde_json::{Value, json};

pub(crate) fn writer(world: &World) -> Service {
    world.service("ingress", &["ingress", "--datacenter", "dc1", "--writes-per-second", "0"])
}

pub(crate) async fn start() -> (World, Service) {
    let world = World::with_consul().await;
    let writer = writer(&world).up().await;
    (world, writer)
}

/// Says so if the test has to be skipped.
fn lacks_api_gateways(world: &World) -> bool {
    let is_old = world.consul_is_older([1, 16, 0]);
    if is_old {
        skipped("Consul 1.16 or newer, for API gateways and intentions");
    }
    is_old
}

/// The key of the resource for an entry.
fn key(entry: &Value) -> String {
    format!("entry.dc1.{}", key_of(entry).replace('*', "all"))
}

async fn apply_until(world: &World, entry: &Value, word: &str) -> Value {
    world.bus.apply_until(&key(entry), &json!({"entry": entry}), word).await
}

/// Spaces separate the arguments.
async fn cli(world: &World, line: &str, input: impl ToString) -> Run {
    world.cli(&Vec::from_iter(line.split(' ')), &input.to_string()).await
}

fn defaults(service: &str, protocol: &str) -> Value {
    json!({"Kind": "service-defaults", "Name": service, "Protocol": protocol})
}

fn writes(world: &World) -> usize {
    world.to_consul.count("PUT /v1/") + world.to_consul.count("DELETE /v1/")
}

const KINDS: [&str; 15] = [
    "mesh",
    "jwt-provider",
    "proxy-defaults",
    "service-defaults",
    "service-resolver",
    "service-splitter",
    "service-router",
    "service-intentions",
    "exported-services",
    "terminating-gateway",
    "inline-certificate",
    "api-gateway",
    "http-route",
    "tcp-route",
    "ingress-gateway",
];

/// Every entry that Consul has, without its bookkeeping and pillion's marks.
async fn stored(consul: &ConsulApi) -> EntrySet {
    let mut all = EntrySet::new();
    for kind in KINDS {
        let url = format!("http://{}/v1/config/{kind}", consul.address);
        let (status, body) = http(reqwest::Method::GET, &url, &consul.token, String::new()).await.unwrap();
        assert!(status == 200 || body.contains("invalid config entry kind"), "{kind}: {body}");
        for mut entry in serde_json::from_str::<Vec<Value>>(&body).unwrap_or_default() {
            let fields = entry.as_object_mut().unwrap();
            fields.retain(|name, _| !["CreateIndex", "ModifyIndex", "Hash", "Status"].contains(&name.as_str()));
            let meta = fields.remove("Meta").unwrap_or_default();
            let own = meta.as_object().into_iter().flatten().filter(|(key, _)| !key.starts_with("pillion-"));
            entry["Meta"] = Value::Object(own.map(|(key, value)| (key.clone(), value.clone())).collect());
            all.insert(key_of(&entry), entry);
        }
    }
    all
}

/// Writes or deletes each entry, again and again until Consul has taken them all.
async fn by_hand(consul: &ConsulApi, method: reqwest::Method, entries: &EntrySet) {
    // Once a tcp service is exported, Consul lets nothing redirect it, so that entry is written last.
    let is_last = |entry: &&Value| method == reqwest::Method::PUT && entry["Kind"] == "exported-services";
    let (last, first) = entries.values().partition(is_last);
    until_taken(consul, &method, first).await;
    until_taken(consul, &method, last).await;
}

async fn until_taken(consul: &ConsulApi, method: &reqwest::Method, mut left: Vec<&Value>) {
    while !left.is_empty() {
        let (before, mut words) = (left.len(), String::new());
        for entry in std::mem::take(&mut left) {
            let path = if method == reqwest::Method::PUT {
                String::new()
            } else {
                format!("/{}", key_of(entry).replacen('.', "/", 1))
            };
            let mut body = entry.clone();
            body.as_object_mut().unwrap().retain(|key, _| key != "Name" || entry["Kind"] != "mesh");
            let url = format!("http://{}/v1/config{path}", consul.address);
            let (status, answer) = http(method.clone(), &url, &consul.token, body.to_string()).await.unwrap();
            if status != 200 {
                left.push(entry);
                words = answer;
            }
        }
        assert!(left.len() < before, "{words}");
    }
}

async fn clear(consul: &ConsulApi) {
    by_hand(consul, reqwest::Method::DELETE, &stored(consul).await).await;
}
