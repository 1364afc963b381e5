//! Volumes after a node's death or reboot, a loss of NATS's data, and another program. The plugin is a fake.

use std::fs;
use std::time::Duration;

use pillion_sys::mounts;
use pillion_tests::fake_csi::{Abilities, Call, Twist};
use pillion_tests::{Fault, Storage, assert_has, path_in, until};
use serde_json::{Value, json};
use tonic::Code;

use crate::volumes::{ON_A, ON_B, VOLUME};

fn off() -> Value {
    json!({"volume": "v", "want": "released", "node_is_off": true})
}

#[tokio::test]
async fn a_dead_node_is_detached_once_and_cleans_up_before_anything_else_on_its_return() {
    let Some(mut s) = Storage::start().await else { return };
    s.declare("w", "single-node-writer").await;
    let old = s.publish(ON_A, "v").await;
    s.power_off("a");
    let (waiting, next) = (s.world.bus.apply(ON_B, &json!({"volume": "v"})).await, "claim.a.disk.next");
    let queued = s.world.bus.apply(next, &json!({"volume": "w"})).await;
    s.plugin.take_calls();
    s.world.bus.apply_until(ON_A, &off(), "ready").await;
    s.world.bus.reaches(ON_B, waiting, "ready").await;
    assert_eq!(s.plugin.take_calls(), "detach@a attach@b stage@b publish@b");

    s.boot("a", "a").await;
    s.world.bus.reaches(next, queued, "ready").await;
    s.more_sweeps("a").await;
    assert_eq!(s.plugin.take_calls(), "unpublish@a unstage@a attach@a stage@a publish@a");
    assert_eq!((old.exists(), &s.plugin.state().violations[..]), (false, &[][..]));
}

#[tokio::test]
async fn node_is_off_stalls_while_the_node_answers_and_lapses_when_it_starts_again() {
    let Some(mut s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    let agent = s.world.service("agent", &["node", "--node", "a"]).up().await;
    let generation = s.world.bus.apply(ON_A, &off()).await;
    assert_has(&s.world.bus.reaches(ON_A, generation, "NodeIsUp").await["message"], "CSI service answers");
    s.power_off("a");
    s.world.bus.status_where(ON_A, |status| status["message"].to_string().contains("node agent answers")).await;

    // The new boot is stuck in its unpublish when it too goes silent. Nobody has said that this one is off.
    s.plugin.set_fate(|call| (call.name == "unpublish").then_some(Twist::Answer(Code::Unavailable)));
    s.boot("a", "a").await;
    s.world.bus.reaches(ON_A, generation, "PluginError").await;
    drop(agent);
    s.power_off("a");
    s.world.bus.reaches(ON_A, generation, "NodeUnreachable").await;
    s.controller.more_passes().await;
    assert_eq!(s.plugin.count("detach"), 0);
    s.world.bus.apply_until(ON_A, &off(), "ready").await;
    s.assert_clean();
}

#[tokio::test]
async fn detach_asks_first_frees_a_stuck_deletion_and_records_an_override() {
    let Some(mut s) = Storage::start().await else { return };
    s.declare("w", "single-node-writer").await;
    let (deleted, other) = (ON_A, "claim.a.disk.other");
    s.publish(deleted, "v").await;
    s.world
        .bus
        .reaches(
            other,
            s.world.bus.send(other, &json!({"spec": {"volume": "w"}, "labels": {"repo": "shop"}})).await,
            "ready",
        )
        .await;
    s.power_off("a");
    s.world.bus.reaches(deleted, s.world.bus.delete(deleted).await, "NodeUnreachable").await;
    let detach = async |arguments: &str| {
        s.world.cli(&format!("volume detach disk {arguments}").split(' ').collect::<Vec<_>>(), "yes\n").await
    };

    assert_has(detach("v a --node-is-off").await.exits(2).err, "--yes");
    assert_has(detach("v b --yes").await.exits(1).err, "no claim");
    assert_has(detach("typo a --yes").await.exits(1).err, "was not found");
    detach("v a --node-is-off --yes").await.exits(0);
    assert_eq!(
        (&s.world.bus.status(deleted).await.unwrap()["state"], s.plugin.count("detach")),
        (&json!("deleted"), 1)
    );

    s.plugin.set_fate(|_| Some(Twist::Answer(Code::NotFound)));
    assert_has(
        detach("w a --node-is-off --yes").await.exits(1).err,
        "pillion volume detach disk w a --assume-detached",
    );
    assert_has(detach("w a --assume-detached --yes").await.exits(0).err, "DetachAssumed");
    s.controller.stop().await;
    s.controller.start();
    s.controller.ready().await;
    s.controller.more_passes().await;
    let status = s.world.bus.status(other).await.unwrap();
    assert_eq!([&status["warnings"][0]["reason"], &status["labels"]["repo"]], ["DetachAssumed", "shop"]);
}

#[tokio::test]
async fn a_new_machine_under_an_old_name_proves_nothing_about_the_old_one() {
    let Some(mut s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.power_off("a");
    fs::remove_dir_all(s.world.path("a.state")).unwrap();
    // Even with the same id in the plugin, as when that is the host name.
    s.boot("a", "a").await;
    s.plugin.take_calls();
    s.world.bus.delete(ON_A).await;
    s.world.bus.status_where(ON_A, |status| status["message"].to_string().contains("another machine answers")).await;
    s.world.bus.apply_until(ON_A, &off(), "ready").await;
    assert_eq!(s.plugin.take_calls(), "detach@a");
    s.assert_clean();
}

#[tokio::test]
async fn mounts_that_a_reboot_lost_come_back_only_on_the_controllers_word() {
    let Some(mut s) = Storage::start().await else { return };
    let file = s.publish(ON_A, "v").await.join("rows");
    fs::write(&file, "1").unwrap();
    s.controller.stop().await;
    s.power_off("a");
    s.plugin.take_calls();
    s.boot("a", "a").await;
    until("its greeting", async || s.nodes["a"].to_nats.count("pillion.rpc.csi.disk.up.a") == 2).await;
    assert_eq!((s.plugin.take_calls().as_str(), file.exists()), ("", false));
    s.controller.start();
    until("the mount", async || file.exists()).await;
    assert_eq!(s.plugin.take_calls(), "attach@a stage@a publish@a");
}

/// The order to publish that `action` leads to, as it was sent.
async fn overheard(s: &Storage, action: impl Future<Output = impl Sized>) -> Vec<u8> {
    let mut orders = s.world.bus.0.subscribe("pillion.rpc.csi.disk.node.a").await.unwrap();
    s.world.bus.stream("PILLION_DESIRED").await;
    action.await;
    loop {
        let body = futures::StreamExt::next(&mut orders).await.unwrap().payload;
        if rmp_serde::from_slice::<Value>(&body).unwrap()["act"]["task"]["call"]["layer"] == "publish" {
            return body.into();
        }
    }
}

#[tokio::test]
async fn an_old_order_changes_nothing_and_none_reaches_outside_the_root() {
    let Some(mut s) = Storage::start().await else { return };
    let publish = overheard(&s, s.publish(ON_A, "v")).await;
    let answer = async |s: &Storage, order: &[u8]| {
        let ask = async || s.world.bus.0.request("pillion.rpc.csi.disk.node.a", order.to_vec().into()).await;
        rmp_serde::from_slice::<Value>(&pillion_tests::eventually("the node", ask).await.payload).unwrap().to_string()
    };
    s.world.bus.delete_and_wait(ON_A).await;
    s.more_sweeps("a").await;
    s.plugin.take_calls();
    s.node("a").service.start();
    assert_has(answer(&s, &publish).await, "has had a newer order");

    let mut forged: Value = rmp_serde::from_slice(&publish).unwrap();
    forged["act"]["fence"] = (u64::MAX - 1).into();
    forged["act"]["tenancy"]["node"]["claims"]["disk.app"]["target_path"] =
        json!(s.world.path("a.root/disk/../../data"));
    assert_has(answer(&s, &rmp_serde::to_vec_named(&forged).unwrap()).await, "not a volume's place");
    s.power_off("a");
    s.boot("a", "a").await;
    assert_has(answer(&s, &publish).await, "not_for_me");
    assert_eq!(s.plugin.take_calls(), "");
}

#[tokio::test]
async fn leftovers_that_are_stuck_hold_up_their_own_volume_and_no_other() {
    let Some(s) = Storage::start().await else { return };
    s.declare("w", "single-node-writer").await;
    // The operator is wrong: the node is only cut off, and still has the volume open.
    let in_use = fs::File::create(s.publish(ON_A, "v").await.join("open")).unwrap();
    s.nodes["a"].to_nats.set(Fault::Cut);
    s.world.bus.apply_until(ON_A, &off(), "ready").await;
    s.nodes["a"].to_nats.set(Fault::None);
    let warned = s.world.bus.status_where(VOLUME, |status| status["warnings"][0]["reason"] == "UnexplainedMount").await;
    assert_has(&warned["warnings"][0]["message"], "`a` cannot clear away an old mount");
    // Not even for the same claim.
    s.publish(ON_A, "w").await;
    s.world.bus.delete_and_wait(ON_A).await;
    let again = s.world.bus.apply(ON_A, &json!({"volume": "v"})).await;
    s.world.bus.reaches(ON_A, again, "StillMounted").await;

    drop(in_use);
    s.world.bus.reaches(ON_A, again, "ready").await;
    s.world.bus.status_where(VOLUME, |status| status["warnings"] == json!([])).await;
}

#[tokio::test]
async fn the_sweep_restores_a_mount_and_reports_an_attachment_that_no_claim_explains() {
    let Some(s) = Storage::start().await else { return };
    let path = s.publish(ON_A, "v").await;
    s.plugin.take_calls();
    mounts::detach_all(&path).unwrap();
    until("the mount", async || mounts::under(&path).unwrap().len() == 1).await;

    let stray = ("v".to_owned(), "stranger".to_owned());
    s.plugin.state().attached.insert(stray.clone());
    let warned =
        s.world.bus.status_where(VOLUME, |status| status["warnings"][0]["reason"] == "UnexplainedAttachment").await;
    assert_has(&warned["warnings"][0]["message"], "`stranger`");
    s.plugin.state().attached.remove(&stray);
    s.world.bus.status_where(VOLUME, |status| status["warnings"] == json!([])).await;
    assert_eq!(s.plugin.take_calls(), "publish@a");
}

#[tokio::test]
async fn when_nats_and_the_controller_are_lost_together_nodes_report_what_they_hold() {
    let Some(mut s) = Storage::start().await else { return };
    s.declare("w", "single-node-writer").await;
    let (path, leaving) = (s.publish(ON_A, "v").await, "claim.a.disk.leaving");
    s.publish(leaving, "w").await;
    s.plugin.set_fate(|call| (call.name == "detach").then_some(Twist::Answer(Code::Internal)));
    s.world.bus.reaches(leaving, s.world.bus.delete(leaving).await, "PluginError").await;
    s.controller.kill();
    s.plugin.set_fate(|_| None);
    s.world.empty_nats().await;
    s.controller.start();

    // The release that was cut short is finished, though nothing declares its claim or its volume.
    until("the detach", async || s.plugin.state().attached.len() == 1).await;
    s.plugin.take_calls();
    // The disk is found under a new name too.
    let renamed = json!({"external_id": "v", "access_mode": "single-node-writer"});
    s.world.bus.apply_until("volume.disk.renamed", &renamed, "ready").await;
    assert_has(&s.world.bus.apply_until(ON_B, &json!({"volume": "renamed"}), "VolumeInUse").await["message"], "on `a`");
    assert_eq!(s.publish(ON_A, "renamed").await, path);
    assert_eq!(s.plugin.take_calls(), "");

    s.world.bus.delete_and_wait(ON_A).await;
    assert!(path_in(&s.world.bus.status_where(ON_B, |status| status["state"] == "ready").await).exists());
    s.world.bus.delete_and_wait(ON_B).await;
    s.assert_clean();
}

#[tokio::test]
async fn a_node_that_misses_the_roll_call_is_asked_before_its_claim_is_called_deleted() {
    let Some(mut s) = Storage::with(Abilities::default(), &["a"], "1h").await else { return };
    s.declare("v", "single-node-writer").await;
    s.publish(ON_A, "v").await;
    s.controller.kill();
    s.world.empty_nats().await;
    s.nodes["a"].service.ready().await;
    s.nodes["a"].to_nats.set(Fault::Delay(Duration::from_millis(500)));
    s.controller.start();
    s.controller.ready().await;

    s.world.bus.delete_and_wait(ON_A).await;
    assert!(s.plugin.state().attached.is_empty());
}

#[tokio::test]
async fn existing_releases_another_programs_mounts_once_and_only_where_allowed() {
    let Some(s) = Storage::start().await else { return };
    let at = |name: &str| s.world.path(name).display().to_string();
    let make = async |calls: &[(&'static str, String)]| {
        for (name, path) in calls.iter().cloned() {
            s.plugin
                .handle(Call { name, node: "a".into(), volume: "v".into(), path, ..Call::default() })
                .await
                .unwrap();
        }
        s.plugin.take_calls();
        s.plugin.state().violations.clear();
    };
    let (staging, one, two) = (at("foreign/staging"), at("foreign/one"), at("foreign/two"));
    let calls =
        [("attach", String::new()), ("stage", staging.clone()), ("publish", one.clone()), ("publish", two.clone())];
    make(&calls).await;
    ["foreign/parent/data", "foreign/sub", "data/v/sub"]
        .into_iter()
        .try_for_each(|path| fs::create_dir_all(at(path)))
        .unwrap();
    rustix::mount::mount_bind(at("data/v/sub"), at("foreign/sub")).unwrap();
    std::os::unix::fs::symlink(at("data"), at("foreign/link")).unwrap();
    let release = |target: &str, staging: Option<&str>| json!({"volume": "v", "want": "released", "existing": {"target_path": target, "staging_path": staging}});
    for (spec, words) in [
        (release(&at("data/v"), Some(&staging)), "under no --existing-root"),
        (release(&at("foreign"), Some(&staging)), "under no --existing-root"),
        (release(&at("foreign/link/v"), Some(&staging)), "symbolic link"),
        (release(&at("foreign/parent"), Some(&staging)), "has something in it"),
        (release(&one, None), "stages volumes"),
        (release(&at("foreign/typo"), Some(&at("foreign/slip"))), "there is nothing at"),
    ] {
        assert_has(&s.world.bus.apply_until(ON_A, &spec, "PathNotAllowed").await["message"], words);
    }

    // The other target keeps the volume staged and attached until it is released too.
    let first = s.world.bus.apply(ON_A, &release(&one, Some(&staging))).await;
    assert_has(&s.world.bus.reaches(ON_A, first, "StillMounted").await["message"], &two);
    s.world.bus.apply_until(ON_B, &json!({"volume": "v"}), "VolumeInUse").await;
    s.world.bus.delete_and_wait(ON_B).await;
    let second = s.world.bus.apply("claim.a.disk.two", &release(&format!("{two}/"), Some(&staging))).await;
    // So does a mount of a directory in it.
    s.world
        .bus
        .status_where(VOLUME, |status| status["result"]["holders"].to_string().contains("sub is still mounted"))
        .await;
    mounts::detach_all(at("foreign/sub").as_ref()).unwrap();
    s.world.bus.reaches("claim.a.disk.two", second, "ready").await;
    s.world.bus.reaches(ON_A, first, "ready").await;
    assert_eq!(s.plugin.take_calls(), "unpublish@a unpublish@a unstage@a detach@a");
    s.assert_clean();

    make(&calls).await;
    s.more_sweeps("a").await;
    assert_eq!(s.plugin.take_calls(), "");
}

#[tokio::test]
async fn a_stay_that_was_adopted_and_then_written_off_is_not_adopted_again() {
    let Some(mut s) = Storage::start().await else { return };
    let old = s.publish(ON_A, "v").await;
    s.controller.kill();
    s.world.empty_nats().await;
    s.controller.start();
    s.declare("v", "single-node-writer").await;
    s.world.bus.status_where(VOLUME, |status| status["result"]["attached"] == json!(["a"])).await;
    s.power_off("a");
    s.world.bus.apply_until(ON_A, &off(), "ready").await;
    s.world.bus.delete_and_wait(ON_A).await;
    s.publish(ON_B, "v").await;
    s.boot("a", "a").await;
    until("the clean-up", async || !old.exists()).await;
    s.more_sweeps("a").await;
    assert_eq!(s.world.bus.status(VOLUME).await.unwrap()["result"]["attached"], json!(["b"]));
}

#[tokio::test]
async fn two_holders_that_a_total_loss_let_in_both_say_so() {
    // A plugin that lists its attachments would have told of the first.
    let abilities = Abilities { attaches: false, ..Abilities::default() };
    let Some(mut s) = Storage::with(abilities, &["a", "b"], "200ms").await else { return };
    s.declare("v", "single-node-writer").await;
    s.publish(ON_A, "v").await;
    s.nodes["a"].to_nats.set(Fault::Cut);
    s.controller.kill();
    s.world.empty_nats().await;
    s.controller.start();
    s.declare("v", "single-node-writer").await;
    s.publish(ON_B, "v").await;
    s.nodes["a"].to_nats.set(Fault::None);
    assert_has(&s.world.bus.status_where(ON_B, |status| status["reason"] == "Conflict").await["message"], "on `a`");
    s.world.bus.apply_until(ON_A, &json!({"volume": "v"}), "Conflict").await;
    s.world.bus.delete_and_wait(ON_A).await;
    s.world.bus.status_where(ON_B, |status| status["state"] == "ready").await;
}

#[tokio::test]
async fn deleting_a_claim_takes_back_a_declaration_that_the_node_has_refuted() {
    let Some(s) = Storage::start().await else { return };
    s.publish(ON_A, "v").await;
    s.world.bus.apply_until(ON_A, &off(), "NodeIsUp").await;
    s.world.bus.delete_and_wait(ON_A).await;
    s.assert_clean();
}
