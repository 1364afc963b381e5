//! Two installations of pillion on one Consul.

use super::*;

#[tokio::test]
async fn of_one_name_do_not_overwrite_each_other_without_adopt() {
    let ((first, mut first_writer), second) = (start().await, World::new().await);
    let second_writer = writer(&second).with("CONSUL_HTTP_ADDR", first.consul.address).up().await;
    let generation = first.bus.apply_until(EDGE, &on_port(1), "ready").await["generation"].as_u64().unwrap();
    assert_has(&second.bus.apply_until(EDGE, &on_port(2), "NotOwned").await["message"], "another installation");
    second.bus.delete_and_wait(EDGE).await;
    assert_eq!((port(&first.consul, "edge").await, writes(&first)), (json!(1), 1));

    let mut adopting = on_port(2);
    adopting["adopt"] = true.into();
    second.bus.apply_until(EDGE, &adopting, "ready").await;
    first.bus.reaches(EDGE, generation, "NotOwned").await;
    first_writer.more_passes().await;
    assert_eq!((port(&first.consul, "edge").await, writes(&first)), (json!(2), 1));

    // Neither takes the other's entries for ones that NATS has lost.
    second.bus.apply_until(OTHER, &on_port(3), "ready").await;
    restart(&first, &mut first_writer).await;
    first_writer.more_passes().await;
    assert!(first.bus.status(OTHER).await.is_err() && !second_writer.log().contains("Rewound"));
}

#[tokio::test]
async fn a_restore_into_an_empty_nats_needs_adopt_only_for_other_content() {
    let (mut world, mut writer) = start().await;
    for key in [EDGE, OTHER] {
        world.bus.apply_until(key, &on_port(1), "ready").await;
    }
    writer.kill();
    world.empty_nats().await;
    writer.start();
    world.bus.apply_until(EDGE, &on_port(1), "ready").await;
    world.bus.apply_until(OTHER, &on_port(2), "NotOwned").await;
    assert_eq!(writes(&world), 2);
    restart(&world, &mut writer).await;
    world.bus.apply_until(EDGE, &on_port(2), "ready").await;
}

#[tokio::test]
async fn entries_of_the_first_release_stay_with_the_one_that_has_their_record() {
    let (first, mut first_writer) = start().await;
    first_writer.stop().await;
    let mut generations = Vec::new();
    for name in ["edge", "other"] {
        generations.push(as_the_first_release(&first, name, &on_port(80), &[name], stored(name, "tcp", "db")).await);
    }
    first_writer.start();
    for (key, generation) in [EDGE, OTHER].into_iter().zip(generations) {
        first.bus.reaches(key, generation, "ready").await;
    }
    first_writer.more_passes().await;
    assert_eq!(writes(&first), 0);

    let second = World::new().await;
    let _second_writer = writer(&second).with("CONSUL_HTTP_ADDR", first.consul.address).up().await;
    second.bus.apply_until(EDGE, &on_port(2), "NotOwned").await;
    second.bus.delete_and_wait(EDGE).await;
    first.bus.apply_until(EDGE, &on_port(1), "ready").await;

    // The status still shows that the entry is this installation's.
    first_writer.stop().await;
    for row in ["other", "=undo.other", "=undo.edge"] {
        put_row(&first, &format!("entry.dc1.{row}"), b"\x82\xa6form").await;
    }
    let generation = first.bus.apply(OTHER, &on_port(1)).await;
    first_writer.start();
    first.bus.reaches(OTHER, generation, "ready").await;
    first.bus.delete_and_wait(EDGE).await;
    assert_eq!(
        (first.consul.gateway_names().await, port(&first.consul, "other").await),
        (vec!["other".into()], json!(1))
    );
}
