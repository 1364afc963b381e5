//! What a node holds outranks any record, and `ready` means that the volume is there. The plugin is a fake, but for one test.

use std::fs;
use std::path::{Path, PathBuf};

use pillion_sys::mounts;
use pillion_tests::damage::{Damage, Record};
use pillion_tests::fake_csi::Abilities;
use pillion_tests::subjects::{Csi, CsiNode, Form};
use pillion_tests::{Fault, Storage, Subject, World, assert_has, path_in, target, until};
use serde_json::{Value, json};

use crate::volumes::{ON_A, ON_B};

fn claim() -> Value {
    json!({"volume": "v"})
}

/// With no attach, so that the plugin can tell nothing.
async fn unlisted(nodes: &[&'static str]) -> Option<Storage> {
    let s = Storage::with(Abilities { attaches: false, ..Abilities::default() }, nodes, "200ms").await?;
    s.declare("v", "single-node-writer").await;
    Some(s)
}

/// NATS and the controller come back together, from a copy or from nothing.
async fn restore(s: &mut Storage, copy: Option<&Path>) {
    s.controller.kill();
    match copy {
        Some(copy) => s.world.rewind_nats(copy).await,
        None => s.world.empty_nats().await,
    }
    s.world.cli(&["setup"], "").await.exits(0);
    s.world.bus.expire_leases().await;
    s.plugin.take_calls();
    s.controller.start();
}

async fn write_rows(s: &Storage, key: &str) -> PathBuf {
    let file = s.publish(key, "v").await.join("rows");
    fs::write(&file, "1").unwrap();
    file
}

#[tokio::test]
async fn a_claim_that_a_restore_has_lost_keeps_its_mount_and_the_next_one_waits() {
    let Some(mut s) = unlisted(&["a", "b"]).await else { return };
    let copy = s.world.copy_nats().await;
    let file = write_rows(&s, ON_A).await;
    restore(&mut s, Some(&copy)).await;

    let second = s.world.bus.post(ON_B, Some(&claim())).await;
    assert_has(&s.world.bus.answers(ON_B, &second, "VolumeInUse").await["message"], "on `a`");
    s.world.bus.status_where(ON_A, |status| status["reason"] == "Rewound").await;
    s.more_sweeps("a").await;
    s.publish(ON_A, "v").await;
    assert_eq!((s.plugin.take_calls().as_str(), file.exists()), ("", true));

    s.world.bus.delete_and_wait(ON_A).await;
    assert!(path_in(&s.world.bus.answers(ON_B, &second, "ready").await).join("rows").exists());
    s.world.bus.delete_and_wait(ON_B).await;
    s.assert_clean();
}

#[tokio::test]
async fn a_record_from_before_the_volume_moved_does_not_move_it_back() {
    let Some(mut s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.world.bus.apply_until(ON_B, &json!({"volume": "v", "want": "released"}), "ready").await;
    let copy = s.world.copy_nats().await;
    s.world.bus.delete_and_wait(ON_A).await;
    let file = write_rows(&s, ON_B).await;
    restore(&mut s, Some(&copy)).await;

    for key in [ON_A, ON_B] {
        s.world.bus.status_where(key, |status| status["reason"] == "Rewound").await;
    }
    s.more_sweeps("b").await;
    let calls = s.plugin.take_calls();
    assert!(file.exists() && !calls.contains("@b") && !calls.split(' ').any(|call| call == "publish@a"), "{calls}");
    for key in [ON_A, ON_B] {
        s.world.bus.delete_and_wait(key).await;
    }
    s.assert_clean();
}

/// `a` holds the volume and is cut off, all else is lost, and `b` claims. Gives what `b`'s claim says.
async fn lose_all_with_a_silent_holder(s: &mut Storage, export: &[&str]) -> Value {
    s.publish(ON_A, "v").await;
    s.nodes["a"].to_nats.set(Fault::Cut);
    restore(s, None).await;
    s.declare("v", "single-node-writer").await;
    for key in export {
        s.world.bus.apply(key, &claim()).await;
    }
    let waiting = s.world.bus.apply_until(ON_B, &claim(), "NodeUnreachable").await;
    s.controller.more_passes().await;
    assert_eq!(s.plugin.take_calls(), "");
    waiting
}

#[tokio::test]
async fn a_silent_node_that_a_claim_names_is_waited_for_until_it_answers() {
    let Some(mut s) = unlisted(&["a", "b"]).await else { return };
    lose_all_with_a_silent_holder(&mut s, &[ON_A]).await;
    s.nodes["a"].to_nats.set(Fault::None);
    s.world.bus.status_where(ON_B, |status| status["reason"] == "VolumeInUse").await;
    s.world.bus.status_where(ON_A, |status| status["state"] == "ready").await;
    assert_eq!(s.plugin.take_calls(), "");
}

#[tokio::test]
async fn a_silent_node_that_a_claim_names_is_waited_for_until_it_is_declared_off() {
    let Some(mut s) = unlisted(&["a", "b"]).await else { return };
    let waiting = lose_all_with_a_silent_holder(&mut s, &[ON_A]).await;
    assert_has(&waiting["hint"], "`pillion volume detach disk v a --node-is-off`");
    s.power_off("a");
    s.world.bus.apply_until(ON_A, &json!({"volume": "v", "want": "released", "node_is_off": true}), "ready").await;
    s.world.bus.status_where(ON_B, |status| status["state"] == "ready").await;
    assert_eq!(s.plugin.state().violations, [""; 0]);
}

#[tokio::test]
async fn a_silent_node_that_only_the_plugin_names_is_waited_for_and_then_detached() {
    let Some(mut s) = Storage::start().await else { return };
    assert_has(&lose_all_with_a_silent_holder(&mut s, &[]).await["message"], "attached to `a`");
    s.power_off("a");
    s.world.bus.apply_until(ON_A, &json!({"volume": "v", "want": "released", "node_is_off": true}), "ready").await;
    s.world.bus.status_where(ON_B, |status| status["state"] == "ready").await;
    assert_eq!(s.plugin.take_calls(), "detach@a attach@b stage@b publish@b");
}

#[tokio::test]
async fn once_a_rewind_is_seen_every_silent_node_is_waited_for() {
    let Some(mut s) = unlisted(&["a", "b", "c"]).await else { return };
    s.declare("w", "single-node-writer").await;
    s.more_sweeps("a").await;
    let copy = s.world.copy_nats().await;
    s.publish(ON_A, "v").await;
    s.publish("claim.c.disk.other", "w").await;
    s.nodes["a"].to_nats.set(Fault::Cut);
    restore(&mut s, Some(&copy)).await;

    let second = s.world.bus.post(ON_B, Some(&claim())).await;
    assert_has(&s.world.bus.answers(ON_B, &second, "NodeUnreachable").await["message"], "gone back in time, so `a`");
    s.nodes["a"].to_nats.set(Fault::None);
    s.world.bus.answers(ON_B, &second, "VolumeInUse").await;
    assert_eq!(s.plugin.take_calls(), "");
}

#[tokio::test]
async fn after_an_ordinary_restart_an_unrelated_dead_node_holds_up_nothing() {
    let Some(mut s) = Storage::start().await else { return };
    s.declare("w", "single-node-writer").await;
    s.publish(ON_A, "w").await;
    s.power_off("a");
    s.controller.stop().await;
    s.controller.start();
    write_rows(&s, ON_B).await;
    assert_eq!(s.plugin.state().violations, [""; 0]);
}

#[tokio::test]
async fn a_damaged_record_of_holds_heals_from_the_node_and_holds_up_no_other_volume() {
    let Some(mut s) = Storage::start().await else { return };
    s.declare("w", "single-node-writer").await;
    let file = write_rows(&s, ON_A).await;
    s.controller.stop().await;
    Record::InBucket("holds.disk.v".into()).spoil(&s.world, Damage::CutShort).await;
    s.plugin.take_calls();
    s.controller.start();

    s.world.bus.apply_until(ON_B, &claim(), "VolumeInUse").await;
    assert_eq!((s.plugin.take_calls().as_str(), file.exists()), ("", true));
    for other in ["claim.a.disk.other", "claim.b.disk.other"] {
        s.publish(other, "w").await;
        s.world.bus.delete_and_wait(other).await;
    }
    for key in [ON_B, ON_A] {
        s.world.bus.delete_and_wait(key).await;
    }
    s.assert_clean();
}

#[tokio::test]
async fn mounts_that_do_not_propagate_stall_the_claim_and_what_was_written_is_kept() {
    let abilities = Abilities { propagates: false, ..Abilities::default() };
    let Some(s) = Storage::with(abilities, &["a"], "200ms").await else { return };
    s.declare("v", "single-node-writer").await;
    let stalled = s.world.bus.apply_until(ON_A, &claim(), "MountNotShared").await;
    assert_eq!(stalled["state"], "stalled");
    assert_has(&stalled["message"], "do not propagate");

    let root = s.world.path("a.root/disk");
    fs::write(target(&root, "disk.app", "v").join("rows"), "1").unwrap();
    s.world.bus.delete_and_wait(ON_A).await;
    let rescued = fs::read_dir(root.join("rescued")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::read_to_string(rescued.join("rows")).unwrap(), "1");
}

#[tokio::test]
async fn a_mount_below_the_staging_path_is_made_again_before_the_target_is() {
    let abilities = Abilities { stages_below: true, ..Abilities::default() };
    let Some(s) = Storage::with(abilities, &["a"], "200ms").await else { return };
    s.declare("v", "single-node-writer").await;
    let file = write_rows(&s, ON_A).await;
    mounts::detach_all(&s.world.path("a.root")).unwrap();
    until("the data to be back", async || file.exists()).await;
    s.world.bus.delete_and_wait(ON_A).await;
    s.assert_clean();
}

#[tokio::test]
async fn a_second_claim_does_not_publish_from_a_staging_path_that_has_lost_its_mount() {
    let Some(s) = Storage::with(Abilities::default(), &["a"], "1h").await else { return };
    s.declare("v", "single-node-multi-writer").await;
    write_rows(&s, ON_A).await;
    mounts::detach_all(&s.world.path("a.root/disk/staging")).unwrap();
    assert!(s.publish("claim.a.disk.second", "v").await.join("rows").exists());
}

#[tokio::test]
async fn a_rewound_claim_keeps_its_guard_and_stays_rewound_through_a_second_restore() {
    let Some(mut s) = Storage::start().await else { return };
    s.declare("w", "single-node-writer").await;
    s.world.bus.delete_and_wait(ON_A).await;
    let copy = s.world.copy_nats().await;
    let file = write_rows(&s, ON_A).await;
    restore(&mut s, Some(&copy)).await;
    s.world.bus.status_where(ON_A, |status| status["reason"] == "Rewound").await;
    s.world.rewind_nats(&copy).await;
    s.world.bus.status_where(ON_A, |status| status["reason"] == "Rewound").await;

    for changed in [json!({"volume": "w"}), json!({"volume": "v", "read_only": true})] {
        s.world.bus.apply_until(ON_A, &changed, "Conflict").await;
    }
    assert_eq!((s.plugin.take_calls().as_str(), file.exists()), ("", true));
    s.world.bus.delete_and_wait(ON_A).await;
    s.assert_clean();
}

#[tokio::test]
async fn a_mount_whose_records_are_all_lost_keeps_its_claim_from_being_called_deleted() {
    let Some(mut s) = Storage::start().await else { return };
    let file = write_rows(&s, ON_A).await;
    s.node("a").service.kill();
    for record in Record::all(&s.world).await.iter().filter(|record| record.key().starts_with("site.")) {
        record.spoil(&s.world, Damage::BitFlipped).await;
    }
    restore(&mut s, None).await;
    let deleting = s.world.bus.post(ON_A, None).await;
    s.world.bus.answers(ON_A, &deleting, "NodeUnreachable").await;
    s.node("a").service.start();
    s.world.bus.answers(ON_A, &deleting, "StillMounted").await;
    assert!(file.exists());
    mounts::detach_all(&s.world.path("a.root")).unwrap();
    s.world.bus.answers(ON_A, &deleting, "deleted").await;
}

#[tokio::test]
async fn a_dead_node_that_the_records_have_lost_is_detached_by_a_plugin_that_lists_nothing() {
    let mut world = World::new().await;
    let mut csi = Csi::start(&mut world).await;
    let n2 = CsiNode::start(&world, "n2").await;
    let (mut node, there) = (n2.service(&world).up().await, "claim.n2.dir.app");
    until("the roll call", async || {
        let roster = Record::InBucket("memory.dir.controller".into()).read(&world).await;
        roster.windows(2).any(|name| name == b"n2")
    })
    .await;
    let copy = world.copy_nats().await;
    world.bus.apply_until(there, &Csi::spec(Form::First), "ready").await;
    node.kill();
    csi.services[0].kill();
    mounts::detach_all(&world.path("root-n2")).unwrap();
    world.rewind_nats(&copy).await;
    world.bus.expire_leases().await;
    csi.services[0].start();

    world.cli(&["volume", "detach", "dir", "db", "n2", "--node-is-off", "--yes"], "").await.exits(0);
    world.bus.apply_until(Csi::KEY, &Csi::spec(Form::First), "ready").await;
}
