//! Cluster services under the lease.

use pillion_local::Signal;
use pillion_tests::subjects::{Form, Ingress};
use pillion_tests::suites::converged;
use pillion_tests::{Fault, Service, Subject, World, until};

const KEY: &str = Ingress::KEY;

/// Straight to NATS, so that the first replica can be cut off alone.
async fn second_replica(world: &World) -> Service {
    world.service("second", &["ingress"]).with("NATS_URL", world.nats.url()).up().await
}

async fn is_active(service: &Service) -> bool {
    service.metric("pillion_active").await == 1.0
}

#[tokio::test]
async fn sigterm_hands_the_lease_over_and_the_successor_writes_nothing() {
    let (world, mut first, _) = converged::<Ingress>().await;
    let second = second_replica(&world).await;
    assert!(!is_active(&second).await);
    // From now on a lease would outlast the test, so only a handover can end this one.
    let mut config = world.bus.stream("KV_pillion_leases").await["config"].take();
    config["max_age"] = 3_600_000_000_000_u64.into();
    let updated =
        world.bus.request("$JS.API.STREAM.UPDATE.KV_pillion_leases", config.to_string().as_bytes()).await.unwrap();
    assert_eq!(updated["config"]["max_age"], config["max_age"]);

    let before = (first.changes(&world), world.bus.write_marks().await);
    first.services()[0].stop().await;
    second.more_passes().await;
    assert_eq!((first.changes(&world), world.bus.write_marks().await), before);
    world.bus.apply_until(KEY, &Ingress::spec(Form::Second), "ready").await;
}

#[tokio::test]
async fn a_frozen_replica_loses_the_lease_and_changes_nothing_when_it_thaws() {
    let (world, mut first, _) = converged::<Ingress>().await;
    let _second = second_replica(&world).await;
    first.services()[0].signal(Signal::STOP);
    let status = world.bus.apply_until(KEY, &Ingress::spec(Form::Second), "ready").await;

    let changes = first.changes(&world);
    first.services()[0].signal(Signal::CONT);
    until("it to stand by", async || first.services()[0].log().contains("standing by")).await;
    assert_eq!((first.changes(&world), world.bus.status(KEY).await.unwrap()), (changes, status));
    first.check(&world, Some(Form::Second)).await.unwrap();
}

#[tokio::test]
async fn a_killed_service_takes_up_its_work_again_with_no_help() {
    let (world, mut ingress, _) = converged::<Ingress>().await;
    ingress.services()[0].start();
    world.bus.apply_until(KEY, &Ingress::spec(Form::Second), "ready").await;
    ingress.check(&world, Some(Form::Second)).await.unwrap();
}

#[tokio::test]
async fn after_a_loss_of_nats_a_standby_leaves_the_lease_to_the_replica_that_has_the_records() {
    let (mut world, mut first, status) = converged::<Ingress>().await;
    let second = second_replica(&world).await;
    world.to_nats.set(Fault::Cut);
    world.empty_nats().await;
    until("the standby to be back first", async || second.log().matches("standing by").count() == 2).await;
    world.to_nats.set(Fault::None);
    world.bus.status_where(KEY, |back| *back == status).await;
    until("the first to serve", async || is_active(&first.services()[0]).await).await;
    assert!(!second.log().contains("serving"));
}

#[tokio::test]
async fn a_new_replica_that_wins_an_emptied_nats_is_given_the_records() {
    let (mut world, first, status) = converged::<Ingress>().await;
    world.to_nats.set(Fault::Cut);
    world.empty_nats().await;
    let second = second_replica(&world).await;
    assert!(is_active(&second).await);
    world.to_nats.set(Fault::None);
    world.bus.status_where(KEY, |back| *back == status).await;

    second.more_passes().await;
    first.drift(&world).await;
    until("the repair", async || second.log().contains("write the entry `web`")).await;
}

#[tokio::test]
async fn a_frozen_replica_that_thaws_with_a_write_in_hand_does_not_undo_the_newest_spec() {
    let (world, mut first, _) = converged::<Ingress>().await;
    let second = world.service("second", &["ingress"]).with("NATS_URL", world.nats.url());
    let _second = second.with("CONSUL_HTTP_ADDR", world.consul.address).up().await;
    let on = |port: u16| serde_json::json!({"entry": {"name": "web", "listeners": [{"port": port, "services": [{"name": "web"}]}]}});
    world.to_consul.set(Fault::Hold("PUT /v1/config"));
    world.bus.apply(KEY, &on(1)).await;
    until("the write", async || world.to_consul.strikes() > 0).await;
    first.services()[0].signal(Signal::STOP);
    let status = world.bus.apply_until(KEY, &on(2), "ready").await;

    world.to_consul.set(Fault::None);
    first.services()[0].signal(Signal::CONT);
    until("the old write", async || first.changes(&world) == 2).await;
    until("it to stand by", async || first.services()[0].log().contains("standing by")).await;
    let entry = world.consul.get("config/ingress-gateway/web").await;
    assert_eq!(
        (&entry["ModifyIndex"], entry["Listeners"][0]["Port"].as_u64()),
        (&status["result"]["modify_index"], Some(2))
    );
}
