//! `pillion audit` and `pillion-nomad`, on a real Nomad with Docker.

mod access;
mod audit;
mod cluster;
mod job_files;
mod outcomes;
mod pins;
mod repairs;
mod sidecar;
mod volumes;

use std::collections::BTreeSet;
use std::process::Command;

use pillion_tests::images::Image;
use pillion_tests::{NomadAgent, NomadVersion, Registry, Run, World, eventually, on_both_nomads, pillion, run};
use serde_json::{Value, json};

const ENVOY: &str = "envoyproxy/envoy";

const HERE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const ELSEWHERE: &str = if cfg!(target_arch = "aarch64") { "amd64" } else { "arm64" };

/// The Envoy versions that the world's Consul lists first and second.
async fn newest_envoys(world: &World) -> [String; 2] {
    let all = world.envoy_versions().await;
    [all[0].clone(), all[1].clone()]
}

/// It says that it is for this machine.
fn mislabelled() -> Image {
    Image::of(
        &format!("linux/{HERE}"),
        [pillion_tests::images::Layer::default().file("usr/bin/envoy", pillion_tests::images::elf(ELSEWHERE)).plain()],
    )
}

/// Pushes an image that Docker can run here, and returns its pinned name.
async fn push_good(registry: &Registry, name: &str) -> String {
    registry.push(name, &[Image::idler(&format!("linux/{HERE}"))]).await
}

/// An agent, not yet started, whose images all come from `registry`.
async fn agent_with_images(version: NomadVersion, world: &World, registry: &Registry, name: &str) -> NomadAgent {
    let mut agent = NomadAgent::new(version, world, name).await;
    agent.set_pause_image(&push_good(registry, "pause:3").await);
    let template = format!("{}/{ENVOY}:v${{NOMAD_envoy_version}}", registry.host());
    agent.config["client"]["meta"] = json!({"connect.sidecar_image": template, "connect.gateway_image": template});
    agent
}

/// A job with an ingress gateway in the host's network. `image` replaces the node's.
fn gateway(id: &str, name: &str, count: u8, listener: &Value, image: Option<&str>) -> Value {
    let task = image.map(|image| json!({"Config": {"image": image}}));
    let connect = json!({"Gateway": {"Ingress": {"Listeners": [listener]}}, "SidecarTask": task});
    // Nothing listens on it: the images hold no real Envoy.
    let network = json!({"Mode": "host", "DynamicPorts": [{"Label": "admin"}]});
    NomadAgent::job(
        id,
        json!({"Count": count, "Networks": [network], "Services": [{"Name": name, "PortLabel": "admin", "Connect": connect}]}),
    )
}

fn listener(port: u16, protocol: &str, service: &str) -> Value {
    json!({"Port": port, "Protocol": protocol, "Services": [{"Name": service}]})
}

/// `pillion audit ARGUMENTS`, through the proxies. The registry stands in for the public ones too.
fn audit_command(world: &World, nomad: &NomadAgent, registry: &Registry, token: &str, arguments: &str) -> Command {
    let mut command = pillion();
    command.arg("audit").args(arguments.split_whitespace()).env("NATS_URL", "nats://127.0.0.1:1");
    command.env("NOMAD_ADDR", format!("http://{}", nomad.proxy.address)).env("NOMAD_TOKEN", token);
    command.env("CONSUL_HTTP_ADDR", &world.to_consul.address).env("PILLION_PLAIN_HTTP", registry.host());
    command.env("PILLION_MIRROR", format!("docker.io={0},gcr.io={0},registry.k8s.io={0}", registry.host()));
    command
}

async fn audit(world: &World, nomad: &NomadAgent, registry: &Registry, token: &str, arguments: &str) -> Run {
    run(audit_command(world, nomad, registry, token, arguments), b"").await
}

/// `check reason subject` for each subject in a list of the report's.
fn outline(items: &Value) -> BTreeSet<String> {
    let lines = items.as_array().unwrap().iter().flat_map(|item| {
        item["subjects"]
            .as_array()
            .unwrap()
            .iter()
            .map(|subject| format!("{} {} {subject}", item["check"], item["reason"]).replace('"', ""))
    });
    lines.collect()
}

fn lines(text: &str) -> BTreeSet<String> {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).map(Into::into).collect()
}

/// The message and the hint of each item on `subject`.
fn words_on(items: &Value, subject: &str) -> String {
    let on_it = items.as_array().unwrap().iter().filter(|item| item["subjects"].to_string().contains(subject));
    on_it.map(|item| format!("{} | {}\n", item["message"].as_str().unwrap(), item["hint"].as_str().unwrap())).collect()
}

/// Runs an audit until it passes, since an allocation's services come a moment after its tasks.
async fn until_clean(audit: impl AsyncFn() -> Run) -> Run {
    eventually("a clean audit", async || {
        let run = audit().await;
        if run.code == Some(0) { Ok(run) } else { Err(run) }
    })
    .await
}

/// Whether to skip a test that submits an ingress gateway.
fn lacks_gateways(version: NomadVersion, world: &World) -> bool {
    let is_lacking = version == NomadVersion::New && world.consul_is_older([1, 11, 0]);
    if is_lacking {
        pillion_tests::skipped("Consul 1.11, since an older one refuses the ingress entries that this Nomad writes");
    }
    is_lacking
}

/// Audits a fake Nomad that has these answers, by path, and an empty list for any other. Something must be found.
async fn audit_a_fake(world: &World, answers: Value, arguments: &str) -> Value {
    let fake = pillion_tests::FakeHttp::start(move |request, _| {
        let path = request.split([' ', '?']).nth(1).unwrap().trim_start_matches("/v1/");
        (200, String::new(), answers.get(path).unwrap_or(&json!([])).to_string())
    })
    .await;
    let mut command = pillion();
    command
        .args(["audit", "-o", "json", "--skip", "pause-images", "--nomad-addr", &fake.address])
        .args(arguments.split(' '));
    command.env("CONSUL_HTTP_ADDR", &world.to_consul.address);
    run(command, b"").await.exits(1).json()
}
