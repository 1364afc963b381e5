//! Every service side by side, idle or under churn. It needs root, runc and Docker.

use std::time::{Duration, Instant};

use pillion_tests::setting;
use serde_json::{Value, json};

use crate::stack::{Programs, Stack, group, resources};
use crate::usage::{anonymous_mib, cpu_seconds, resident_mib};
use crate::{Report, median, timed};

const MOST_MIB: f64 = 12.0;
/// Two resyncs.
const IDLE: Duration = Duration::from_secs(120);
const ROUND: Duration = Duration::from_secs(1);
const ROUNDS_A_MINUTE: usize = 60;
/// Of each kind but `workload`, in each round.
const NAMES: usize = 5;

impl Stack {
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
            self.change_pin(round / 10).await;
        }
        if round.is_multiple_of(ROUNDS_A_MINUTE) {
            timed(&self.world, "pillion", &["gc", "--older-than", "0s"]);
        }
    }
}

pub(crate) async fn idle(report: &mut Report) {
    let stack = Stack::start(Programs::Shipped).await;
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
    let minutes = setting("PILLION_CHURN_MINUTES", 20);
    let (stack, began) = (Stack::start(Programs::Shipped).await, Instant::now());
    let (mut samples, mut pace) = (Vec::new(), tokio::time::interval(ROUND));
    pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while began.elapsed().as_secs() < minutes * 60 {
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
