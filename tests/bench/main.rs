//! `just bench`: release builds of the services, each beside its floor, in one run.

mod bare;
mod bootstrap;
mod cgroup;
mod csi;
mod failover;
mod fleet;
mod images;
mod ingress;
mod init;
mod latency;
mod limits;
mod memory;
mod nomad;
mod workloads;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use futures::StreamExt;
use pillion_local::{Process, command};
use pillion_tests::{Client, World, until};
use serde_json::Value;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [role, url] = &arguments[..]
        && role == "bare"
    {
        bare::consume(Client::connect(url).await).await;
    }
    if let [role, stream] = &arguments[..]
        && role == "replay"
    {
        bare::replay(Client::connect(&std::env::var("NATS_URL").unwrap()).await, stream).await;
        return ExitCode::SUCCESS;
    }
    if let [role, program, arguments @ ..] = &arguments[..]
        && role == "measure"
    {
        return bootstrap::measure(program, arguments);
    }
    let chosen = |name: &str| arguments.is_empty() || arguments.iter().any(|given| given == name);
    let mut report = Report::default();
    if chosen("latency") {
        latency::run(&mut report).await;
    }
    if chosen("idle") {
        memory::idle(&mut report).await;
    }
    if chosen("scale") {
        memory::scale(&mut report).await;
    }
    if chosen("images") {
        images::run_all(&mut report).await;
    }
    if chosen("bootstrap") {
        bootstrap::beside_consul(&mut report).await;
    }
    if chosen("reasons") {
        bootstrap::reasons(&mut report).await;
    }
    if chosen("init") {
        init::run(&mut report).await;
    }
    if chosen("csi") {
        csi::run(&mut report).await;
    }
    if chosen("ingress") {
        ingress::run(&mut report).await;
    }
    if chosen("fleet") {
        fleet::run(&mut report).await;
    }
    if chosen("failover") {
        failover::run(&mut report).await;
    }
    if chosen("limits") {
        limits::run(&mut report).await;
    }
    if chosen("nomad") {
        nomad::run(&mut report).await;
    }
    if chosen("workloads") {
        workloads::run(&mut report).await;
    }
    if report.short { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

#[derive(Default)]
struct Report {
    short: bool,
}

impl Report {
    /// Prints a figure, and whether it is within its limit, if it has one.
    fn figure(&mut self, what: &str, value: f64, unit: &str, limit: Option<f64>) {
        self.judge(what, value, unit, limit.map(|limit| (value <= limit, format!("at most {limit}"))));
    }

    /// For a figure that has to reach `least`.
    fn gain(&mut self, what: &str, value: f64, unit: &str, least: f64) {
        self.judge(what, value, unit, Some((value >= least, format!("at least {least}"))));
    }

    fn judge(&mut self, what: &str, value: f64, unit: &str, limit: Option<(bool, String)>) {
        self.short |= limit.as_ref().is_some_and(|(holds, _)| !holds);
        let verdict = limit.map(|(holds, limit)| format!("{} ({limit})", if holds { "ok" } else { "SHORT" }));
        println!("{what:<72} {value:>8.2} {unit:<4} {}", verdict.unwrap_or_default());
    }
}

/// A release build, or the benchmark itself.
fn built(program: &str) -> PathBuf {
    if program == "pillion-bench" {
        return std::env::current_exe().unwrap();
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
