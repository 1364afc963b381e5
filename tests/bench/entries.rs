//! Mixed config entries that are sent in a random order, beside a loop of `consul config write` in the right one.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures::StreamExt;
use pillion_tests::entry_sets::key_of;
use pillion_tests::{World, run as run_command};
use serde_json::{Value, json};

use crate::usage::{cpu_seconds, peak_mib};
use crate::{Report, serving};

/// Longer than a blocking query waits, and than a resync.
const IDLE: Duration = Duration::from_secs(70);

/// Each service has a whole chain, and comes after what it needs. Consul 1.8 has no intentions or API gateways among its entries.
fn entries(count: usize, has_all_kinds: bool) -> Vec<Value> {
    let front =
        json!({"Kind": "api-gateway", "Name": "front", "Listeners": [{"Name": "web", "Port": 80, "Protocol": "http"}]});
    let service = |index: usize| {
        let name = format!("s{index}");
        let subsets = json!({"v1": {"Filter": "Service.Meta.v == 1"}, "v2": {"Filter": "Service.Meta.v == 2"}});
        let splits = json!([{"Weight": 90, "ServiceSubset": "v1"}, {"Weight": 10, "ServiceSubset": "v2"}]);
        let route = json!({"Match": {"HTTP": {"PathPrefix": "/new"}}, "Destination": {"ServiceSubset": "v2"}});
        let permissions = json!([{"Action": "allow", "HTTP": {"PathPrefix": "/"}}]);
        let listener = json!({"Port": 80, "Protocol": "http", "Services": [{"Name": name}]});
        let mut all = vec![
            json!({"Kind": "service-defaults", "Name": name, "Protocol": "http"}),
            json!({"Kind": "service-resolver", "Name": name, "Subsets": subsets, "DefaultSubset": "v1"}),
            json!({"Kind": "service-splitter", "Name": name, "Splits": splits}),
            json!({"Kind": "service-router", "Name": name, "Routes": [route]}),
            json!({"Kind": "ingress-gateway", "Name": format!("g{index}"), "Listeners": [listener]}),
        ];
        if has_all_kinds && index.is_multiple_of(10) {
            let rules = json!([{"Services": [{"Name": name}]}]);
            all.extend([
                json!({"Kind": "service-intentions", "Name": name, "Sources": [{"Name": "front", "Permissions": permissions}]}),
                json!({"Kind": "http-route", "Name": name, "Parents": [{"Name": "front"}], "Hostnames": [format!("{name}.test")], "Rules": rules}),
            ]);
        }
        all
    };
    has_all_kinds.then_some(front).into_iter().chain((0..).flat_map(service)).take(count).collect()
}

/// The time until all are `ready`.
async fn converge(world: &World, entries: &[Value]) -> f64 {
    let mut shuffled = Vec::from_iter(entries);
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    let (mut statuses, began) = (world.bus.0.subscribe("pillion.status.>").await.unwrap(), Instant::now());
    let send = async |entry| world.bus.apply(&format!("entry.dc1.{}", key_of(entry)), &json!({"entry": entry})).await;
    futures::stream::iter(shuffled).map(send).buffer_unordered(64).count().await;
    let mut ready = HashSet::new();
    while ready.len() < entries.len() {
        let status: Value = serde_json::from_slice(&statuses.next().await.unwrap().payload).unwrap();
        assert_ne!(status["state"], "stalled", "{status}");
        ready.extend((status["state"] == "ready").then(|| status["name"].to_string()));
    }
    began.elapsed().as_secs_f64()
}

struct Cost {
    seconds: f64,
    cpu_seconds: f64,
    consuls_cpu_seconds: f64,
    peak_mib: f64,
}

async fn cost(entries: &[Value]) -> Cost {
    let world = World::with_consul().await;
    let writer = serving(&world, "pillion-ingress", &["--writes-per-second", "0"]).await;
    let cpu = || [&writer, world.agent.process.as_ref().unwrap()].map(cpu_seconds);
    let (before, seconds) = (cpu(), converge(&world, entries).await);
    let [cpu_seconds, consuls_cpu_seconds] = [0, 1].map(|at| cpu()[at] - before[at]);
    Cost { seconds, cpu_seconds, consuls_cpu_seconds, peak_mib: peak_mib(&writer) }
}

/// The time that Consul itself takes for the bare writes, in the right order.
async fn floor(entries: &[Value]) -> f64 {
    pillion_tls::install_provider();
    let (world, client) =
        (World::with_consul().await, reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap());
    let (url, began) = (format!("http://{}/v1/config", world.consul.address), Instant::now());
    for entry in entries {
        let request = client.put(&url).bearer_auth(&world.consul.token).body(entry.to_string());
        request.send().await.unwrap().error_for_status().unwrap();
    }
    began.elapsed().as_secs_f64()
}

async fn idle_requests(entries: &[Value]) -> f64 {
    let world = World::with_consul().await;
    let flags = ["--writes-per-second", "0", "--http-addr", &world.to_consul.address];
    let _writer = serving(&world, "pillion-ingress", &flags).await;
    converge(&world, entries).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let before = world.to_consul.count(" /v1/");
    tokio::time::sleep(IDLE).await;
    (world.to_consul.count(" /v1/") - before) as f64
}

pub(crate) async fn run(report: &mut Report) {
    let peer = World::with_consul().await;
    let [few, some, many] = [10, 1000, 10_000].map(|count| entries(count, !peer.consul_is_older([1, 16, 0])));
    some.iter().for_each(|entry| peer.write(&format!("{}.json", key_of(entry)), entry.to_string()));
    let began = Instant::now();
    for entry in &some {
        run_command(peer.consul_command(&format!("config write {}.json", key_of(entry))), b"").await.exits(0);
    }
    let theirs = began.elapsed().as_secs_f64();
    drop(peer);

    let (small, large) = (cost(&some).await, cost(&many).await);
    let what = format!("1,000 mixed entries: {:.2} s, consul config write {theirs:.1} s", small.seconds);
    report.gain(&what, theirs / small.seconds, "x", 20.0);
    let mut growth = |what: &str, unit: &str, of: fn(&Cost) -> f64, limit| {
        let what = format!("1,000 to 10,000: {what}, {:.2} to {:.2} {unit}", of(&small), of(&large));
        report.figure(&what, of(&large) / of(&small), "x", limit);
    };
    growth("time until all are ready", "s", |cost| cost.seconds, Some(12.0));
    growth("the writer's CPU time", "s", |cost| cost.cpu_seconds, Some(12.0));
    growth("Consul's CPU time", "s", |cost| cost.consuls_cpu_seconds, None);
    growth("the writer's peak memory", "MiB", |cost| cost.peak_mib, Some(12.0));
    let (least, most) = (floor(&some).await, floor(&many).await);
    report.figure(&format!("1,000 to 10,000: bare writes, {least:.2} to {most:.2} s"), most / least, "x", None);
    let text = json!(many).to_string().len() as f64 / many.len() as f64;
    let each = (large.peak_mib - small.peak_mib) * 1024.0 / (many.len() - some.len()) as f64 - text / 1024.0;
    report.figure("peak memory for each further entry, beyond its text", each, "KiB", Some(4.0));

    let (with_many, with_few) = futures::join!(idle_requests(&some), idle_requests(&few));
    report.figure("idle for 70 s with 1,000 entries: requests, beside those with 10", with_many, "", Some(with_few));
}
