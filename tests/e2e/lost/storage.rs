//! A node's own disk, damaged or full.

use pillion_tests::damage::Damage;
use pillion_tests::subjects::{Bootstrap, Form};
use pillion_tests::suites::converged;
use pillion_tests::{Subject, World, eventually, skip_unless};
use rustix::mount::{MountFlags, mount};

#[tokio::test]
async fn a_flipped_bit_in_a_port_is_never_registered() {
    let (world, mut bootstrap, status) = converged::<Bootstrap>().await;
    bootstrap.services()[0].stop().await;
    Damage::BitFlipped.strike(&world.path("state/bootstrap/records").join(Bootstrap::KEY), 8080_u16.to_be_bytes());

    bootstrap.services()[0].start();
    bootstrap.services()[0].more_passes().await;
    world.bus.reaches(Bootstrap::KEY, status["generation"].as_u64().unwrap(), "ready").await;
    assert_eq!(world.consul.get("agent/service/web").await["Port"], 8080);
    assert_eq!(bootstrap.services()[0].metric("pillion_damaged_records_total").await, 1.0);
}

#[tokio::test]
async fn with_a_full_disk_and_a_change_waiting_the_spec_in_force_is_still_repaired() {
    if skip_unless(rustix::process::geteuid().is_root(), "root, for a small disk") {
        return;
    }
    let mut world = World::new().await;
    let (state, filler) = (world.path("state"), world.path("state/filler"));
    std::fs::create_dir(&state).unwrap();
    mount("tmpfs", &state, "tmpfs", MountFlags::empty(), c"size=256k").unwrap();
    let bootstrap = Bootstrap::start(&mut world).await;
    world.bus.apply_until(Bootstrap::KEY, &Bootstrap::spec(Form::First), "ready").await;

    std::fs::write(&filler, vec![0; 1 << 20]).unwrap_err();
    let waiting = world.bus.apply(Bootstrap::KEY, &Bootstrap::spec(Form::Second)).await;
    world.bus.reaches(Bootstrap::KEY, waiting, "StateUnavailable").await;
    bootstrap.drift(&world).await;
    eventually("the repair", async || bootstrap.check(&world, Some(Form::First)).await).await;

    std::fs::remove_file(filler).unwrap();
    world.bus.reaches(Bootstrap::KEY, waiting, "ready").await;
    bootstrap.check(&world, Some(Form::Second)).await.unwrap();
}
