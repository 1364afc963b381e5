//! Which replica acts.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::harness::{HOUR, run, until};

#[test]
fn only_the_leader_acts_and_a_stop_hands_over_at_once() {
    run(async |h| {
        let leader = h.start("a");
        h.settle("desk", "red").await;
        let _standby = h.start("b");
        sleep(HOUR).await;
        h.settle("desk", "green").await;

        let stopped = Instant::now();
        leader.stop().await;
        h.settle("desk", "blue").await;
        assert!(stopped.elapsed() < Duration::from_millis(50), "{:?}", stopped.elapsed());
        assert_eq!(h.world().steps, [("a", "red".into()), ("a", "green".into()), ("b", "blue".into())]);
    });
}

#[test]
fn a_standby_takes_over_from_a_killed_leader_within_five_seconds() {
    run(async |h| {
        let leader = h.start("a");
        h.settle("desk", "red").await;
        let _standby = h.start("b");
        sleep(Duration::from_secs(100)).await;

        let killed = Instant::now();
        drop(leader);
        h.settle("desk", "blue").await;
        assert!((2..5).contains(&killed.elapsed().as_secs()), "{:?}", killed.elapsed());
    });
}

#[test]
fn a_leader_that_is_cut_off_during_a_pass_applies_nothing_more() {
    run(async |h| {
        let leader = h.start("a");
        h.settle("desk", "red").await;
        let _standby = h.start("b");
        h.world().looks.clear();
        h.world().delays.insert("desk".into(), Duration::from_secs(20));
        h.set("desk", "green").await;
        until(async || !h.world().looks.is_empty()).await;

        leader.connection.disconnect();
        h.settle("desk", "blue").await;
        leader.connection.reconnect();
        sleep(HOUR).await;
        assert_eq!(h.world().steps, [("a", "red".into()), ("b", "blue".into())]);
    });
}

#[test]
fn a_replica_is_announced_as_a_standby_until_it_leads_and_has_looked() {
    run(async |h| {
        let standbys = async || {
            let providers = h.bus.providers(Duration::from_millis(10), |_| false).await.unwrap();
            (providers.len(), providers.iter().filter(|provider| provider.is_standing_by).count())
        };
        let leader = h.start("a");
        h.settle("desk", "red").await;
        let _standby = h.start("b");
        until(async || standbys().await == (2, 1)).await;

        h.world().delays.insert("desk".into(), Duration::from_secs(5));
        leader.stop().await;
        let took = until(async || standbys().await == (1, 0)).await;
        assert_eq!(took.as_secs(), 5);
    });
}

#[test]
fn a_lease_that_expires_early_is_not_taken_during_its_holders_term() {
    run(async |h| {
        let leader = h.start("a");
        h.settle("desk", "red").await;
        let _standby = h.start("b");
        sleep(Duration::from_secs(10)).await;

        leader.connection.link().is_half_open = true;
        h.server.set_clock(h.server.now() + HOUR);
        let jumped = Instant::now();
        h.settle("desk", "blue").await;
        assert!((3..6).contains(&jumped.elapsed().as_secs()), "{:?}", jumped.elapsed());
    });
}
