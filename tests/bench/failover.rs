//! How long a cluster service is away when its active replica ends.

use std::time::Instant;

use pillion_local::Signal;
use pillion_tests::subjects::{Csi, Form, Ingress, Resolver};
use pillion_tests::{Subject, World, until};
use serde_json::json;

use crate::{Report, launch_as, launch_plugin, time_until};

pub(crate) async fn run(report: &mut Report) {
    let services = [
        ("pillion-resolver", Resolver::KEY, Resolver::spec(Form::First)),
        ("pillion-ingress", Ingress::KEY, Ingress::spec(Form::First)),
        ("pillion-csi", Csi::VOLUME, Csi::volume()),
    ];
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
