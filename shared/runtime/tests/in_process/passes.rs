//! What a pass stores, does and reports.

use std::time::Duration;

use pillion_bus::Stream;
use pillion_schemas::{Fault, Reason, State};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::harness::{HOUR, RESYNC, run, until};

#[test]
fn a_converged_resource_causes_no_write_and_drift_is_repaired_within_a_resync() {
    run(async |h| {
        let _replica = h.start("a");
        h.settle("desk", "red").await;
        let written = async || (h.last_sequence(Stream::Status).await, h.last_sequence(Stream::State).await);
        let before = written().await;
        sleep(HOUR).await;
        assert_eq!((written().await, h.world().steps.len()), (before, 1));

        h.world().colours.clear();
        assert!(until(async || h.colour("desk").is_some()).await <= RESYNC);
    });
}

#[test]
fn the_record_comes_before_the_first_step_and_goes_after_deleted() {
    run(async |h| {
        let _replica = h.start("a");
        h.world().delays.insert("desk".into(), Duration::from_secs(1));
        h.set("desk", "red").await;
        until(async || h.has_record("desk").await).await;
        assert_eq!(h.colour("desk"), None);
        h.in_state("desk", State::Ready).await;

        h.send("desk", json!({"deleted": true})).await;
        until(async || !h.has_record("desk").await).await;
        assert_eq!((h.status("desk").await.unwrap().state, h.colour("desk")), (State::Deleted, None));
    });
}

#[test]
fn a_bad_message_is_rejected_and_the_last_good_spec_outlives_a_restart() {
    run(async |h| {
        let first = h.start("a");
        let good = h.settle("desk", "red").await;
        h.send("desk", json!({"spec": {"color": "blue"}})).await;
        assert_eq!(h.in_state("desk", State::Rejected).await.enforced.unwrap().generation, good.generation);

        drop(first);
        h.world().colours.clear();
        let _second = h.start("b");
        until(async || h.colour("desk").as_deref() == Some("red")).await;
    });
}

#[test]
fn something_awaited_stalls_only_after_five_seconds() {
    run(async |h| {
        let _replica = h.start("a");
        h.world().faults.insert("desk".into(), Fault::awaited(Reason::VolumeUnknown, "no bulb yet"));
        let (sent, sent_at) = (Instant::now(), h.clock.now());
        h.set("desk", "red").await;
        h.in_state("desk", State::Reconciling).await;
        let stalled = h.in_state("desk", State::Stalled).await;
        assert!((5..13).contains(&sent.elapsed().as_secs()), "{:?}", sent.elapsed());
        assert_eq!(stalled.since, sent_at.into());
    });
}

#[test]
fn a_resource_in_conflict_is_woken_as_soon_as_the_identity_is_free() {
    run(async |h| {
        let _replica = h.start("a");
        let plugged_in = json!({"spec": {"colour": "red", "socket": "left"}});
        h.send("old", plugged_in.clone()).await;
        h.in_state("old", State::Ready).await;
        h.send("new", plugged_in).await;
        assert_eq!(h.in_state("new", State::Stalled).await.reason, Some(Reason::Conflict.into()));
        sleep(HOUR).await;
        assert_eq!(h.colour("new"), None);

        h.send("old", json!({"deleted": true})).await;
        assert!(until(async || h.colour("new").is_some()).await <= Duration::from_millis(10));
    });
}

#[test]
fn a_record_that_landed_with_no_answer_is_acted_on_once() {
    run(async |h| {
        let replica = h.start("a");
        h.settle("desk", "red").await;
        replica.connection.link().lost_answers = 1;
        h.settle("desk", "blue").await;
        sleep(HOUR).await;
        assert_eq!(h.world().steps, [("a", "red".into()), ("a", "blue".into())]);
    });
}
