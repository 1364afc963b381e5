//! Making, growing and destroying volumes. The plugin is a fake.

use std::fs;

use pillion_tests::damage::{Damage, Record};
use pillion_tests::fake_csi::{Abilities, Gate, Growth, MadeVolume, Twist};
use pillion_tests::{Fault, Storage, assert_has, until};
use serde_json::{Value, json};
use tonic::Code;

use super::{MIB, claim, cli, hinted, made, storage};
use crate::volumes::{ON_A, ON_B, VOLUME};

fn id_in(status: &Value) -> String {
    status["result"]["external_id"].as_str().unwrap().into()
}

fn sizes(s: &Storage) -> Vec<[i64; 2]> {
    s.plugin.state().made.values().map(|MadeVolume { size, usable, .. }| [size / MIB, usable / MIB]).collect()
}

async fn rejection(s: &Storage, spec: &Value) -> Value {
    s.world.bus.apply_until(VOLUME, spec, "rejected").await["message"].take()
}

#[tokio::test]
async fn a_volume_is_made_grown_in_use_and_destroyed_only_after_its_claim() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let (bus, gate) = (&s.world.bus, Gate::new());
    s.plugin.script("create", [Twist::Late(gate.clone())]);
    let generation = bus.apply(VOLUME, &made("16MiB", "destroy")).await;
    until("the create", async || s.plugin.count("create") == 1).await;
    assert_has(&bus.apply_until(ON_A, &claim(), "VolumeUnknown").await["message"], "not been made yet");
    gate.cancel();
    assert_eq!(bus.reaches(VOLUME, generation, "ready").await["result"]["capacity_bytes"], 16 * MIB);
    bus.status_where(ON_A, |status| status["state"] == "ready").await;
    s.plugin.state().calls.retain(|call| call.name != "create");

    let grown = bus.apply_until(VOLUME, &made("32MiB", "destroy"), "ready").await;
    assert_eq!((&grown["result"]["capacity_bytes"], sizes(&s)), (&json!(32 * MIB), vec![[32, 32]]));
    assert_has(rejection(&s, &made("31MiB", "destroy")).await.as_str().unwrap(), "must be at least 32MiB");
    let mut other = made("32MiB", "destroy");
    other["create"]["parameters"] = json!({"type": "ssd"});
    assert_has(&rejection(&s, &other).await, "cannot change once the volume is made");

    let deleting = bus.delete(VOLUME).await;
    bus.reaches(VOLUME, deleting, "VolumeInUse").await;
    s.controller.more_passes().await;
    assert_eq!(s.plugin.take_calls(), "attach@a stage@a publish@a expand@ node-expand@a");
    bus.delete(ON_A).await;
    bus.reaches(VOLUME, deleting, "deleted").await;
    assert_eq!((s.plugin.take_calls().as_str(), sizes(&s)), ("unpublish@a unstage@a detach@a delete@", vec![]));
    s.assert_clean();
}

#[tokio::test]
async fn by_default_the_data_stays_and_the_same_spec_finds_it_again() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let (bus, spec) = (&s.world.bus, json!({"create": {"capacity": "1GB"}, "access_mode": "single-node-writer"}));
    let id = id_in(&bus.apply_until(VOLUME, &spec, "ready").await);
    bus.delete_and_wait(VOLUME).await;
    assert_eq!(id_in(&bus.apply_until(VOLUME, &spec, "ready").await), id);

    // One volume has one resource, however it is declared. And one that is declared by its id is never destroyed.
    let mut by_id = json!({"external_id": id, "access_mode": "single-node-writer"});
    bus.apply_until("volume.disk.twin", &by_id, "Conflict").await;
    bus.delete_and_wait(VOLUME).await;
    bus.status_where("volume.disk.twin", |status| status["state"] == "ready").await;
    bus.apply_until(VOLUME, &made("1GB", "destroy"), "Conflict").await;
    bus.delete_and_wait(VOLUME).await;
    by_id["on_delete"] = "destroy".into();
    assert_has(&rejection(&s, &by_id).await, "only a volume with `create`");
    assert_eq!((s.plugin.count("delete"), sizes(&s).len()), (0, 1));
}

#[tokio::test]
async fn a_create_that_timed_out_makes_one_volume_and_a_deletion_finds_it() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let (bus, [first, second]) = (&s.world.bus, [Gate::new(), Gate::new()]);
    s.plugin.script("create", [Twist::Late(first.clone())]);
    bus.apply_until(VOLUME, &made("16MiB", "destroy"), "PluginError").await;
    let larger = bus.apply(VOLUME, &made("32MiB", "destroy")).await;
    bus.reaches(VOLUME, larger, "PluginError").await;
    first.cancel();
    let status = bus.reaches(VOLUME, larger, "ready").await;
    assert_eq!((sizes(&s), &status["warnings"][0]["reason"]), (vec![[32, 16]], &json!("ExpansionPending")));
    bus.delete_and_wait(VOLUME).await;

    s.plugin.script("create", [Twist::Late(second.clone())]);
    bus.apply_until(VOLUME, &made("16MiB", "destroy"), "PluginError").await;
    let deleting = bus.delete(VOLUME).await;
    bus.reaches(VOLUME, deleting, "PluginError").await;
    second.cancel();
    bus.reaches(VOLUME, deleting, "deleted").await;
    assert_eq!((sizes(&s), s.plugin.count("delete")), (vec![], 2));
    s.assert_clean();
}

#[tokio::test]
async fn a_create_that_is_refused_can_be_corrected_or_deleted() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    s.plugin.set_fate(|call| (call.size > 64 * MIB).then_some(Twist::Answer(Code::OutOfRange)));
    assert_eq!(bus.apply_until(VOLUME, &made("1TB", "destroy"), "PluginError").await["state"], "stalled");
    bus.delete_and_wait(VOLUME).await;
    bus.apply_until(VOLUME, &made("1TB", "destroy"), "PluginError").await;
    bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;

    // So can an expansion. Meanwhile the volume can be claimed, and its status keeps up.
    let refused = bus.apply_until(VOLUME, &made("1TB", "destroy"), "PluginError").await;
    assert_has(&refused["hint"], "setting `capacity` back to 16MiB");
    s.publish(ON_A, "v").await;
    bus.status_where(VOLUME, |status| status["result"]["holders"][0]["step"] == "published").await;
    assert_has(&rejection(&s, &made("15MiB", "destroy")).await, "cannot shrink");
    bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;
    assert_eq!(sizes(&s), [[16, 16]]);
}

#[tokio::test]
async fn a_volume_that_grows_offline_does_so_between_one_claim_and_the_next() {
    let Some(s) = storage(Abilities { growth: Growth::Offline, ..Abilities::default() }).await else { return };
    let bus = &s.world.bus;
    bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
    s.publish(ON_A, "v").await;
    let waiting = bus.apply(ON_B, &claim()).await;
    let growing = bus.apply(VOLUME, &made("32MiB", "keep")).await;
    assert_has(&bus.reaches(VOLUME, growing, "VolumeInUse").await["message"], "only while no node has it");
    s.plugin.take_calls();
    bus.delete(ON_A).await;
    bus.reaches(ON_B, waiting, "ready").await;
    assert_eq!(
        s.plugin.take_calls(),
        "unpublish@a unstage@a detach@a expand@ attach@b stage@b publish@b node-expand@b"
    );
    assert_eq!(bus.reaches(VOLUME, growing, "ready").await["result"]["capacity_bytes"], 32 * MIB);
    assert_eq!((sizes(&s), &s.plugin.state().violations.clone()), (vec![[32, 32]], &vec![]));
}

#[tokio::test]
async fn a_plugin_that_grows_only_on_nodes_or_not_at_all_is_not_taken_to_have_grown_the_volume() {
    for (growth, reason) in [(Growth::OnNodes, "ExpansionPending"), (Growth::Never, "PluginUnable")] {
        let Some(s) = storage(Abilities { growth, ..Abilities::default() }).await else { return };
        let bus = &s.world.bus;
        bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
        let growing = bus.apply(VOLUME, &made("32MiB", "keep")).await;
        assert_eq!(bus.reaches(VOLUME, growing, reason).await["result"]["capacity_bytes"], 16 * MIB);
        s.publish(ON_A, "v").await;
        assert_eq!(
            (sizes(&s), s.plugin.count("expand")),
            (vec![[if growth == Growth::Never { 16 } else { 32 }; 2]], 0)
        );
        bus.reaches(VOLUME, growing, if growth == Growth::Never { reason } else { "ready" }).await;
    }
}

#[tokio::test]
async fn a_node_that_cannot_grow_the_file_system_keeps_the_volume_from_ready_and_not_its_claim() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
    bus.apply_until(VOLUME, &made("32MiB", "keep"), "ready").await;
    assert_has(&rejection(&s, &made("16MiB", "keep")).await, "cannot shrink");
    let growing = bus.apply(VOLUME, &made("32MiB", "keep")).await;
    s.plugin.set_fate(|call| (call.name == "node-expand").then_some(Twist::Answer(Code::FailedPrecondition)));
    s.publish(ON_A, "v").await;
    bus.reaches(VOLUME, growing, "PluginError").await;
    s.controller.more_passes().await;
    assert_eq!(s.plugin.count("node-expand"), 1, "CSI forbids a repeat");

    bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
    s.plugin.set_fate(|_| None);
    bus.delete_and_wait(ON_A).await;
    s.publish(ON_B, "v").await;
    bus.apply_until(VOLUME, &made("32MiB", "keep"), "ready").await;
    assert_eq!(sizes(&s), [[32, 32]]);
}

#[tokio::test]
async fn an_expansion_that_was_left_unfinished_goes_on_when_the_kept_volume_is_found_again() {
    for (twist, state) in [(None, "ready"), (Some(Twist::ActThenAnswer(Code::Internal)), "PluginError")] {
        let Some(mut s) = storage(Abilities::default()).await else { return };
        s.world.bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
        s.plugin.set_fate(move |_| twist.clone());
        s.world.bus.apply_until(VOLUME, &made("32MiB", "keep"), state).await;
        s.world.bus.delete_and_wait(VOLUME).await;
        s.plugin.set_fate(|_| None);
        s.controller.stop().await;
        s.controller.start();
        let found = s.world.bus.apply_until(VOLUME, &made("32MiB", "keep"), "ready").await;
        assert_eq!((sizes(&s), &found["warnings"][0]["reason"]), (vec![[32, 16]], &json!("ExpansionPending")));
        s.publish(ON_A, "v").await;
        assert_eq!(sizes(&s), [[32, 32]]);
    }
}

#[tokio::test]
async fn a_node_that_says_ok_with_the_old_size_has_not_grown_the_volume() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
    s.publish(ON_A, "v").await;
    s.plugin.set_fate(|call| (call.name == "node-expand").then_some(Twist::Answer(Code::Ok)));
    let stalled = bus.apply_until(VOLUME, &made("32MiB", "keep"), "PluginError").await;
    assert_has(&stalled["message"], "NodeExpandVolume said OK, but gave 16MiB for 32MiB");
}

#[tokio::test]
async fn a_volume_that_is_found_in_another_zone_is_not_ready_until_the_spec_says_that_zone() {
    let Some(s) = storage(Abilities { has_zones: true, ..Abilities::default() }).await else { return };
    let in_zone =
        |zone| json!({"create": {"capacity": "1GB", "topology": {"zone": zone}}, "access_mode": "single-node-writer"});
    let bus = &s.world.bus;
    let id = id_in(&bus.apply_until(VOLUME, &in_zone("a"), "ready").await);
    bus.delete_and_wait(VOLUME).await;
    let stalled = bus.apply_until(VOLUME, &in_zone("b"), "OutsideTopology").await;
    assert_has(&stalled["message"], "at zone=a, and not at zone=b");
    assert_eq!(id_in(&bus.apply_until(VOLUME, &in_zone("a"), "ready").await), id);
}

#[tokio::test]
async fn applying_a_deleted_volume_again_takes_back_its_destruction() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;
    fs::write(s.publish(ON_A, "v").await.join("rows"), "1").unwrap();
    bus.reaches(VOLUME, bus.delete(VOLUME).await, "VolumeInUse").await;
    bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
    bus.delete(VOLUME).await;
    bus.delete_and_wait(ON_A).await;
    bus.status_where(VOLUME, |status| status["state"] == "deleted").await;
    assert_eq!((s.plugin.count("delete"), sizes(&s).len()), (0, 1));
}

#[tokio::test]
async fn a_smaller_capacity_takes_back_a_destruction_and_is_said_not_to_shrink_the_volume() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    bus.apply_until(VOLUME, &made("32MiB", "destroy"), "ready").await;
    s.publish(ON_A, "v").await;
    bus.reaches(VOLUME, bus.delete(VOLUME).await, "VolumeInUse").await;
    let status = bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;
    assert_has(&status["warnings"][0]["message"], "cannot shrink to 16MiB, so it stays at 32MiB");
}

#[tokio::test]
async fn a_kept_volume_that_its_plugin_finds_only_at_its_old_size_has_a_hint_that_works() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
    bus.delete_and_wait(VOLUME).await;
    s.plugin.set_fate(|call| {
        (call.name == "create" && call.size != 16 * MIB).then_some(Twist::Answer(Code::AlreadyExists))
    });
    assert_has(&bus.apply_until(VOLUME, &made("32MiB", "keep"), "PluginError").await["hint"], "its old size");
    bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await;
    bus.apply_until(VOLUME, &made("32MiB", "keep"), "ready").await;
    assert_eq!(sizes(&s), [[32, 16]]);
}

#[tokio::test]
async fn a_create_that_hangs_names_the_timeout() {
    let Some(mut s) = Storage::with(Abilities::default(), &[], "200ms").await else { return };
    s.controller.stop().await;
    s.controller.set("PILLION_CALL_TIMEOUT", "200ms");
    s.controller.start();
    // Each repeat hangs as well, where a plugin that is still at work would answer ABORTED.
    let plugin = s.plugin.clone();
    s.plugin.set_fate(move |_| {
        plugin.state().forget_running();
        Some(Twist::Slow(Gate::new()))
    });
    s.world.bus.apply(VOLUME, &made("16MiB", "keep")).await;
    let status = s.world.bus.status_where(VOLUME, |status| status["hint"].is_string()).await;
    assert_has(&status["hint"], "raise `--call-timeout`");
}

#[tokio::test]
async fn the_command_does_not_let_a_tombstone_overtake_a_change_to_keep() {
    let Some(mut s) = storage(Abilities::default()).await else { return };
    s.world.bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;
    s.controller.stop().await;
    let keeping = s.world.bus.apply(VOLUME, &made("16MiB", "keep")).await;
    assert_has(cli(&s.world, "delete volume disk v").await.exits(1).err, "still has `on_delete: destroy` in force");
    s.controller.start();
    s.world.bus.reaches(VOLUME, keeping, "ready").await;
    cli(&s.world, "delete volume disk v --wait").await.exits(0);
    assert_eq!(sizes(&s).len(), 1);
}

#[tokio::test]
async fn a_destroy_that_fails_for_ever_is_given_up_by_the_command_in_the_hint() {
    let Some(s) = storage(Abilities::default()).await else { return };
    s.world.bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;
    s.plugin.set_fate(|_| Some(Twist::Answer(Code::Internal)));
    s.world.bus.delete(VOLUME).await;
    cli(&s.world, &format!("{} --wait", hinted(&s.world, VOLUME).await)).await.exits(0);
    assert_has(s.controller.log(), "leaving a volume that pillion has asked the plugin to make");
}

#[tokio::test]
async fn two_installations_on_one_storage_do_not_get_each_others_volumes_unless_told_to() {
    let mut ids = Vec::new();
    for prefix in [None, None, Some("prod"), Some("prod")] {
        let Some(mut s) = Storage::with(Abilities::default(), &[], "200ms").await else { return };
        if let Some(prefix) = prefix {
            s.controller.stop().await;
            s.controller = Storage::replica(&s.world, "other").with("PILLION_VOLUME_PREFIX", prefix).up().await;
        }
        ids.push(id_in(&s.world.bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await));
    }
    assert!(ids[0] != ids[1] && ids[2] == ids[3] && ids[2].starts_with("prod-v-"), "{ids:?}");
}

#[tokio::test]
async fn after_a_total_loss_the_same_files_find_the_same_volume() {
    let Some(mut s) = storage(Abilities::default()).await else { return };
    let id = id_in(&s.world.bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await);
    let path = s.publish(ON_A, "v").await;
    s.controller.kill();
    s.world.empty_nats().await;
    s.controller.start();
    assert_eq!(id_in(&s.world.bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await), id);
    assert_eq!((s.publish(ON_A, "v").await, sizes(&s).len()), (path, 1));
}

#[tokio::test]
async fn a_volume_that_a_silent_node_may_hold_after_a_rewind_is_not_destroyed() {
    let Some(mut s) = storage(Abilities::default()).await else { return };
    s.world.bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;
    let copy = s.world.copy_nats().await;
    s.publish(ON_A, "v").await;
    s.nodes["a"].to_nats.set(Fault::Cut);
    s.controller.kill();
    s.world.rewind_nats(&copy).await;
    s.world.bus.expire_leases().await;
    s.controller.start();
    let deleting = s.world.bus.delete(VOLUME).await;
    s.world.bus.reaches(VOLUME, deleting, "NodeUnreachable").await;
    s.nodes["a"].to_nats.set(Fault::None);
    s.world.bus.reaches(VOLUME, deleting, "VolumeInUse").await;
    assert_eq!(s.plugin.count("delete"), 0);
}

#[tokio::test]
async fn a_volume_whose_record_is_damaged_is_found_again_and_destroyed() {
    let Some(mut s) = storage(Abilities::default()).await else { return };
    s.world.bus.apply_until(VOLUME, &made("16MiB", "destroy"), "ready").await;
    s.controller.stop().await;
    let record = Record::all(&s.world).await.into_iter().find(|record| record.key() == "holds.disk.v").unwrap();
    record.spoil(&s.world, Damage::BitFlipped).await;
    let deleting = s.world.bus.delete(VOLUME).await;
    s.controller.start();
    s.world.bus.reaches(VOLUME, deleting, "deleted").await;
    assert_eq!(sizes(&s).len(), 0);
}

#[tokio::test]
async fn a_kept_volume_that_is_declared_larger_is_found_and_grown() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let id = id_in(&s.world.bus.apply_until(VOLUME, &made("16MiB", "keep"), "ready").await);
    s.world.bus.delete_and_wait(VOLUME).await;
    assert_eq!(id_in(&s.world.bus.apply_until(VOLUME, &made("32MiB", "keep"), "ready").await), id);
    s.publish(ON_A, "v").await;
    assert_eq!(s.plugin.state().made[&id], MadeVolume { size: 32 * MIB, usable: 32 * MIB, zone: None });
}

#[tokio::test]
async fn a_held_volume_with_an_external_id_can_be_applied_again_after_its_tombstone() {
    let Some(s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.world.bus.reaches(VOLUME, s.world.bus.delete(VOLUME).await, "VolumeInUse").await;
    s.declare("v", "single-node-writer").await;
    assert_eq!(s.plugin.count("unpublish"), 0);
}

#[tokio::test]
async fn a_claim_is_not_ready_while_another_machine_answers_for_its_node() {
    let Some(mut s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.power_off("a");
    fs::remove_dir_all(s.world.path("a.state")).unwrap();
    s.boot("a", "a").await;
    let stalled = s.world.bus.status_where(ON_A, |status| status["state"] == "stalled").await;
    assert_has(&stalled["message"], "another machine answers as `a`");
}
