//! Every service side by side, idle or under churn. It needs root, runc and Docker.

use std::time::{Duration, Instant};

use pillion_local::{Port, Process};
use pillion_tests::images::Image;
use pillion_tests::{NomadAgent, NomadVersion, Registry, World, until};
use serde_json::{Value, json};

use crate::usage::{anonymous_mib, cpu_seconds, resident_mib};
use crate::{Report, launch, launch_as, launch_plugin, median, serving, timed};

const MOST_MIB: f64 = 12.0;
/// Two resyncs.
const IDLE: Duration = Duration::from_secs(120);
const ROUND: Duration = Duration::from_secs(1);
const ROUNDS_A_MINUTE: usize = 60;
/// Of each kind but `workload`, in each round.
const NAMES: usize = 5;
const PIN: &str = "connect.sidecar_image";

/// Fields are dropped in this order, so the directory goes last.
struct Stack {
    services: Vec<(&'static str, Process)>,
    nomad: NomadAgent,
    registry: Registry,
    world: World,
}

/// A resource and two specs for it, each after those that it refers to.
fn resources(name: &str) -> [(String, [Value; 2]); 5] {
    let image = |version| json!({"versions": [version], "verify": "off"});
    let sidecar = json!({"sidecar_service": {"check": {"ttl": "1h"}}});
    let proxy = |port| json!({"services": [{"name": name, "port": port, "connect": sidecar}]});
    let ingress = |port| json!({"entry": {"listeners": [{"port": port, "services": [{"name": name}]}]}});
    let volume = |turn| json!({"external_id": name, "access_mode": "single-node-writer", "context": {"turn": turn}});
    [
        (format!("image.n1.{name}"), ["1.30.0", "1.31.0"].map(image)),
        (format!("proxy.n1.{name}"), [80, 81].map(proxy)),
        (format!("ingress.dc1.{name}"), [80, 81].map(ingress)),
        (format!("volume.dir.{name}"), ["1", "2"].map(volume)),
        (format!("claim.n1.dir.{name}"), ["published", "released"].map(|want| json!({"volume": name, "want": want}))),
    ]
}

fn group(name: &str) -> (String, [Value; 2]) {
    let spec = |time| {
        let config = json!({"command": "sleep", "args": [time]});
        let task = json!({"name": "app", "driver": "exec", "config": config, "kill_timeout": "0s"});
        json!({"network": {"ports": {"web": {}}}, "services": [{"name": name, "port": "web"}], "tasks": [task]})
    };
    (format!("workload.n1.{name}"), ["1h", "2h"].map(spec))
}

impl Stack {
    async fn start() -> Self {
        let world = World::with_consul().await;
        let registry = Registry::start(&world).await;
        let mut nomad = NomadAgent::new(NomadVersion::Old, &world, "nomad").await;
        let template = |name| format!("{}/{name}:v${{NOMAD_envoy_version}}", registry.host());
        nomad.config["client"]["meta"] =
            json!({PIN: template("envoy-0"), "connect.gateway_image": template("envoy-0")});
        let platform = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };
        for name in ["envoy-0", "envoy-1"] {
            registry.push(&format!("{name}:v1.14.5"), &[Image::idler(platform)]).await;
        }
        nomad.start().await;
        world.write("nomad.token", nomad.token_for(&world, "nomad --pin").await);
        let (address, token) = (nomad.address().to_string(), world.path("nomad.token").display().to_string());

        let (plugin, flag) = launch_plugin(&world);
        let mut services = vec![("directory plugin", plugin)];
        for (name, program, arguments) in [
            ("resolver", "pillion-resolver", &["--plain-http", registry.host()][..]),
            ("bootstrap runner", "pillion-bootstrap", &[]),
            ("ingress writer", "pillion-ingress", &[]),
            ("CSI controller", "pillion-csi", &["controller", "--plugin", &flag]),
            ("CSI node", "pillion-csi", &["node", "--plugin", &flag]),
            ("node agent", "pillion-node", &["--host-network", "default=127.0.0.1"]),
            ("workload runner", "pillion-workload", &["--driver", "exec"]),
        ] {
            services.push((name, serving(&world, program, arguments).await));
        }
        let bridge = ["--pin", "--nomad-addr", &address, "--nomad-token-file", &token];
        services.push(("Nomad bridge", launch(&world, "pillion-nomad", &bridge)));
        let http = Port::reserve().unwrap().address().to_string();
        services.push(("monitor", launch(&world, "pillion-monitor", &["--http", &http])));
        services.push(("standby resolver", launch_as(&world, "standby", "pillion-resolver", &[])));

        // One resource each, so that the code which does the work has been paged in.
        for (key, [spec, _]) in resources("lasting").into_iter().chain([group("lasting-group")]) {
            world.bus.apply_until(&key, &spec, "ready").await;
        }
        let stack = Self { services, nomad, registry, world };
        stack.until_pinned("envoy-0").await;
        stack
    }

    async fn until_pinned(&self, name: &str) {
        let is_pinned = |image: &str| image.contains(name) && image.contains("@sha256:");
        until("the pin", async || self.nomad.meta().await["Dynamic"][PIN].as_str().is_some_and(is_pinned)).await;
    }

    /// Makes, changes and deletes them.
    async fn cycle(&self, resources: &[(String, [Value; 2])]) {
        for turn in 0..2 {
            for (key, specs) in resources {
                self.world.bus.apply_until(key, &specs[turn], "ready").await;
            }
        }
        for (key, _) in resources.iter().rev() {
            self.world.bus.delete_and_wait(key).await;
        }
    }

    /// No name comes twice, so whatever is kept for each one adds up.
    async fn round(&self, round: usize) {
        let sets = (0..NAMES).map(async |index| self.cycle(&resources(&format!("r{round}-{index}"))).await);
        let node = async {
            self.world.bus.apply_until("node.n1.agent", &json!({"meta": {"round": round.to_string()}}), "ready").await
        };
        let group = [group(&format!("g{round}"))];
        futures::join!(futures::future::join_all(sets), self.cycle(&group), node);
        if round.is_multiple_of(10) {
            let name = format!("envoy-{}", 1 - round / 10 % 2);
            self.nomad
                .set_meta(json!({PIN: format!("{}/{name}:v${{NOMAD_envoy_version}}", self.registry.host())}))
                .await;
            self.until_pinned(&name).await;
        }
        if round.is_multiple_of(ROUNDS_A_MINUTE) {
            timed(&self.world, "pillion", &["gc", "--older-than", "0s"]);
        }
    }

    async fn stop(self) {
        for key in ["workload.n1.lasting-group", "claim.n1.dir.lasting"] {
            self.world.bus.delete_and_wait(key).await;
        }
    }

    fn each(&self, figure: fn(&Process) -> f64) -> Vec<f64> {
        self.services.iter().map(|(_, process)| figure(process)).collect()
    }
}

pub(crate) async fn idle(report: &mut Report) {
    let stack = Stack::start().await;
    let before = stack.each(cpu_seconds);
    tokio::time::sleep(IDLE).await;
    for ((name, process), before) in stack.services.iter().zip(before) {
        report.figure(&format!("idle {name}: memory"), resident_mib(process), "MiB", Some(MOST_MIB));
        let share = (cpu_seconds(process) - before) / IDLE.as_secs_f64() * 100.0;
        report.figure(&format!("idle {name}: share of a core"), share, "%", Some(0.1));
    }
    stack.stop().await;
}

pub(crate) async fn churn(report: &mut Report) {
    let minutes: f64 = std::env::var("PILLION_CHURN_MINUTES").map_or(20.0, |minutes| minutes.parse().unwrap());
    let (stack, began) = (Stack::start().await, Instant::now());
    let (mut samples, mut pace) = (Vec::new(), tokio::time::interval(ROUND));
    pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while began.elapsed().as_secs_f64() < minutes * 60.0 {
        pace.tick().await;
        stack.round(samples.len()).await;
        samples.push((began.elapsed().as_secs_f64() / 60.0, [resident_mib, anonymous_mib].map(|of| stack.each(of))));
    }
    report.figure(&format!("churn for {minutes} minutes: rounds"), samples.len() as f64, "", None);
    for (index, (name, _)) in stack.services.iter().enumerate() {
        let [resident, anonymous] =
            [0, 1].map(|sort| Vec::from_iter(samples.iter().map(|(minute, all)| (*minute, all[sort][index]))));
        let [early, late] = early_and_late(&resident);
        report.figure(&format!("churn, {name}: from {early:.2} to {late:.2} MiB"), late / early, "x", Some(1.05));
        let [early, late] = early_and_late(&anonymous);
        report.figure(&format!("churn, {name}: anonymous, from {early:.2} to {late:.2} MiB"), late / early, "x", None);
        let most = resident.iter().map(|point| point.1).fold(0.0, f64::max);
        report.figure(&format!("churn, {name}: the most"), most, "MiB", Some(MOST_MIB));
        report.curve(["minutes", "resident MiB"], name, resident.into_iter().step_by(10));
        report.curve(["minutes", "anonymous MiB"], name, anonymous.into_iter().step_by(10));
    }
    stack.stop().await;
}

/// The medians of the second quarter and the last. The first is the warm-up.
fn early_and_late(points: &[(f64, f64)]) -> [f64; 2] {
    [1, 3].map(|quarter| {
        median(points[points.len() * quarter / 4..][..points.len() / 4].iter().map(|point| point.1).collect())
    })
}
