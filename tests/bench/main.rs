//! `just bench`: `dist` builds of the services, each beside its floor, in one run.

mod bare;
mod bootstrap;
mod cgroup;
mod claims;
mod csi;
mod entries;
mod failover;
mod fake_nodes;
mod fleet;
mod heap;
mod images;
mod ingress;
mod init;
mod latency;
mod limits;
mod nomad;
mod relay;
mod report;
mod rollout;
mod scale;
mod stack;
mod steady;
mod usage;
mod workloads;

use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::time::Instant;

use futures::StreamExt;
use futures::future::LocalBoxFuture;
use pillion_local::{Process, command};
use pillion_tests::{Client, World, until};
use serde_json::Value;

use report::Report;

type Benchmark = fn(&mut Report) -> LocalBoxFuture<'_, ()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("latency", |report| Box::pin(latency::run(report))),
    ("scale", |report| Box::pin(scale::run(report))),
    ("million", |report| Box::pin(scale::a_million(report))),
    ("idle", |report| Box::pin(steady::idle(report))),
    ("churn", |report| Box::pin(steady::churn(report))),
    ("heap", |report| Box::pin(heap::run(report))),
    ("images", |report| Box::pin(images::run_all(report))),
    ("bootstrap", |report| Box::pin(bootstrap::beside_consul(report))),
    ("reasons", |report| Box::pin(bootstrap::reasons(report))),
    ("run", |report| Box::pin(relay::run_beside_direct(report))),
    ("relays", |report| Box::pin(relay::many_in_the_service(report))),
    ("init", |report| Box::pin(init::run(report))),
    ("csi", |report| Box::pin(csi::run(report))),
    ("claims", |report| Box::pin(claims::run(report))),
    ("ingress", |report| Box::pin(ingress::run(report))),
    ("entries", |report| Box::pin(entries::run(report))),
    ("fleet", |report| Box::pin(fleet::run(report))),
    ("rollout", |report| Box::pin(rollout::run(report))),
    ("failover", |report| Box::pin(failover::run(report))),
    ("busy", |report| Box::pin(failover::on_busy_cores(report))),
    ("limits", |report| Box::pin(limits::run(report))),
    ("nomad", |report| Box::pin(nomad::run(report))),
    ("workloads", |report| Box::pin(workloads::run(report))),
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [role, url] = &arguments[..]
        && role == "bare"
    {
        bare::consume(Client::connect(url).await).await;
    }
    if let [role, streams @ ..] = &arguments[..]
        && (role == "replay" || role == "paced-replay")
    {
        // Each has its own connection. Flow control lets three get further behind together than NATS allows one client.
        let replay = async |stream: &String| {
            // As in the services: with less room, the client drops what flow control lets through.
            let options = async_nats::ConnectOptions::new().subscription_capacity(1 << 20);
            let client = Client(options.connect(std::env::var("NATS_URL").unwrap()).await.unwrap());
            bare::replay(&client, stream, role != "replay").await;
        };
        futures::future::join_all(streams.iter().map(replay)).await;
        return ExitCode::SUCCESS;
    }
    if let [role, program, arguments @ ..] = &arguments[..]
        && role == "measure"
    {
        return bootstrap::measure(program, arguments);
    }
    let names = Vec::from_iter(BENCHMARKS.iter().map(|(name, _)| *name));
    if let Some(unknown) = arguments.iter().find(|given| !names.contains(&given.as_str())) {
        eprintln!("there is no benchmark `{unknown}`; there are: {}", names.join(", "));
        return ExitCode::from(2);
    }
    let mut short = Vec::new();
    for (name, run) in BENCHMARKS {
        if arguments.is_empty() || arguments.iter().any(|given| given == name) {
            let mut report = Report::default();
            run(&mut report).await;
            report.save(&built("figures").join(name).with_extension("json"));
            short.extend(report.short.then_some(*name));
        }
    }
    if short.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("a figure falls short in: {}", short.join(", "));
    ExitCode::FAILURE
}

/// Finds a program that `just build` made, or one of the benchmarks' own.
fn built(program: &str) -> PathBuf {
    if matches!(program, "pillion-bench" | "pillion-counted") {
        return std::env::current_exe().unwrap().with_file_name(program);
    }
    PathBuf::from(std::env::var_os("PILLION_BENCH_PROGRAMS").expect("run this with `just bench`")).join(program)
}

fn median(mut values: Vec<f64>) -> f64 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Starts a program, straight on the servers.
fn launch(world: &World, program: &str, arguments: &[&str]) -> Process {
    launch_as(world, &format!("{program}-{}", arguments.first().unwrap_or(&"")), program, arguments)
}

/// Starts the directory plugin, and gives the value of `--plugin` for it.
fn launch_plugin(world: &World) -> (Process, String) {
    let (socket, data) = (format!("unix://{}", world.path("csi.sock").display()), world.path("data"));
    let plugin = launch(world, "pillion-csi-dir", &["--endpoint", &socket, "--data-dir", data.to_str().unwrap()]);
    (plugin, format!("dir={socket}"))
}

/// `name` names its log.
fn launch_as(world: &World, name: &str, program: &str, arguments: &[&str]) -> Process {
    let mut service = command(built(program));
    service.args(arguments).env("NATS_URL", world.nats.url()).env("CONSUL_HTTP_ADDR", world.consul.address.to_string());
    service.env("PILLION_NODE", "n1").env("PILLION_STATE_DIR", world.path("state"));
    let _ = std::fs::remove_file(world.path(&format!("{name}.log")));
    Process::start(name, service, world.directory()).unwrap()
}

async fn serving(world: &World, program: &str, arguments: &[&str]) -> Process {
    let process = launch(world, program, arguments);
    until(program, async || process.log().contains("serving")).await;
    process
}

/// From its start to its end, in ms.
fn timed(world: &World, program: &str, arguments: &[&str]) -> f64 {
    let mut command = command(built(program));
    command.args(arguments).env("NATS_URL", world.nats.url()).current_dir(world.directory()).stdout(Stdio::null());
    let began = Instant::now();
    assert!(command.status().unwrap().success());
    began.elapsed().as_secs_f64() * 1000.0
}

/// Sends a message, and gives the time in ms until a subscriber has its status in this state.
async fn time_until(world: &World, key: &str, message: &Value, state: &str) -> f64 {
    let mut statuses = world.bus.0.subscribe(format!("pillion.status.{key}")).await.unwrap();
    let began = Instant::now();
    let generation = world.bus.send(key, message).await;
    let answers = |status: Value| status["generation"] == generation && status["state"] == state;
    while !answers(serde_json::from_slice(&statuses.next().await.unwrap().payload).unwrap()) {}
    began.elapsed().as_secs_f64() * 1000.0
}

/// A spec that needs no outside call.
fn image(version: usize) -> Vec<u8> {
    let spec = serde_json::json!({"platform": "linux/arm64", "versions": [format!("1.30.{version}"), "1.29.7"], "verify": "off"});
    serde_json::json!({"spec": spec, "labels": {"repo": "shop"}}).to_string().into()
}
