//! When `on_delete: destroy` must not destroy, and what the commands and the last status say of the data.

use pillion_tests::fake_csi::{Abilities, Twist};
use pillion_tests::{Run, Storage, assert_has};
use serde_json::{Value, json};
use tonic::Code;

use super::{cli, made, storage};
use crate::volumes::{ON_A, VOLUME};

const HEIR: &str = "volume.disk.heir";

fn resource(name: &str, spec: &Value) -> Value {
    json!({"kind": "volume", "scope": "disk", "name": name, "labels": {"repo": "shop"}, "spec": spec})
}

async fn with_file(s: &Storage, line: &str, file: &Value) -> Run {
    s.world.cli(&Vec::from_iter(line.split(' ').chain(["-f", "-"])), &file.to_string()).await
}

/// Makes `v`, and gives a spec that names it by its id.
async fn make_doomed(s: &Storage) -> Value {
    let made = with_file(s, "apply --wait -o json", &resource("v", &made("16MiB", "destroy"))).await.exits(0).json();
    json!({"external_id": made[0]["result"]["external_id"], "access_mode": "single-node-writer"})
}

async fn assert_left_to_the_heir(s: &Storage) {
    let deleted = s.world.bus.status_where(VOLUME, |status| status["state"] == "deleted").await;
    assert_eq!((s.plugin.state().made.len(), &deleted["result"]["on_delete"]), (1, &Value::Null));
    assert_has(&deleted["warnings"][0]["message"], "left and not destroyed, since volume disk heir names");
    s.world.bus.status_where(HEIR, |status| status["state"] == "ready").await;
}

#[tokio::test]
async fn a_volume_that_is_renamed_in_a_file_keeps_its_data_and_the_previews_say_what_happens() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let renamed = resource("heir", &make_doomed(&s).await);
    let unrelated = resource("heir", &json!({"external_id": "other", "access_mode": "single-node-writer"}));
    for (file, said, data) in [
        (&unrelated, "its data is destroyed", "destroyed"),
        (&renamed, "its data is left, since volume disk heir names it", "left"),
    ] {
        assert_has(with_file(&s, "diff --prune -l repo=shop", file).await.exits(1).out, said);
        assert_has(with_file(&s, "apply --dry-run --prune -l repo=shop", file).await.exits(0).out, said);
        assert_eq!(with_file(&s, "diff -o json --prune -l repo=shop", file).await.json()[1]["data"], data);
    }
    assert_has(cli(&s.world, "delete volume disk v --dry-run").await.exits(0).out, "its data is destroyed");
    with_file(&s, "apply --prune -l repo=shop", &renamed).await.exits(0);
    assert_left_to_the_heir(&s).await;
}

#[tokio::test]
async fn a_resource_that_is_in_conflict_keeps_the_data_from_being_destroyed_even_after_a_restart() {
    for restarts in [false, true] {
        let Some(mut s) = storage(Abilities::default()).await else { return };
        s.world.bus.apply_until(HEIR, &make_doomed(&s).await, "Conflict").await;
        if restarts {
            s.controller.stop().await;
        }
        assert_has(cli(&s.world, "delete volume disk v").await.exits(0).out, "its data is left");
        if restarts {
            s.controller.start();
        }
        assert_left_to_the_heir(&s).await;
    }
}

#[tokio::test]
async fn a_controller_that_starts_reads_the_heir_before_it_acts_on_an_earlier_tombstone() {
    let Some(mut s) = storage(Abilities::default()).await else { return };
    let by_id = make_doomed(&s).await;
    s.controller.stop().await;
    s.world.bus.delete(VOLUME).await;
    s.world.bus.apply(HEIR, &by_id).await;
    s.controller.start();
    assert_left_to_the_heir(&s).await;
}

#[tokio::test]
async fn a_tombstone_in_a_file_is_sent_after_the_heir() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let tombstone = json!({"kind": "volume", "scope": "disk", "name": "v", "deleted": true});
    let file = json!([tombstone, resource("heir", &make_doomed(&s).await)]);
    assert_eq!(with_file(&s, "apply --force -o json", &file).await.exits(0).json()[0]["name"], "heir");
    assert_left_to_the_heir(&s).await;
}

#[tokio::test]
async fn a_destroy_that_is_being_retried_ends_when_another_resource_names_the_volume() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let (bus, by_id) = (&s.world.bus, make_doomed(&s).await);
    s.plugin.set_fate(|call| (call.name == "delete").then_some(Twist::Answer(Code::Internal)));
    bus.reaches(VOLUME, bus.delete(VOLUME).await, "PluginError").await;
    bus.apply(HEIR, &by_id).await;
    assert_left_to_the_heir(&s).await;
}

#[tokio::test]
async fn an_heir_that_would_be_rejected_stops_the_command() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let renamed = resource("heir", &make_doomed(&s).await);
    s.declare("heir", "single-node-writer").await;
    s.publish(ON_A, "heir").await;
    s.world.bus.status_where(HEIR, |status| status["result"]["holders"][0].is_object()).await;
    assert_has(with_file(&s, "apply --prune -l repo=shop", &renamed).await.exits(1).err, "cannot take over the data");
}

#[tokio::test]
async fn the_command_does_not_let_a_tombstone_overtake_an_orphaning() {
    let Some(mut s) = storage(Abilities::default()).await else { return };
    make_doomed(&s).await;
    s.controller.stop().await;
    let keeping = resource("v", &made("16MiB", "keep"));
    with_file(&s, "apply", &keeping).await.exits(0);
    cli(&s.world, "delete volume disk v --orphan").await.exits(0);
    for refused in [cli(&s.world, "delete volume disk v").await, with_file(&s, "delete", &keeping).await] {
        assert_has(refused.exits(1).err, "still has `on_delete: destroy` in force");
    }
    s.controller.start();
    let deleted = s.world.bus.status_where(VOLUME, |status| status["state"] == "deleted").await;
    assert_eq!((s.plugin.count("delete"), &deleted["result"]["on_delete"]), (0, &Value::Null));
}

#[tokio::test]
async fn a_tombstone_does_not_undo_a_change_to_keep_that_is_still_taking_back_a_deletion() {
    let Some(mut s) = storage(Abilities::default()).await else { return };
    make_doomed(&s).await;
    s.publish(ON_A, "v").await;
    s.world.bus.reaches(VOLUME, s.world.bus.delete(VOLUME).await, "VolumeInUse").await;
    // A controller that starts soon after NATS waits for a silent node, and so does the take-back.
    s.controller.stop().await;
    s.power_off("b");
    let keeping = s.world.bus.apply(VOLUME, &made("16MiB", "keep")).await;
    s.controller.start();
    let bus = &s.world.bus;
    bus.status_where(VOLUME, |status| status["generation"] == keeping).await;
    bus.delete(VOLUME).await;
    bus.delete_and_wait(ON_A).await;
    bus.status_where(VOLUME, |status| status["state"] == "deleted" || status["enforced"]["state"] == "ready").await;
    assert_eq!(s.plugin.count("delete"), 0);
}

#[tokio::test]
async fn a_pending_destroy_is_not_hurried_by_a_hint_and_its_last_status_lists_no_holder() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    make_doomed(&s).await;
    s.publish(ON_A, "v").await;
    let deleting = bus.delete(VOLUME).await;
    bus.reaches(VOLUME, deleting, "VolumeInUse").await;
    assert_has(cli(&s.world, "delete volume disk v --orphan").await.exits(1).err, "apply the volume again first");
    bus.delete(ON_A).await;
    let result = bus.reaches(VOLUME, deleting, "deleted").await["result"].take();
    let listed = json!([result["holders"], result["claims"], result["attached"], result["on_delete"]]);
    assert_eq!((listed, s.plugin.count("delete")), (json!([[], [], [], "destroy"]), 1));
}
