//! When passes run.

use std::time::Duration;

use pillion_schemas::State;
use tokio::time::{Instant, sleep};

use crate::harness::{HOUR, RESYNC, run, run_with_seed, until};

fn pauses(looks: &[Instant]) -> Vec<Duration> {
    looks.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[test]
fn a_burst_of_messages_during_a_pass_costs_one_more_pass() {
    run(async |h| {
        let _replica = h.start("a");
        h.world().delays.insert("desk".into(), Duration::from_millis(100));
        h.set("desk", "first").await;
        until(async || !h.world().looks.is_empty()).await;
        for number in 0..50 {
            h.set("desk", &format!("between-{number}")).await;
            tokio::task::yield_now().await;
        }
        h.settle("desk", "last").await;
        assert_eq!(h.world().steps, [("a", "first".into()), ("a", "last".into())]);
    });
}

#[test]
fn retries_slow_down_to_a_cap_and_a_new_message_starts_afresh() {
    run(async |h| {
        let _replica = h.start("a");
        h.world().unplug("desk");
        h.set("desk", "red").await;
        sleep(HOUR).await;
        let slowing = pauses(&h.world().looks_at("desk"));
        assert!(slowing[0] <= Duration::from_millis(101));
        assert!(slowing[10..].iter().all(|pause| (15..=30).contains(&pause.as_secs())), "{slowing:?}");

        h.world().looks.clear();
        h.set("desk", "blue").await;
        assert!(until(async || h.world().looks.len() >= 2).await < Duration::from_millis(120));
    });
}

#[test]
fn many_hanging_passes_hold_up_a_new_message_only_briefly() {
    run(async |h| {
        let _replica = h.start("a");
        for number in 0..64 {
            h.world().delays.insert(format!("stuck-{number}"), HOUR);
            h.set(&format!("stuck-{number}"), "red").await;
        }
        let sent = Instant::now();
        h.settle("desk", "red").await;
        assert!(sent.elapsed() < Duration::from_millis(600), "{:?}", sent.elapsed());
        assert_eq!(h.status("stuck-0").await.unwrap().state, State::Reconciling);
    });
}

#[test]
fn resyncs_are_jittered_and_a_seed_repeats_them() {
    let resyncs = |seed| {
        run_with_seed(seed, async |h| {
            let _replica = h.start("a");
            h.settle("desk", "red").await;
            h.world().looks.clear();
            sleep(HOUR).await;
            pauses(&h.world().looks_at("desk"))
        })
    };
    let first = resyncs(1);
    assert!(first.len() >= 59);
    assert!(first.iter().all(|pause| (RESYNC * 3 / 4..=RESYNC + Duration::from_millis(1)).contains(pause)));
    assert_eq!(first, resyncs(1));
    assert_ne!(first, resyncs(2));
}
