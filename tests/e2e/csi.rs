use pillion_tests::subjects::{Csi, CsiNode, Form};
use pillion_tests::suites::converged;
use pillion_tests::{Fault, Subject, World, assert_has, skip_unless, until};
use serde_json::{Value, json};

pillion_tests::fault_suites!(Csi);

const KEY: &str = Csi::KEY;
const ON_N2: &str = "claim.n2.dir.app";

fn claim() -> Value {
    Csi::spec(Form::First)
}

fn uses_mounts(csi: &Csi) -> bool {
    csi.node.plugin.log().contains("as bind mounts")
}

#[tokio::test]
async fn a_second_node_waits_naming_the_first_and_then_gets_the_same_data() {
    let (world, mut csi, first) = converged::<Csi>().await;
    let n2 = CsiNode::start(&world, "n2").await;
    let _node = n2.service(&world).up().await;
    std::fs::write(format!("{}/note", first["result"]["path"].as_str().unwrap()), "from n1").unwrap();
    let waiting = world.bus.apply(ON_N2, &claim()).await;
    assert_has(&world.bus.reaches(ON_N2, waiting, "VolumeInUse").await["message"], "`dir.app` on `n1`");

    // With its node down, the release waits. Nothing is detached, however many passes go by.
    csi.services[1].kill();
    let deleting = world.bus.delete(KEY).await;
    world.bus.reaches(KEY, deleting, "NodeUnreachable").await;
    csi.services[0].more_passes().await;
    assert_eq!((csi.node.effects().len(), n2.calls().len()), (3, 0));

    csi.services[1].start();
    let second = world.bus.reaches(ON_N2, waiting, "ready").await;
    assert_eq!(
        std::fs::read_to_string(format!("{}/note", second["result"]["path"].as_str().unwrap())).unwrap(),
        "from n1"
    );
    world
        .bus
        .status_where(Csi::VOLUME, |status| {
            status["result"]["claims"] == json!(["n2.dir.app"]) && status["result"]["attached"] == json!(["n2"])
        })
        .await;
}

#[tokio::test]
async fn a_claim_for_a_node_that_does_not_answer_takes_no_hold() {
    let mut world = World::new().await;
    let _csi = Csi::start(&mut world).await;
    let n2 = CsiNode::start(&world, "n2").await;
    let node = n2.service(&world).up().await;
    world.bus.apply_until(ON_N2, &Csi::spec(Form::Second), "ready").await;
    drop(node);
    world.bus.apply_until(ON_N2, &claim(), "NodeUnreachable").await;
    world.bus.apply_until(KEY, &claim(), "ready").await;
    world.bus.delete_and_wait(ON_N2).await;
}

#[tokio::test]
async fn a_claim_for_a_node_that_never_was_holds_others_up_until_the_command_in_the_hint_is_run() {
    let mut world = World::new().await;
    let _csi = Csi::start(&mut world).await;
    world.bus.apply_until(ON_N2, &claim(), "NodeUnreachable").await;
    let waiting = world.bus.apply_until(KEY, &claim(), "NodeUnreachable").await;
    let deleting = world.bus.delete(ON_N2).await;
    world.bus.reaches(ON_N2, deleting, "NodeUnreachable").await;

    let command = waiting["hint"].as_str().unwrap().split('`').find_map(|part| part.strip_prefix("pillion ")).unwrap();
    world.cli(&Vec::from_iter(command.split(' ').chain(["--yes"])), "").await.exits(0);
    world.bus.status_where(KEY, |status| status["state"] == "ready").await;
    world.bus.status_where(ON_N2, |status| status["state"] == "deleted").await;
}

#[tokio::test]
async fn a_busy_mount_is_retried_until_it_is_free_and_never_detached() {
    let (world, csi, status) = converged::<Csi>().await;
    if skip_unless(uses_mounts(&csi), "root, for bind mounts") {
        return;
    }
    let in_use = std::fs::File::open(format!("{}/precious", status["result"]["path"].as_str().unwrap())).unwrap();
    let generation = world.bus.delete(KEY).await;
    world.bus.reaches(KEY, generation, "StillMounted").await;
    until("retries", async || csi.node.calls().iter().filter(|call| call["call"] == "unpublish").count() >= 3).await;
    assert_eq!(csi.node.effects(), ["attach", "stage", "publish"]);

    drop(in_use);
    world.bus.reaches(KEY, generation, "deleted").await;
    assert_eq!(pillion_sys::mounts::under(world.directory()).unwrap().len(), 0);
}

#[tokio::test]
async fn a_read_only_claim_cannot_write() {
    let mut world = World::new().await;
    let csi = Csi::start(&mut world).await;
    if skip_unless(uses_mounts(&csi), "root, for bind mounts") {
        return;
    }
    let status = world.bus.apply_until(KEY, &json!({"volume": "db", "read_only": true}), "ready").await;
    let written = std::fs::write(format!("{}/precious", status["result"]["path"].as_str().unwrap()), "");
    assert_eq!(written.unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
}

#[tokio::test]
async fn a_release_waits_for_a_plugin_that_is_down_and_survives_a_lost_reply() {
    let (world, mut csi, _) = converged::<Csi>().await;
    csi.node.plugin.kill();
    let generation = world.bus.delete(KEY).await;
    world.bus.reaches(KEY, generation, "PluginUnreachable").await;
    csi.check(&world, Some(Form::First)).await.unwrap();

    csi.node.to_plugin.set(Fault::DropReplies);
    csi.node.plugin.start();
    until("an unpublish that nobody hears of", async || csi.node.effects().len() == 4).await;
    csi.node.to_plugin.set(Fault::Cut);
    let calls = csi.node.calls().len();
    csi.services[0].more_passes().await;
    csi.node.to_plugin.set(Fault::None);
    world.bus.reaches(KEY, generation, "deleted").await;
    assert_eq!(csi.node.calls()[calls]["call"], "unpublish");
    csi.check(&world, None).await.unwrap();
}

#[tokio::test]
async fn teardown_runs_from_the_record_when_claim_and_volume_are_deleted_together() {
    let (world, mut csi, _) = converged::<Csi>().await;
    csi.services[0].stop().await;
    let (volume, claim) = (world.bus.delete(Csi::VOLUME).await, world.bus.delete(KEY).await);
    csi.services[0].start();
    world.bus.reaches(Csi::VOLUME, volume, "deleted").await;
    csi.check(&world, None).await.unwrap();
    world.bus.reaches(KEY, claim, "deleted").await;
}

#[tokio::test]
async fn what_a_held_claim_points_at_cannot_change() {
    let (world, csi, _) = converged::<Csi>().await;
    let other = json!({"external_id": "vol-2", "access_mode": "single-node-writer"});
    for (key, message) in [
        (KEY, json!({"spec": {"volume": "other"}})),
        (KEY, json!({"spec": {"volume": "db", "read_only": true}})),
        (KEY, json!({"deleted": true, "orphan": true})),
        (Csi::VOLUME, json!({"spec": other})),
    ] {
        let status = world.bus.reaches(key, world.bus.send(key, &message).await, "rejected").await;
        assert_has(&status["message"], "cannot");
    }
    world.bus.apply_until("volume.dir.twin", &Csi::volume(), "Conflict").await;
    world.bus.apply_until("claim.n1.dir.twin", &json!({"volume": "twin"}), "VolumeUnknown").await;
    world.bus.reaches(Csi::VOLUME, world.bus.delete(Csi::VOLUME).await, "VolumeInUse").await;
    csi.check(&world, Some(Form::First)).await.unwrap();
}

#[tokio::test]
async fn a_volume_orphaned_while_a_claim_takes_its_hold_keeps_its_id() {
    let mut world = World::new().await;
    let csi = Csi::start(&mut world).await;
    world.to_nats.set(Fault::Hold("staging_path"));
    world.bus.apply(KEY, &claim()).await;
    until("the node's answer", async || world.to_nats.strikes() > 0).await;
    let orphaned = world.bus.send(Csi::VOLUME, &json!({"deleted": true, "orphan": true})).await;
    world.bus.reaches(Csi::VOLUME, orphaned, "reconciling").await;
    world.to_nats.set(Fault::None);
    world.bus.reaches(Csi::VOLUME, orphaned, "VolumeInUse").await;
    world.bus.apply_until("volume.dir.twin", &Csi::volume(), "Conflict").await;

    world.bus.delete_and_wait(KEY).await;
    world.bus.reaches(Csi::VOLUME, orphaned, "deleted").await;
    csi.check(&world, None).await.unwrap();
}

#[tokio::test]
async fn a_claim_that_the_plugin_refuses_stalls_and_can_be_deleted() {
    let mut world = World::new().await;
    let _csi = Csi::start(&mut world).await;
    let volume = json!({"external_id": "../escape", "access_mode": "single-node-writer"});
    assert_has(&world.bus.apply_until(Csi::VOLUME, &volume, "stalled").await["message"], "an id must be");
    let status = world.bus.apply_until(KEY, &claim(), "PluginError").await;
    assert_eq!(status["state"], "stalled");
    assert_has(&status["message"], "ControllerPublishVolume: InvalidArgument");
    world.bus.delete_and_wait(KEY).await;
}

#[tokio::test]
async fn a_volumes_secret_reaches_the_plugin_and_not_the_bus() {
    let mut world = World::new().await;
    let csi = Csi::start(&mut world).await;
    let mut volume = Csi::volume();
    volume["secret"] = "misspelt".into();
    world.bus.apply_until(Csi::VOLUME, &volume, "ready").await;
    let generation = world.bus.apply(KEY, &claim()).await;
    world.bus.reaches(KEY, generation, "SecretMissing").await;

    std::fs::write(world.path("secrets/disk"), r#"{"key": "open-sesame"}"#).unwrap();
    volume["secret"] = "disk".into();
    world.bus.apply(Csi::VOLUME, &volume).await;
    world.bus.reaches(KEY, generation, "ready").await;
    // It goes with the attach, the stage and the publish, and with any check of the volume before them.
    assert_eq!((csi.node.to_plugin.count("open-sesame").min(3), world.to_nats.count("open-sesame")), (3, 0));
    assert!(!format!("{:?}", world.logs()).contains("open-sesame"));
}
