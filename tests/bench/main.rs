//! `just bench`: release builds of the services, each beside its floor, in one run.

mod bare;
mod images;
mod latency;
mod memory;

use std::process::ExitCode;

use pillion_local::{Process, command};
use pillion_tests::{Client, World, until};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [role, url] = &arguments[..]
        && role == "bare"
    {
        bare::consume(Client::connect(url).await).await;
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
    if report.short { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

#[derive(Default)]
struct Report {
    short: bool,
}

impl Report {
    /// Prints a figure, and whether it is within its limit, if it has one.
    fn figure(&mut self, what: &str, value: f64, unit: &str, limit: Option<f64>) {
        let verdict = limit.map_or(String::new(), |limit| {
            format!("{} (at most {limit})", if value <= limit { "ok" } else { "SHORT" })
        });
        self.short |= limit.is_some_and(|limit| value > limit);
        println!("{what:<72} {value:>8.2} {unit:<4} {verdict}");
    }
}

/// Starts the program of this name that was built beside the benchmark, straight on the servers.
fn launch(world: &World, program: &str, arguments: &[&str]) -> Process {
    let mut service = command(std::env::current_exe().unwrap().with_file_name(program));
    service.args(arguments).env("NATS_URL", world.nats.url()).env("CONSUL_HTTP_ADDR", world.consul.address.to_string());
    service.env("PILLION_NODE", "n1").env("PILLION_STATE_DIR", world.path("state"));
    let name = format!("{program}-{}", arguments.first().unwrap_or(&""));
    let _ = std::fs::remove_file(world.path(&format!("{name}.log")));
    Process::start(&name, service, world.directory()).unwrap()
}

async fn serving(world: &World, program: &str, arguments: &[&str]) -> Process {
    let process = launch(world, program, arguments);
    until(program, async || process.log().contains("serving")).await;
    process
}

/// A spec that needs no outside call.
fn image(version: usize) -> Vec<u8> {
    let spec = serde_json::json!({"platform": "linux/arm64", "versions": [format!("1.30.{version}"), "1.29.7"], "verify": "off"});
    serde_json::json!({"spec": spec, "labels": {"repo": "shop"}}).to_string().into()
}
