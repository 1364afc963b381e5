//! Resident memory: of idle services, and for each resource.

use std::time::{Duration, Instant};

use futures::StreamExt;
use pillion_local::{Port, Process};
use pillion_tests::subjects::{Bootstrap, Csi, Form, Ingress, Resolver};
use pillion_tests::{Subject, World, http, until};

use crate::{Report, image, launch, launch_plugin, serving};

/// A figure from one of the process's files in `/proc`.
pub(crate) fn proc_figure(process: &Process, file: &str, field: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok()).unwrap()
}

fn kib(process: &Process, field: &str) -> f64 {
    proc_figure(process, "status", field)
}

pub(crate) async fn idle(report: &mut Report) {
    let world = World::with_consul().await;
    let (_plugin, plugin) = launch_plugin(&world);
    let mut services = Vec::new();
    for (program, arguments) in [
        ("pillion-resolver", &[][..]),
        ("pillion-bootstrap", &[]),
        ("pillion-ingress", &[]),
        ("pillion-node", &[]),
        ("pillion-csi", &["controller", "--plugin", &plugin]),
        ("pillion-csi", &["node", "--plugin", &plugin]),
    ] {
        services.push((
            format!("{program} {}", arguments.first().unwrap_or(&"")),
            serving(&world, program, arguments).await,
        ));
    }
    // One resource each, so that the code which does the work has been paged in.
    for (key, spec) in [
        (Resolver::KEY, Resolver::spec(Form::First)),
        (Bootstrap::KEY, Bootstrap::spec(Form::First)),
        (Ingress::KEY, Ingress::spec(Form::First)),
        (Csi::VOLUME, Csi::volume()),
        (Csi::KEY, Csi::spec(Form::First)),
    ] {
        world.bus.apply_until(key, &spec, "ready").await;
    }
    tokio::time::sleep(Duration::from_secs(10)).await;
    for (name, process) in &services {
        report.figure(&format!("idle memory, {name}"), kib(process, "VmRSS") / 1024.0, "MiB", Some(12.0));
    }
}

pub(crate) async fn scale(report: &mut Report) {
    const RESOURCES: usize = 100_000;
    let (world, port) = (World::new().await, Port::reserve().unwrap());
    let (address, url) = (port.address().to_string(), format!("http://{}/metrics", port.address()));
    let all_ready = async || {
        let metrics = http(reqwest::Method::GET, &url, "", String::new()).await.unwrap_or_default().1;
        metrics.contains(&format!("pillion_resources{{kind=\"image\",state=\"ready\"}} {RESOURCES}\n"))
    };
    let mut resolver = serving(&world, "pillion-resolver", &["--http", &address]).await;
    let empty = kib(&resolver, "VmRSS");
    let each = |process: &Process| (kib(process, "VmHWM") - empty) / RESOURCES as f64;

    let began = Instant::now();
    let send = async |index| {
        world.bus.send_bytes(&format!("image.node-{}.envoy-{}", index % 1000, index / 1000), &image(0)).await
    };
    futures::stream::iter(0..RESOURCES).map(send).buffer_unordered(64).count().await;
    until("all to be ready", all_ready).await;
    report.figure("100,000 resources: sent and ready", began.elapsed().as_secs_f64(), "s", None);
    report.figure("100,000 resources: peak memory for each, while they arrive", each(&resolver), "KiB", Some(2.0));

    resolver.stop().await;
    let (marks, began) = (world.bus.write_marks().await, Instant::now());
    let resolver = launch(&world, "pillion-resolver", &["--http", &address]);
    until("all to be checked again", all_ready).await;
    report.figure("100,000 resources: restarted and all checked again", began.elapsed().as_secs_f64(), "s", None);
    report.figure("100,000 resources: peak memory for each, after the restart", each(&resolver), "KiB", Some(2.0));
    assert_eq!(world.bus.write_marks().await, marks, "the restart wrote to the bus");
}
