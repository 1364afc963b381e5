//! The bytes that each service has allocated and not freed, after some changes and after ten times as many.

use std::ops::Range;
use std::time::Duration;

use futures::StreamExt;
use pillion_local::Process;
use pillion_tests::setting;
use serde_json::{Value, json};

use crate::stack::{Programs, Stack, group, resources};
use crate::{Report, timed};

/// A name is made, changed eight times and deleted. No name comes twice, so whatever is kept for each adds up.
const CHANGES_OF_A_NAME: usize = 10;
const NAMES_AT_ONCE: usize = 8;
const NAMES_FOR_EACH_PIN: usize = 100;
/// A service forgets a deleted name within two resyncs.
const REST: Duration = Duration::from_secs(125);
/// The heap is the least of this many readings, a second apart, so that a pass under way does not count.
const READINGS: usize = 10;

/// Starting a task takes far longer than any other change, so a workload changes its service's tags.
fn tagged_group(name: &str) -> (String, [Value; 2]) {
    let (key, [mut one, _]) = group(name);
    let other = one.clone();
    one["services"][0]["tags"] = json!(["changed"]);
    (key, [one, other])
}

async fn change(stack: &Stack, names: Range<usize>) {
    let bus = &stack.world.bus;
    let life = async |index: usize| {
        let name = format!("r{index:07}");
        let all = Vec::from_iter(resources(&name).into_iter().chain([tagged_group(&format!("g{index:07}"))]));
        for turn in 1..CHANGES_OF_A_NAME {
            for (key, specs) in &all {
                bus.apply_until(key, &specs[turn % 2], "ready").await;
            }
        }
        for (key, _) in all.iter().rev() {
            bus.delete_and_wait(key).await;
        }
    };
    let lives = futures::stream::iter(names.clone()).for_each_concurrent(NAMES_AT_ONCE, life);
    let node = async {
        for turn in names.start * CHANGES_OF_A_NAME..names.end * CHANGES_OF_A_NAME {
            bus.apply_until("node.n1.agent", &json!({"meta": {"turn": format!("{turn:07}")}}), "ready").await;
        }
    };
    let pins = async {
        for turn in names.start / NAMES_FOR_EACH_PIN..names.end / NAMES_FOR_EACH_PIN {
            stack.change_pin(turn).await;
        }
    };
    futures::join!(lives, node, pins);
}

async fn kib_at_rest(stack: &Stack) -> Vec<f64> {
    timed(&stack.world, "pillion-counted", &["gc", "--older-than", "0s"]);
    tokio::time::sleep(REST).await;
    let kib = |process: &Process| {
        let bytes = std::fs::read_to_string(stack.world.path(&format!("state.heap-{}", process.id()))).unwrap();
        bytes.parse::<f64>().unwrap() / 1024.0
    };
    let mut least = stack.each(kib);
    for _ in 1..READINGS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        least.iter_mut().zip(stack.each(kib)).for_each(|(least, now)| *least = least.min(now));
    }
    least
}

pub(crate) async fn run(report: &mut Report) {
    let changes = setting("PILLION_HEAP_CHANGES", 100_000) as usize;
    let (stack, names) = (Stack::start(Programs::Counted).await, changes / CHANGES_OF_A_NAME);
    change(&stack, 0..names / 10).await;
    let early = kib_at_rest(&stack).await;
    change(&stack, names / 10..names).await;
    let late = kib_at_rest(&stack).await;
    for ((name, _), (early, late)) in stack.services.iter().zip(early.into_iter().zip(late)) {
        let what = format!("heap, {name}: from {early:.0} to {late:.0} KiB in {changes} changes");
        report.figure(&what, late / early, "x", Some(1.0));
    }
    stack.stop().await;
}
