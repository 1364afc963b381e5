//! Releases under a plugin that fails for ever. The plugin is a fake.

use std::fs;

use pillion_sys::mounts;
use pillion_tests::fake_csi::{Abilities, Call, Gate, Twist};
use pillion_tests::{Fault, Storage, assert_has, until};
use serde_json::{Value, json};
use tonic::Code;

use super::{claim, cli, hinted, storage};
use crate::volumes::{ON_A, ON_B, VOLUME};

async fn follow_the_hint(s: &Storage) -> String {
    let command = hinted(&s.world, ON_A).await;
    assert_eq!(command, "volume detach disk v a --assume-detached");
    cli(&s.world, &format!("{command} --yes")).await.exits(0).err
}

fn mounts_on_a(s: &Storage) -> usize {
    mounts::under(&s.world.path("a.root")).unwrap().len()
}

#[tokio::test]
async fn whatever_a_plugin_answers_for_ever_the_command_in_the_hint_frees_the_volume() {
    let Some(s) = Storage::start().await else { return };
    let codes =
        [Code::Internal, Code::DeadlineExceeded, Code::PermissionDenied, Code::Unimplemented, Code::NotFound, Code::Ok];
    for code in codes {
        s.publish(ON_A, "v").await;
        s.plugin.set_fate(move |_| Some(Twist::Answer(code)));
        s.world.bus.reaches(ON_A, s.world.bus.delete(ON_A).await, "reconciling").await;
        follow_the_hint(&s).await;
        assert_eq!(
            (&s.world.bus.status(ON_A).await.unwrap()["state"], mounts_on_a(&s)),
            (&json!("deleted"), 0),
            "{code:?}"
        );
        s.plugin.set_fate(|_| None);
        s.plugin.state().power_off("a");
        s.plugin.state().attached.clear();
    }
    let status = s.world.bus.status_where(VOLUME, |status| status["result"]["holders"] == json!([])).await;
    let overrides = status["result"]["overrides"].as_array().unwrap();
    assert_eq!(
        json!(Vec::from_iter(overrides.iter().map(|it| &it["call"]))),
        json!(["detach", "unpublish", "unstage"])
    );
}

#[tokio::test]
async fn a_deleted_machine_whose_detach_fails_is_let_go_even_if_the_plugin_goes_on_listing_it() {
    let Some(mut s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.power_off("a");
    s.plugin.set_fate(|call| (call.name == "detach").then_some(Twist::Answer(Code::Internal)));
    s.world
        .bus
        .apply_until(ON_A, &json!({"volume": "v", "want": "released", "node_is_off": true}), "PluginError")
        .await;
    assert_has(follow_the_hint(&s).await, "never confirmed a detach from `a`");
    s.controller.stop().await;
    s.controller.start();
    s.publish(ON_B, "v").await;
}

#[tokio::test]
async fn a_plugin_that_is_gone_for_good_can_be_passed_over() {
    let Some(mut s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    (s.node("a").socket, s.controller_socket) = (None, None);
    s.world.bus.delete(ON_A).await;
    follow_the_hint(&s).await;
    assert_eq!(mounts_on_a(&s), 0);
    s.world.bus.delete_and_wait(VOLUME).await;
}

#[tokio::test]
async fn after_a_reboot_errors_about_what_is_not_mounted_hold_nothing_up() {
    for mode in ["file-system", "block-device"] {
        let Some(mut s) = storage(Abilities::default()).await else { return };
        let spec = json!({"external_id": "v", "access_mode": "single-node-writer", "attachment_mode": mode});
        s.world.bus.apply_until(VOLUME, &spec, "ready").await;
        s.publish(ON_A, "v").await;
        s.power_off("a");
        s.plugin.set_fate(|call| call.name.starts_with("un").then_some(Twist::Answer(Code::Internal)));
        let deleting = s.world.bus.delete(ON_A).await;
        s.world.bus.reaches(ON_A, deleting, "NodeUnreachable").await;
        s.boot("a", "a").await;
        s.world.bus.reaches(ON_A, deleting, "deleted").await;
        s.assert_clean();
    }
}

#[tokio::test]
async fn a_failing_unstage_of_a_block_device_needs_the_override_since_no_table_shows_what_it_leaves() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let spec = json!({"external_id": "v", "access_mode": "single-node-writer", "attachment_mode": "block-device"});
    s.world.bus.apply_until(VOLUME, &spec, "ready").await;
    s.publish(ON_A, "v").await;
    s.plugin.set_fate(|call| (call.name == "unstage").then_some(Twist::Answer(Code::Internal)));
    s.world.bus.apply(ON_A, &json!({"volume": "v", "want": "released"})).await;
    until("retries", async || s.plugin.count("unstage") >= 4).await;
    assert_eq!(s.plugin.count("detach"), 0);
    assert_has(follow_the_hint(&s).await, "never confirmed the unstage");
}

#[tokio::test]
async fn a_stage_that_never_ends_says_so_and_a_mount_that_lands_after_the_override_keeps_others_out() {
    let Some(s) = Storage::with(Abilities::default(), &["a", "b"], "1h").await else { return };
    s.declare("v", "single-node-writer").await;
    let (bus, gate) = (&s.world.bus, Gate::new());
    s.plugin.script("stage", [Twist::Late(gate.clone())]);
    bus.apply_until(ON_A, &claim(), "PluginError").await;
    let stuck = bus.reaches(ON_A, bus.delete(ON_A).await, "PluginError").await;
    assert_has(&stuck["message"], "an earlier stage must end before it is undone");
    assert_has(&stuck["hint"], "or be mounted there late");
    follow_the_hint(&s).await;

    gate.cancel();
    until("the late mount", async || mounts_on_a(&s) == 1).await;
    let waiting = bus.apply(ON_B, &claim()).await;
    assert_has(&bus.reaches(ON_B, waiting, "VolumeInUse").await["message"], "on `a`, where no claim explains it");
    s.plugin.state().power_off("a");
    bus.reaches(ON_B, waiting, "ready").await;
}

#[tokio::test]
async fn a_publish_that_lands_after_the_override_is_a_warning_on_its_volume() {
    let Some(s) = storage(Abilities { stages: false, ..Abilities::default() }).await else { return };
    s.declare("v", "single-node-writer").await;
    let (bus, gate) = (&s.world.bus, Gate::new());
    s.plugin.script("publish", [Twist::Late(gate.clone())]);
    bus.apply_until(ON_A, &claim(), "PluginError").await;
    bus.reaches(ON_A, bus.delete(ON_A).await, "PluginError").await;
    follow_the_hint(&s).await;
    gate.cancel();
    let late_mount = |status: &Value| {
        status["warnings"].as_array().unwrap().iter().find(|warning| warning["reason"] == "UnexplainedMount").cloned()
    };
    let status = bus.status_where(VOLUME, |status| late_mount(status).is_some()).await;
    assert_has(&late_mount(&status).unwrap()["message"], "/claims/");
}

#[tokio::test]
async fn no_override_lets_a_second_writer_in_beside_a_mount_that_is_in_use() {
    let Some(s) = Storage::start().await else { return };
    let bus = &s.world.bus;
    let in_use = fs::File::create(s.publish(ON_A, "v").await.join("open")).unwrap();
    let forced = json!({"volume": "v", "want": "released", "assume_detached": true});
    assert_has(&bus.apply_until(ON_A, &forced, "StillMounted").await["message"], "busy");
    bus.apply_until(ON_B, &claim(), "VolumeInUse").await;
    bus.delete_and_wait(ON_B).await;

    // Nor does a wrong `node_is_off`, once the node answers again.
    s.nodes["a"].to_nats.set(Fault::Cut);
    bus.apply_until(ON_A, &json!({"volume": "v", "want": "released", "node_is_off": true}), "ready").await;
    s.nodes["a"].to_nats.set(Fault::None);
    bus.status_where(VOLUME, |status| status["warnings"][0]["reason"] == "UnexplainedMount").await;
    let waiting = bus.apply(ON_B, &claim()).await;
    assert_has(&bus.reaches(ON_B, waiting, "VolumeInUse").await["message"], "still has the volume mounted");
    drop(in_use);
    bus.reaches(ON_B, waiting, "ready").await;
    assert_eq!(mounts_on_a(&s), 0);
}

#[tokio::test]
async fn a_call_that_is_unimplemented_is_made_again_only_after_the_plugin_has_restarted() {
    let Some(mut s) = Storage::start().await else { return };
    s.plugin.set_fate(|call| (call.name == "stage").then_some(Twist::Answer(Code::Unimplemented)));
    let generation = s.world.bus.apply(ON_A, &claim()).await;
    assert_eq!(s.world.bus.reaches(ON_A, generation, "PluginUnable").await["state"], "stalled");
    s.controller.more_passes_over(ON_A).await;
    assert_eq!(s.plugin.count("stage"), 1);

    // The new version no longer announces the call, so it is left out.
    s.node("a").socket = None;
    s.plugin.state().is_announcing = false;
    s.start_plugin("a", "a");
    s.world.bus.reaches(ON_A, generation, "ready").await;
    assert_eq!(s.plugin.take_calls(), "attach@a stage@a stage@a publish@a");
}

#[tokio::test]
async fn a_plugin_that_sees_other_paths_is_given_its_own_and_is_not_believed_without_them() {
    let Some(mut s) = Storage::start().await else { return };
    let jail = s.world.path("foreign");
    let (staging, target) = (jail.join("staging/v"), jail.join("per-alloc/v"));
    for (name, path) in [("attach", "".into()), ("stage", staging.clone()), ("publish", target.clone())] {
        let call =
            Call { name, node: "a".into(), volume: "v".into(), path: path.display().to_string(), ..Call::default() };
        s.plugin.handle(call).await.unwrap();
    }
    s.plugin.state().jail = Some(jail.clone());
    let spec = json!({"volume": "v", "want": "released", "existing": {"target_path": target, "staging_path": staging}});
    let generation = s.world.bus.apply(ON_A, &spec).await;
    assert_has(&s.world.bus.reaches(ON_A, generation, "StillMounted").await["hint"], "--plugin-path");
    mounts::detach_all(&jail).unwrap();
    s.world.bus.reaches(ON_A, generation, "MountNotShared").await;
    assert_eq!(s.plugin.count("detach"), 0);

    s.plugin.state().violations.clear();
    let service = &mut s.node("a").service;
    service.set("PILLION_PLUGIN_PATH", format!("disk={}:/local/csi", jail.display()));
    service.set("PILLION_ROOT", jail.join("pillion").display());
    service.start();
    s.world.bus.reaches(ON_A, generation, "ready").await;
    s.assert_clean();

    // Its own claims work there too.
    fs::write(s.publish("claim.a.disk.own", "v").await.join("rows"), "1").unwrap();
    s.world.bus.delete_and_wait("claim.a.disk.own").await;
    assert!(s.world.path("data/v/rows").exists());
    s.assert_clean();
}
