//! NATS goes back in time under the writer.

use super::*;

const LOST: [&str; 7] = ["changed", "deleted", "full", "made", "orphaned", "renamed", "revived"];

fn key(name: &str) -> String {
    format!("ingress.dc1.{name}")
}

/// It leaves no key in `Meta` for a third mark.
fn full(port: u16) -> Value {
    let mut spec = on_port(port);
    spec["entry"]["meta"] = Value::from_iter((0..62).map(|number| (format!("k{number}"), "v")));
    spec
}

/// Gives a copy of NATS that lacks the last message of each of [`LOST`].
async fn change_after_a_copy(world: &mut World) -> PathBuf {
    for name in ["changed", "deleted", "orphaned", "renamed", "revived", "same"] {
        world.bus.apply_until(&key(name), &on_port(1), "ready").await;
    }
    world.bus.apply_until(&key("full"), &full(1), "ready").await;
    world.bus.delete_and_wait(&key("revived")).await;
    let copy = world.copy_nats().await;
    for name in ["changed", "made", "revived"] {
        world.bus.apply_until(&key(name), &on_port(2), "ready").await;
    }
    world.bus.apply_until(&key("full"), &full(2), "ready").await;
    world.bus.apply_until(&key("renamed"), &named("new-name", on_port(2)), "ready").await;
    world.bus.delete_and_wait(&key("deleted")).await;
    let orphaned = world.bus.send(&key("orphaned"), &json!({"deleted": true, "orphan": true})).await;
    world.bus.reaches(&key("orphaned"), orphaned, "deleted").await;
    copy
}

async fn nothing_is_undone(world: &World, writer: &Service, writes_before: usize) {
    for name in LOST {
        world.bus.status_where(&key(name), |status| status["reason"] == "Rewound").await;
    }
    writer.passes(20).await;
    assert_eq!(writes(world), writes_before);
    assert_eq!(world.bus.status(&key("same")).await.unwrap()["state"], "ready");
}

async fn new_messages_are_acted_on(world: &World) {
    // Drift is still repaired where nothing was lost.
    world.consul.delete("config/ingress-gateway/same").await;
    until("the repair", async || port(&world.consul, "same").await == 1).await;
    for name in ["changed", "deleted"] {
        world.bus.apply_until(&key(name), &on_port(3), "ready").await;
        assert_eq!(port(&world.consul, name).await, 3);
    }
    let before = writes(world);
    world.bus.apply_until(&key("full"), &full(2), "ready").await;
    assert_eq!(writes(world), before);
    for name in ["made", "orphaned", "renamed", "revived"] {
        world.bus.delete_and_wait(&key(name)).await;
    }
}

#[tokio::test]
async fn under_a_running_writer_undoes_nothing() {
    let (mut world, mut writer) = start().await;
    let copy = change_after_a_copy(&mut world).await;
    let before = writes(&world);
    world.rewind_nats(&copy).await;
    nothing_is_undone(&world, &writer, before).await;
    restart(&world, &mut writer).await;
    nothing_is_undone(&world, &writer, before).await;
    new_messages_are_acted_on(&world).await;
    assert_eq!(world.consul.gateway_names().await, ["changed", "deleted", "full", "orphaned", "same"]);
}

#[tokio::test]
async fn under_a_stopped_writer_undoes_nothing() {
    let (mut world, mut writer) = start().await;
    let copy = change_after_a_copy(&mut world).await;
    writer.stop().await;
    let before = writes(&world);
    world.rewind_nats(&copy).await;
    for _ in 0..2 {
        restart(&world, &mut writer).await;
        nothing_is_undone(&world, &writer, before).await;
    }
    new_messages_are_acted_on(&world).await;
    assert_eq!(world.consul.gateway_names().await, ["changed", "deleted", "full", "orphaned", "same"]);
}

#[tokio::test]
async fn does_not_hide_messages_that_were_sent_before_the_writer_came_back() {
    let (mut world, mut writer) = start().await;
    let copy = change_after_a_copy(&mut world).await;
    writer.kill();
    world.rewind_nats(&copy).await;
    let mut sent = Vec::new();
    for name in ["changed", "full", "made"] {
        sent.push((name, world.bus.apply(&key(name), &on_port(3)).await, "ready"));
    }
    for name in ["renamed", "revived"] {
        sent.push((name, world.bus.delete(&key(name)).await, "deleted"));
    }
    restart(&world, &mut writer).await;
    for (name, generation, state) in sent {
        world.bus.reaches(&key(name), generation, state).await;
    }
    world.bus.status_where(&key("deleted"), |status| status["reason"] == "Rewound").await;
    assert_eq!(world.consul.gateway_names().await, ["changed", "full", "made", "orphaned", "same"]);
    assert_eq!(port(&world.consul, "changed").await, 3);
}

#[tokio::test]
async fn leaks_no_defaults_that_a_lost_message_made() {
    let (mut world, mut writer) = start().await;
    world.bus.apply_until(EDGE, &managing("http", &["a"]), "ready").await;
    let copy = world.copy_nats().await;
    world.bus.apply_until(EDGE, &managing("http", &["a", "b"]), "ready").await;
    writer.kill();
    world.rewind_nats(&copy).await;
    restart(&world, &mut writer).await;
    world.bus.status_where(EDGE, |status| status["reason"] == "Rewound").await;
    world.bus.delete_and_wait(EDGE).await;
    assert_consul_is_empty(&world).await;
}

#[tokio::test]
async fn to_a_tombstone_does_not_delete_what_was_made_since() {
    let (mut world, mut writer) = start().await;
    world.bus.apply_until(EDGE, &on_port(1), "ready").await;
    writer.stop().await;
    let tombstone = world.bus.delete(EDGE).await;
    let copy = world.copy_nats().await;
    writer.start();
    world.bus.reaches(EDGE, tombstone, "deleted").await;
    world.bus.apply_until(EDGE, &on_port(2), "ready").await;
    writer.stop().await;
    world.rewind_nats(&copy).await;
    writer.start();
    world.bus.reaches(EDGE, tombstone, "Rewound").await;
    assert_eq!(port(&world.consul, "edge").await, 2);
}

#[tokio::test]
async fn to_a_deletion_under_way_does_not_finish_it_before_the_next_spec() {
    let (mut world, mut writer) = start().await;
    world.bus.apply_until(EDGE, &on_port(1), "ready").await;
    world.to_consul.set(Fault::Cut);
    let tombstone = world.bus.delete(EDGE).await;
    world.bus.reaches(EDGE, tombstone, "ConsulUnreachable").await;
    let copy = world.copy_nats().await;
    world.to_consul.set(Fault::None);
    world.bus.reaches(EDGE, tombstone, "deleted").await;
    world.bus.apply_until(EDGE, &on_port(2), "ready").await;
    writer.stop().await;
    world.rewind_nats(&copy).await;
    let deletions = world.to_consul.count("DELETE /v1/");
    restart(&world, &mut writer).await;
    world.bus.reaches(EDGE, tombstone, "Rewound").await;
    world.bus.apply_until(EDGE, &on_port(3), "ready").await;
    assert_eq!((port(&world.consul, "edge").await, world.to_consul.count("DELETE /v1/")), (3.into(), deletions));
}
