//! Kills, takeovers and rewinds in the middle of a change.

use pillion_local::Signal;
use pillion_tests::{failpoints, until};

use super::*;

/// A good change and then one that fails late, with a kill one step later each time.
#[tokio::test]
async fn a_kill_at_any_step_neither_exceeds_the_batch_nor_loses_the_way_back() {
    let mut site = Site::start().await;
    for failpoint in failpoints(17).map(|failpoint| failpoint as usize) {
        site.rollout.stop().await;
        site.rollout.start_doomed(failpoint as u32);
        let (good, bad, mut was_killed) = (2 * failpoint, 2 * failpoint + 1, false);
        for (spec, end) in [(spec(good, "good"), "ready"), (spec(bad, "late"), "RolloutReverted")] {
            let generation = site.world.bus.apply(KEY, &spec).await;
            tokio::select! {
                _ = site.world.bus.reaches(KEY, generation, end) => {}
                () = until("a death", async || site.rollout.has_ended()) => {
                    was_killed = true;
                    site.world.bus.expire_leases().await;
                    // The resolver has lost its lease too, and would take seconds to notice.
                    site.resolver.start();
                    site.rollout.start();
                    site.world.bus.reaches(KEY, generation, end).await;
                }
            }
            site.assert_all_have(good).await;
        }
        assert!(site.observed.lock().reached_by(bad) <= ODD_NODE + BATCH);
        if !was_killed && !site.rollout.has_ended() {
            return assert!(failpoint > 2 * NODES, "only {failpoint} failpoints were found");
        }
        site.world.bus.expire_leases().await;
        site.resolver.start();
        site.rollout.start();
        site.rollout.ready().await;
    }
}

impl Site {
    /// Starts a change, and returns once the canary has been sent it. The frozen resolver keeps it there.
    async fn hold_at_the_canary(&mut self, version: usize, platform_key: &str) -> u64 {
        self.resolver.signal(Signal::STOP);
        let generation = self.world.bus.apply(KEY, &spec(version, platform_key)).await;
        until("the canary", async || self.observed.lock().reached_by(version) == 1).await;
        generation
    }
}

#[tokio::test]
async fn a_standby_takes_a_change_over_and_reverts_it() {
    let mut site = Site::start().await;
    let _standby = site.world.service("standby", &["rollout"]).up().await;
    let generation = site.hold_at_the_canary(1, "late").await;
    site.rollout.signal(Signal::STOP);
    site.resolver.signal(Signal::CONT);
    site.world.bus.reaches(KEY, generation, "RolloutReverted").await;

    site.rollout.signal(Signal::CONT);
    until("it to stand by", async || site.rollout.log().contains("standing by")).await;
    site.assert_all_have(0).await;
    assert!(site.observed.lock().reached_by(1) <= ODD_NODE + BATCH);
}

#[tokio::test]
async fn a_rewind_in_the_middle_of_a_change_keeps_the_batch_and_the_way_back() {
    let mut site = Site::start().await;
    for (version, platform_key, end, kept) in [(1, "good", "ready", 1), (2, "late", "RolloutReverted", 1)] {
        let generation = site.hold_at_the_canary(version, platform_key).await;
        let copy = site.world.copy_nats().await;
        site.resolver.signal(Signal::CONT);
        site.world.bus.reaches(KEY, generation, end).await;

        // The service forgets all, and only the resolver knows what has been lost. The test's client may miss what
        // follows a restart of NATS, so it listens anew.
        site.rollout.kill();
        site.world.rewind_nats(&copy).await;
        (site.observed, site._observer) = observe(&site.world).await;
        site.world.bus.expire_leases().await;
        site.rollout.start();
        site.world.bus.reaches(KEY, generation, end).await;
        site.assert_all_have(kept).await;
    }
}

#[tokio::test]
async fn a_rewind_to_before_a_change_undoes_it_on_no_node() {
    let mut site = Site::start().await;
    let copy = site.world.copy_nats().await;
    site.world.bus.apply_until(KEY, &spec(1, "good"), "ready").await;
    site.rollout.kill();
    site.world.rewind_nats(&copy).await;
    (site.observed, site._observer) = observe(&site.world).await;
    site.world.bus.expire_leases().await;
    site.rollout.start();
    site.world.bus.status_where(KEY, |status| status["reason"] == "Rewound").await;
    assert_eq!(site.observed.lock().sent, []);

    let sent = site.world.bus.post(KEY, Some(&spec(1, "good"))).await;
    site.world.bus.answers(KEY, &sent, "ready").await;
    site.assert_all_have(1).await;
}
