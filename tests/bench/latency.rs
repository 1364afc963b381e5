//! From a publish to its status on a plain subscription.

use std::time::Instant;

use futures::StreamExt;
use pillion_local::provision::{NATS_NEWEST, NATS_OLDEST};
use pillion_tests::World;
use serde_json::Value;

use crate::{Report, image, serving};

const WARM_UP: usize = 500;
const SAMPLES: usize = 5000;
const NAMES: usize = 1000;

pub(crate) async fn run(report: &mut Report) {
    for nats in [NATS_OLDEST, NATS_NEWEST] {
        let world = World::on(&nats).await;
        let _resolver = serving(&world, "pillion-resolver", &[]).await;
        let _bare = serving(&world, "pillion-bench", &["bare", &world.nats.url()]).await;
        let mut statuses = world.bus.0.subscribe("pillion.status.>").await.unwrap();

        // The two take turns, so that whatever else the machine does falls on both alike.
        let mut times = [Vec::new(), Vec::new()];
        for round in 0..WARM_UP + SAMPLES {
            for (kind, times) in ["bare", "image"].into_iter().zip(&mut times) {
                let (subject, body) = (format!("pillion.desired.{kind}.n1.r{}", round % NAMES), image(round));
                let began = Instant::now();
                let ack = world.bus.request(&subject, &body).await.unwrap();
                let answers = |status: Value| status["generation"] == ack["seq"] && status["state"] == "ready";
                while !answers(serde_json::from_slice(&statuses.next().await.unwrap().payload).unwrap()) {}
                times.push(began.elapsed().as_secs_f64() * 1000.0);
            }
        }

        let version = world.bus.0.server_info().version;
        for (name, times) in ["bare", "pillion"].into_iter().zip(&mut times) {
            times[WARM_UP..].sort_by(f64::total_cmp);
            let points = (1..100).map(|percent| (percent as f64, times[WARM_UP + SAMPLES * percent / 100]));
            report.curve(["percentile", &format!("ms, on NATS {version}")], name, points);
        }
        for (percent, limit) in [(50, 2.0), (99, 4.0)] {
            let [bare, ours] = times.each_ref().map(|times| times[WARM_UP + SAMPLES * percent / 100]);
            let what = format!("publish to status, NATS {version}, p{percent}: {ours:.2} ms, bare {bare:.2} ms");
            report.figure(&what, ours / bare, "x", Some(limit));
        }
    }
}
