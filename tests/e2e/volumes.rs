//! Claims under a plugin's faults, with real bind mounts. The plugin is a fake.

use std::fs;
use std::io::Write;

use futures::StreamExt;
use pillion_sys::mounts;
use pillion_tests::fake_csi::{Abilities, Gate, Twist};
use pillion_tests::{Fault, Storage, assert_has, path_in, until};
use serde_json::json;
use tonic::Code;

pub(crate) const ON_A: &str = "claim.a.disk.app";
pub(crate) const ON_B: &str = "claim.b.disk.app";
pub(crate) const VOLUME: &str = "volume.disk.v";

#[tokio::test]
async fn teardown_runs_from_the_stored_claim_when_claim_and_volume_went_while_the_controller_was_down() {
    let Some(mut s) = Storage::start().await else { return };
    fs::write(s.publish(ON_A, "v").await.join("rows"), "1").unwrap();
    s.controller.stop().await;
    let (volume, claim) = (s.world.bus.delete(VOLUME).await, s.world.bus.delete(ON_A).await);
    s.controller.start();
    s.world.bus.reaches(VOLUME, volume, "deleted").await;
    assert_eq!(s.plugin.take_calls(), "attach@a stage@a publish@a unpublish@a unstage@a detach@a");
    s.world.bus.reaches(ON_A, claim, "deleted").await;
    assert!(s.world.path("data/v/rows").exists());
    s.assert_clean();
}

#[tokio::test]
async fn a_restarted_controller_calls_no_new_message_ready_before_the_node_has_reported() {
    let Some(mut s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.node("a").service.stop().await;
    s.controller.stop().await;
    s.controller.start();
    s.controller.ready().await;
    s.controller.more_passes().await;
    assert_eq!(s.world.bus.status(ON_A).await.unwrap()["state"], "ready");
    let waiting = s.world.bus.apply_until(ON_A, &json!({"volume": "v"}), "NodeUnreachable").await;
    s.node("a").service.start();
    s.world.bus.reaches(ON_A, waiting["generation"].as_u64().unwrap(), "ready").await;
}

#[tokio::test]
async fn a_call_that_times_out_and_lands_later_is_settled_and_then_undone() {
    let Some(s) = Storage::start().await else { return };
    let bus = &s.world.bus;
    for (call, undone) in
        [("attach", "detach@a"), ("stage", "unstage@a detach@a"), ("publish", "unpublish@a unstage@a detach@a")]
    {
        let gate = Gate::new();
        s.plugin.script(call, [Twist::Late(gate.clone())]);
        bus.apply_until(ON_A, &json!({"volume": "v"}), "PluginError").await;
        let (released, waiting) = (bus.delete(ON_A).await, bus.apply(ON_B, &json!({"volume": "v"})).await);
        bus.reaches(ON_A, released, "PluginError").await;
        bus.reaches(ON_B, waiting, "VolumeInUse").await;
        gate.cancel();
        bus.reaches(ON_B, waiting, "ready").await;
        let calls = s.plugin.take_calls();
        assert!(calls.ends_with(&format!(" {call}@a {undone} attach@b stage@b publish@b")), "{calls}");
        bus.delete_and_wait(ON_B).await;
        s.assert_clean();
    }
}

#[tokio::test]
async fn teardown_finishes_when_the_node_service_is_killed_after_each_step() {
    let Some(mut s) = Storage::start().await else { return };
    for failpoint in 1..=4 {
        s.publish(ON_A, "v").await;
        s.more_sweeps("a").await;
        // Each of the two orders has a failpoint after its record, and one after its call.
        s.node("a").service.start_doomed(failpoint);
        let generation = s.world.bus.delete(ON_A).await;
        until("its death", async || s.node("a").service.has_ended()).await;
        s.node("a").service.start();
        s.world.bus.reaches(ON_A, generation, "deleted").await;
        s.assert_clean();
    }
}

#[tokio::test]
async fn a_plugin_that_unmounts_loses_its_reply_and_then_says_not_found_is_passed() {
    let Some(s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    for call in ["unpublish", "unstage"] {
        s.plugin.script(call, [Twist::ActThenAnswer(Code::Unavailable)]);
    }
    s.plugin.set_fate(|call| call.name.starts_with("un").then_some(Twist::Answer(Code::NotFound)));
    s.world.bus.delete_and_wait(ON_A).await;
    s.assert_clean();
}

#[tokio::test]
async fn neither_ok_nor_not_found_is_believed_while_the_mount_is_there() {
    let Some(s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    let generation = {
        s.plugin.set_fate(|call| (call.name == "unpublish").then_some(Twist::Answer(Code::Ok)));
        s.plugin.script("unpublish", [Twist::Answer(Code::NotFound)]);
        s.world.bus.delete(ON_A).await
    };
    s.world
        .bus
        .status_where(ON_A, |status| status["message"].to_string().contains("NodeUnpublishVolume said OK"))
        .await;
    assert_eq!(s.plugin.count("unstage") + s.plugin.count("detach"), 0);
    s.plugin.set_fate(|_| None);
    s.world.bus.reaches(ON_A, generation, "deleted").await;
    s.assert_clean();
}

#[tokio::test]
async fn the_next_node_attaches_only_after_a_detach_has_said_ok() {
    let Some(s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    let waiting = s.world.bus.apply(ON_B, &json!({"volume": "v"})).await;
    s.plugin.take_calls();
    s.plugin.script("detach", [Code::Internal, Code::NotFound].map(Twist::Answer));
    s.world.bus.delete(ON_A).await;
    s.world.bus.reaches(ON_B, waiting, "ready").await;
    assert_eq!(s.plugin.take_calls(), "unpublish@a unstage@a detach@a detach@a detach@a attach@b stage@b publish@b");
}

#[tokio::test]
async fn a_mount_that_no_record_explains_keeps_its_files_and_is_reported() {
    let Some(s) = Storage::start().await else { return };
    let (theirs, stray) =
        (s.world.path("theirs"), pillion_tests::target(&s.world.path("a.root/disk"), "disk.app", "v").join("inner"));
    [&theirs, &stray].into_iter().try_for_each(fs::create_dir_all).unwrap();
    fs::write(theirs.join("precious"), "1").unwrap();
    rustix::mount::mount_bind(&theirs, &stray).unwrap();
    let metric = r#"pillion_csi_unexplained{plugin="disk",what="mount"}"#;
    until("the report", async || s.controller.metric(metric).await == 1.0).await;
    assert_has(s.controller.log(), &format!("no claim explains the mount at {} on `a`", stray.display()));

    let blocked = s.world.bus.apply_until(ON_A, &json!({"volume": "v"}), "StillMounted").await;
    assert_has(&blocked["message"], "inner is still mounted; no claim explains it");
    s.world.bus.delete_and_wait(ON_A).await;
    assert_eq!((stray.join("precious").exists(), s.plugin.count("publish") + s.plugin.count("unpublish")), (true, 0));
}

#[tokio::test]
async fn a_mount_inside_a_target_keeps_the_plugin_from_being_called() {
    let Some(s) = Storage::start().await else { return };
    let inner = s.publish(ON_A, "v").await.join("inner");
    fs::create_dir(&inner).unwrap();
    rustix::mount::mount_bind(s.world.path("secrets"), &inner).unwrap();
    let generation = s.world.bus.delete(ON_A).await;
    assert_has(&s.world.bus.reaches(ON_A, generation, "StillMounted").await["message"], "inside the target");
    assert_eq!(s.plugin.count("unpublish"), 0);
    mounts::detach_all(&inner).unwrap();
    s.world.bus.reaches(ON_A, generation, "deleted").await;
    s.assert_clean();
}

#[tokio::test]
async fn a_task_that_is_slow_to_stop_writes_until_its_claim_is_released() {
    let Some(s) = Storage::start().await else { return };
    let mut log = fs::File::create(s.publish(ON_A, "v").await.join("log")).unwrap();
    // Neither a rival nor the volume's deletion is a word from the task's owner.
    s.world.bus.apply_until(ON_B, &json!({"volume": "v"}), "VolumeInUse").await;
    let deleting = s.world.bus.delete(VOLUME).await;
    s.world.bus.reaches(VOLUME, deleting, "VolumeInUse").await;
    s.more_sweeps("a").await;
    log.write_all(b"last words").unwrap();
    assert_eq!(s.plugin.take_calls(), "attach@a stage@a publish@a");

    drop(log);
    s.world.bus.delete(ON_A).await;
    s.world.bus.reaches(VOLUME, deleting, "deleted").await;
    assert_eq!(fs::read(s.world.path("data/v/log")).unwrap(), b"last words");
    s.assert_clean();
}

#[tokio::test]
async fn a_claim_that_arrives_during_an_unstage_waits_for_it_and_stages_again() {
    let Some(s) = Storage::start().await else { return };
    s.declare("shared", "single-node-multi-writer").await;
    s.publish(ON_A, "shared").await;
    let (gate, second) = (Gate::new(), "claim.a.disk.two");
    s.plugin.script("unstage", [Twist::Slow(gate.clone())]);
    s.world.bus.delete(ON_A).await;
    until("the unstage", async || s.plugin.count("unstage") == 1).await;
    let generation = s.world.bus.apply(second, &json!({"volume": "shared"})).await;
    s.world.bus.reaches(second, generation, "reconciling").await;
    assert_eq!(s.plugin.take_calls(), "attach@a stage@a publish@a unpublish@a unstage@a");
    gate.cancel();
    s.world.bus.reaches(second, generation, "ready").await;
    assert_eq!(s.plugin.take_calls(), "stage@a publish@a");
    s.world.bus.delete_and_wait(second).await;
    s.assert_clean();
}

#[tokio::test]
async fn a_node_that_is_cut_off_keeps_its_volume_and_get_says_what_it_waits_for() {
    let Some(s) = Storage::start().await else { return };
    let path = s.publish(ON_A, "v").await;
    s.nodes["a"].to_nats.set(Fault::Cut);
    let (released, waiting) = (s.world.bus.delete(ON_A).await, s.world.bus.apply(ON_B, &json!({"volume": "v"})).await);
    s.world.bus.reaches(ON_A, released, "NodeUnreachable").await;
    assert_has(&s.world.bus.reaches(ON_B, waiting, "VolumeInUse").await["message"], "on `a`");
    s.more_sweeps("b").await;
    fs::write(path.join("still"), "writing").unwrap();
    assert_eq!(s.plugin.take_calls(), "attach@a stage@a publish@a");
    s.world.bus.status_where(VOLUME, |status| status["result"]["holders"][0]["waiting"].is_string()).await;
    assert_has(
        s.world.cli(&["get", "volume"], "").await.exits(0).out,
        "disk.app on a: unpublishing, waiting: NodeUnreachable",
    );

    s.nodes["a"].to_nats.set(Fault::None);
    assert!(path_in(&s.world.bus.reaches(ON_B, waiting, "ready").await).join("still").exists());
    assert_eq!(s.plugin.state().violations, [""; 0]);
}

#[tokio::test]
async fn a_node_service_that_starts_before_its_plugin_touches_nothing_and_then_releases() {
    // With no resync to speak of, only the plugin's return can cut the backoff short.
    let Some(mut s) = Storage::with(Default::default(), &["a"], "1h").await else { return };
    s.declare("v", "single-node-writer").await;
    let path = s.publish(ON_A, "v").await;
    (s.node("a").socket, s.controller_socket) = (None, None);
    s.node("a").service.start();
    let generation = s.world.bus.delete(ON_A).await;
    s.world.bus.reaches(ON_A, generation, "PluginUnreachable").await;
    assert_eq!(mounts::under(&path).unwrap(), [path]);

    s.start_plugin("a", "a");
    s.world.bus.status_where(ON_A, |status| status["message"].to_string().contains("controller.sock")).await;
    s.controller_socket = Some(s.plugin.serve(&s.world.path("controller.sock"), "controller"));
    s.world.bus.reaches(ON_A, generation, "deleted").await;
    s.assert_clean();
}

#[tokio::test]
async fn a_node_keeps_few_records_of_volumes_that_have_left_and_takes_them_back() {
    let abilities = Abilities { mounts: false, attaches: false, stages: false, ..Abilities::default() };
    let s = Storage::with(abilities, &["a"], "1m").await.unwrap();
    let come_and_go = async |index: usize| {
        let (volume, claim) = (format!("v{index}"), format!("claim.a.disk.c{index}"));
        s.declare(&volume, "single-node-writer").await;
        s.publish(&claim, &volume).await;
        s.world.bus.delete_and_wait(&claim).await;
    };
    futures::stream::iter(0..200).for_each_concurrent(8, come_and_go).await;
    let records = || fs::read_dir(s.world.path("a.state/csi-node/records")).unwrap().count();
    until("the oldest records to go", async || records() < 140).await;
    come_and_go(0).await;
    s.assert_clean();
}
