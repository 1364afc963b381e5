//! Keeping to what a plugin announces. The plugin is a fake.

use std::fs;
use std::time::Duration;

use pillion_csi_spec::volume_capability::AccessType;
use pillion_tests::fake_csi::{Abilities, Twist};
use pillion_tests::{Storage, assert_has, path_in};
use serde_json::{Value, json};
use tonic::Code;

use super::{claim, made, storage};
use crate::volumes::{ON_A, ON_B, VOLUME};

fn volume(more: Value) -> Value {
    let mut spec = json!({"external_id": "v", "access_mode": "single-node-writer"});
    spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    spec
}

fn reader() -> Value {
    json!({"volume": "v", "read_only": true})
}

#[tokio::test]
async fn a_wrong_id_stalls_a_long_one_is_taken_and_a_volume_that_vanishes_is_noticed() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    s.plugin.state().missing.insert("typo".into());
    assert_has(
        &bus.apply_until(VOLUME, &volume(json!({"external_id": "typo"})), "stalled").await["message"],
        "no such disk",
    );
    let azure = format!(
        "/subscriptions/{}/resourceGroups/{}/providers/Microsoft.Compute/disks/db",
        "0".repeat(36),
        "g".repeat(90)
    );
    let status = bus.apply_until(VOLUME, &volume(json!({"external_id": azure})), "ready").await;
    assert_eq!([&status["result"]["external_id"], &status["warnings"]], [&json!(azure), &json!([])]);
    s.publish(ON_A, "v").await;
    bus.delete_and_wait(ON_A).await;
    s.plugin.state().missing.insert(azure);
    bus.status_where(VOLUME, |status| status["reason"] == "VolumeMissing").await;
}

#[tokio::test]
async fn a_plugin_that_cannot_tell_whether_a_volume_exists_is_not_said_to_have() {
    let Some(s) = storage(Abilities { has_controller: false, attaches: false, ..Abilities::default() }).await else {
        return;
    };
    let bus = &s.world.bus;
    assert_eq!(bus.apply_until(VOLUME, &volume(json!({})), "ready").await["warnings"][0]["reason"], "VolumeUnchecked");
    s.publish(ON_A, "v").await;
    bus.status_where(VOLUME, |status| status["warnings"] == json!([])).await;
    assert_has(
        &bus.apply_until("volume.disk.new", &made("1GB", "keep"), "PluginUnable").await["message"],
        "cannot make",
    );
}

#[tokio::test]
async fn a_plugin_that_takes_four_seconds_over_a_query_works_and_the_limit_can_be_set() {
    let abilities = Abilities { query_delay: Duration::from_secs(4), ..Abilities::default() };
    let Some(mut s) = Storage::with(abilities, &["a"], "1s").await else { return };
    s.world.bus.apply(VOLUME, &volume(json!({}))).await;
    s.publish(ON_A, "v").await;
    s.plugin.state().attached.insert(("v".into(), "stranger".into()));
    s.world.bus.status_where(VOLUME, |status| status["warnings"][0]["reason"] == "UnexplainedAttachment").await;

    s.controller.stop().await;
    s.controller.set("PILLION_QUERY_TIMEOUT", "200ms");
    s.controller.start();
    let slow = s.world.bus.apply_until("volume.disk.new", &made("1GB", "keep"), "PluginError").await;
    assert_has(&slow["hint"], "--query-timeout");
    pillion_tests::until("the log", async || s.controller.log().contains("cannot check the volumes' attachments"))
        .await;
}

#[tokio::test]
async fn a_claim_outside_the_volumes_topology_takes_no_hold() {
    let Some(s) = storage(Abilities { has_zones: true, ..Abilities::default() }).await else { return };
    let (bus, mut new) = (&s.world.bus, made("1GB", "keep"));
    new["create"]["topology"] = json!([{"zone": "b"}, {"zone": "c"}]);
    for spec in [new, volume(json!({"topology": {"zone": "b"}}))] {
        bus.apply_until(VOLUME, &spec, "ready").await;
        s.plugin.take_calls();
        assert_has(
            &bus.apply_until(ON_A, &claim(), "OutsideTopology").await["message"],
            "is at zone=b, and `a` is at zone=a",
        );
        s.publish(ON_B, "v").await;
        assert_eq!(s.plugin.take_calls(), "attach@b stage@b publish@b");
        for key in [ON_A, ON_B] {
            bus.delete_and_wait(key).await;
        }
    }
}

#[tokio::test]
async fn a_claim_that_the_plugin_turns_down_makes_way_for_another_node() {
    let Some(s) = Storage::start().await else { return };
    s.plugin.set_fate(|call| (call.node == "a").then_some(Twist::Answer(Code::NotFound)));
    s.world.bus.apply_until(ON_A, &claim(), "PluginError").await;
    s.publish(ON_B, "v").await;
    s.world.bus.status_where(ON_A, |status| status["reason"] == "VolumeInUse").await;
}

#[tokio::test]
async fn a_node_gets_no_more_volumes_than_its_plugin_allows() {
    let Some(s) = Storage::with(Abilities { max_volumes: 2, ..Abilities::default() }, &["a"], "1h").await else {
        return;
    };
    let (bus, mut claims) = (&s.world.bus, Vec::new());
    for index in 0..4 {
        s.declare(&format!("v{index}"), "single-node-writer").await;
    }
    for index in 0..4 {
        claims.push(format!("claim.a.disk.c{index}"));
        bus.apply(&claims[index], &json!({"volume": format!("v{index}")})).await;
    }
    let mut ready = Vec::new();
    for key in &claims {
        let status = bus.status_where(key, |status| status["state"] == "ready" || status["reason"] == "NodeFull").await;
        ready.extend((status["state"] == "ready").then_some(key));
    }
    assert_eq!((ready.len(), s.plugin.count("attach")), (2, 2));
    for key in &ready {
        bus.delete_and_wait(key).await;
    }
    for key in claims.iter().filter(|key| !ready.contains(key)) {
        bus.status_where(key, |status| status["state"] == "ready").await;
    }
}

#[tokio::test]
async fn what_the_plugin_does_not_announce_is_not_sent() {
    let Some(s) = storage(Abilities { has_options: false, ..Abilities::default() }).await else { return };
    let bus = &s.world.bus;
    for (more, words) in [
        (json!({"access_mode": "single-node-multi-writer"}), "does not announce the access modes"),
        (json!({"mount_group": 2000}), "cannot set a `mount_group`"),
    ] {
        bus.apply_until(VOLUME, &volume(more), "ready").await;
        assert_has(&bus.apply_until(ON_A, &claim(), "PluginUnable").await["message"], words);
        bus.delete_and_wait(ON_A).await;
    }
    let mut new = made("1GB", "keep");
    new["create"]["topology"] = json!({"zone": "a"});
    assert_has(&bus.apply_until("volume.disk.new", &new, "PluginUnable").await["message"], "no topology");
    assert_eq!(s.plugin.take_calls(), "");

    s.declare("v", "multi-node-reader-only").await;
    s.publish(ON_A, "v").await;
    assert_eq!(Vec::from_iter(s.plugin.state().calls.iter().map(|call| call.read_only)), [false, false, true]);
}

#[tokio::test]
async fn beside_a_single_writer_a_reader_is_attached_read_only() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let bus = &s.world.bus;
    s.declare("v", "multi-node-single-writer").await;
    assert_eq!(bus.apply_until(ON_A, &reader(), "ready").await["warnings"], json!([]));
    assert!(s.plugin.state().calls[0].read_only);
    // A writer cannot share that attachment, and a reader that is left on a writable one still counts as the writer.
    bus.apply_until("claim.a.disk.writer", &claim(), "VolumeInUse").await;
    bus.delete_and_wait("claim.a.disk.writer").await;
    s.publish(ON_B, "v").await;
    bus.apply_until("claim.b.disk.reader", &reader(), "ready").await;
    for key in [ON_A, ON_B] {
        bus.delete_and_wait(key).await;
    }
    assert_has(&bus.apply_until(ON_A, &claim(), "VolumeInUse").await["message"], "`disk.reader` on `b`");
}

#[tokio::test]
async fn a_read_only_claim_that_can_be_written_says_so() {
    let Some(s) = storage(Abilities { keeps_read_only: false, ..Abilities::default() }).await else { return };
    let bus = &s.world.bus;
    s.declare("v", "single-node-writer").await;
    let status = bus.apply_until(ON_A, &reader(), "ready").await;
    fs::write(path_in(&status).join("proof"), "").unwrap();
    assert_eq!(status["warnings"][0]["reason"], "NotReadOnly");
    bus.delete_and_wait(ON_A).await;
    s.declare("v", "multi-node-single-writer").await;
    assert_eq!(bus.apply_until(ON_A, &reader(), "NotReadOnly").await["state"], "stalled");
}

#[tokio::test]
async fn each_call_gets_its_own_secret_and_the_mount_group() {
    let Some(s) = storage(Abilities::default()).await else { return };
    let (bus, mut spec) = (&s.world.bus, made("16MiB", "destroy"));
    for name in ["usual", "create", "attach", "stage", "expand", "node_expand"] {
        s.world.write(&format!("secrets/{name}"), json!({"key": name}).to_string());
        spec["secrets"][name] = name.into();
    }
    spec["secret"] = spec["secrets"].as_object_mut().unwrap().remove("usual").unwrap();
    spec["mount_group"] = 2000.into();
    bus.apply_until(VOLUME, &spec, "ready").await;
    s.publish(ON_A, "v").await;
    spec["create"]["capacity"] = "32MiB".into();
    bus.apply_until(VOLUME, &spec, "ready").await;
    bus.delete_and_wait(ON_A).await;
    bus.delete_and_wait(VOLUME).await;

    let calls = s.plugin.state().calls.clone();
    let given = calls.iter().filter_map(|call| Some(format!("{}={}", call.name, call.secrets.get("key")?)));
    let expected = "create=create attach=attach stage=stage publish=usual expand=expand node-expand=node_expand detach=attach delete=create";
    assert_eq!(Vec::from_iter(given).join(" "), expected);
    let Some(AccessType::Mount(mount)) = calls[2].capability.clone().unwrap().access_type else { panic!("{calls:?}") };
    assert_eq!(mount.volume_mount_group, "2000");
}

#[tokio::test]
async fn a_bad_condition_is_a_warning_for_as_long_as_the_controller_or_a_node_reports_it() {
    let Some(s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.plugin.state().abnormal.insert("v".into(), "a mirror is degraded".into());
    let status = s.world.bus.status_where(VOLUME, |status| status["warnings"].as_array().unwrap().len() == 2).await;
    let messages = [0, 1].map(|index| &status["warnings"][index]["message"]);
    assert_eq!(messages, ["a mirror is degraded", "on `a`: a mirror is degraded"]);
    s.plugin.state().abnormal.clear();
    s.world.bus.status_where(VOLUME, |status| status["warnings"] == json!([])).await;
}
