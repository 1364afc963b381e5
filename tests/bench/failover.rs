//! How long a cluster service is away when its active replica ends.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pillion_local::Signal;
use pillion_tests::subjects::{Csi, Form, Ingress, Resolver};
use pillion_tests::{Subject, World, until};
use serde_json::{Value, json};

use crate::{Report, launch_as, launch_plugin, time_until};

const BUSY_FOR: Duration = Duration::from_secs(600);
const THREADS_FOR_EACH_CORE: usize = 4;

/// Lists each cluster service's program, with a resource's key and spec.
fn services() -> [(&'static str, &'static str, Value); 3] {
    [
        ("pillion-resolver", Resolver::KEY, Resolver::spec(Form::First)),
        ("pillion-ingress", Ingress::KEY, Ingress::spec(Form::First)),
        ("pillion-csi", Csi::VOLUME, Csi::volume()),
    ]
}

pub(crate) async fn run(report: &mut Report) {
    let services = services();
    // Side by side, since most of it is waiting for leases.
    let slowest = futures::future::join_all(services.iter().map(async |(program, key, spec)| {
        let (world, message) = (World::with_consul().await, json!({"spec": spec}));
        let (_plugin, plugin) = launch_plugin(&world);
        let arguments = if *program == "pillion-csi" { vec!["controller", "--plugin", &plugin] } else { vec![] };
        let mut active = launch_as(&world, "first", program, &arguments);
        time_until(&world, key, &message, "ready").await;
        let mut slowest = [0.0_f64; 2];
        for (turn, is_killed) in [false; 10].into_iter().chain([true; 4]).enumerate() {
            let standby = launch_as(&world, &format!("standby-{turn}"), program, &arguments);
            until("the standby", async || standby.log().contains("standing by")).await;
            let began = Instant::now();
            active.signal(if is_killed { Signal::KILL } else { Signal::TERM });
            // Or the old replica might still answer the message.
            until("its end", async || active.exit_status().is_some()).await;
            time_until(&world, key, &message, "ready").await;
            let slowest = &mut slowest[usize::from(is_killed)];
            (*slowest, active) = (slowest.max(began.elapsed().as_secs_f64()), standby);
        }
        slowest
    }));
    for ((program, ..), [stopped, killed]) in services.iter().zip(slowest.await) {
        report.figure(&format!("{program}: the slowest of 10 takeovers after SIGTERM"), stopped, "s", Some(1.0));
        report.figure(&format!("{program}: the slowest of 4 takeovers after SIGKILL"), killed, "s", Some(5.0));
    }
}

/// Each service has a standby, and gets a message every second while threads spin on every core.
pub(crate) async fn on_busy_cores(report: &mut Report) {
    static IS_BUSY: AtomicBool = AtomicBool::new(true);
    let world = World::with_consul().await;
    let ((_plugin, plugin), mut pairs) = (launch_plugin(&world), Vec::new());
    for (program, key, spec) in services() {
        let arguments = if program == "pillion-csi" { vec!["controller", "--plugin", &plugin] } else { vec![] };
        let leader = launch_as(&world, program, program, &arguments);
        world.bus.apply_until(key, &spec, "ready").await;
        let standby = launch_as(&world, &format!("{program}-standby"), program, &arguments);
        until("the standby", async || standby.log().contains("standing by")).await;
        pairs.push((program, [leader, standby]));
    }
    for _ in 0..THREADS_FOR_EACH_CORE * std::thread::available_parallelism().unwrap().get() {
        std::thread::spawn(|| {
            while IS_BUSY.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        });
    }
    let (began, mut pace) = (Instant::now(), tokio::time::interval(Duration::from_secs(1)));
    while began.elapsed() < BUSY_FOR {
        pace.tick().await;
        for (_, key, spec) in services() {
            world.bus.apply_until(key, &spec, "ready").await;
        }
    }
    IS_BUSY.store(false, Ordering::Relaxed);
    for (program, replicas) in pairs {
        // A replica logs this at the start of each term, even one that follows its own.
        let terms: usize = replicas.iter().map(|replica| replica.log().matches("serving").count()).sum();
        report.figure(&format!("{program}: takeovers in ten minutes on busy cores"), (terms - 1) as f64, "", Some(0.0));
    }
}
