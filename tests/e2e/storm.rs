//! Seeded claims and releases on three nodes, under kills, lost replies and partitions. The fake
//! plugin judges, from its own log. `PILLION_STORM_CYCLES` and `PILLION_STORM_SEED` set the size and the first seed.

use std::cell::Cell;
use std::time::Duration;

use fastrand::Rng;
use pillion_tests::fake_csi::{Abilities, FakeCsi, Gate, Twist};
use pillion_tests::{Client, Fault, Storage, path_in, setting, until};
use serde_json::json;
use tonic::Code;

const NODES: [&str; 3] = ["a", "b", "c"];
const VOLUMES: [(&str, &str); 3] =
    [("one", "single-node-writer"), ("two", "single-node-multi-writer"), ("three", "multi-node-single-writer")];
/// Twice as many as there are volumes, so that they contend.
const USERS: u64 = 6;
const CYCLES_A_SEED: u64 = 48;

fn spoil_calls(plugin: &FakeCsi, mut rng: Rng) {
    plugin.set_fate(move |_| {
        let mut gate = || {
            let (gate, delay) = (Gate::new(), Duration::from_millis(rng.u64(..300)));
            let opener = gate.clone();
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                opener.cancel();
            });
            gate
        };
        let twists = [
            Twist::Late(gate()),
            Twist::Slow(gate()),
            Twist::Answer(Code::Internal),
            Twist::ActThenAnswer(Code::Unavailable),
            Twist::ActThenAnswer(Code::Internal),
        ];
        twists.into_iter().nth(rng.usize(..32))
    });
}

async fn cycle(bus: &Client, user: u64, rng: &mut Rng) {
    let (key, (volume, _)) = (format!("claim.{}.disk.u{user}", NODES[rng.usize(..3)]), VOLUMES[user as usize % 3]);
    let generation = bus.apply(&key, &json!({"volume": volume})).await;
    if rng.u8(..4) == 0 {
        // A change of mind, at whatever step the claim has come to.
        tokio::time::sleep(Duration::from_millis(rng.u64(..40))).await;
    } else {
        let path = path_in(&bus.reaches(&key, generation, "ready").await);
        assert!(pillion_sys::mounts::under(&path).unwrap().contains(&path), "{key} is ready, and not mounted");
    }
    bus.delete_and_wait(&key).await;
}

async fn strike(s: &mut Storage, rng: &mut Rng) {
    let (node, outage) = (NODES[rng.usize(..3)], tokio::time::sleep(Duration::from_millis(rng.u64(50..400))));
    match rng.u8(..6) {
        0 => {
            s.controller.kill();
            // What it had sent must have arrived, or its lease could land after the removal and cost 15 s.
            outage.await;
            s.world.bus.expire_leases().await;
            s.controller.start();
        }
        1 => {
            s.node(node).service.kill();
            outage.await;
            s.node(node).service.start();
        }
        2 => {
            s.node(node).socket = None;
            outage.await;
            s.start_plugin(node, node);
        }
        kind => {
            let proxy = if rng.u8(..3) == 0 { &s.world.to_nats } else { &s.nodes[node].to_nats };
            proxy.set([Fault::Cut, Fault::DropReplies, Fault::LoseReplyTo("PUB ")][usize::from(kind) - 3]);
            outage.await;
            // Bytes that vanish from a stream that goes on are not a fault that TCP has.
            proxy.set(Fault::Cut);
            until("the connections to close", async || proxy.connections() == 0).await;
            proxy.set(Fault::None);
        }
    }
}

/// Returns the number of faults, those in calls aside.
async fn storm(seed: u64) -> Option<u64> {
    let mut s = Storage::with(Abilities::default(), &NODES, "1s").await?;
    let (mut rng, bus, is_over) = (Rng::with_seed(seed), s.world.bus.clone(), Cell::new(false));
    for (volume, mode) in VOLUMES {
        s.declare(volume, mode).await;
    }
    spoil_calls(&s.plugin, rng.fork());
    let users = (0..USERS).map(|user| {
        let (mut rng, bus) = (rng.fork(), &bus);
        async move {
            for _ in 0..CYCLES_A_SEED / USERS {
                cycle(bus, user, &mut rng).await;
            }
        }
    });
    let users = futures::future::join_all(users);
    let mut faults = 0;
    let weather = async {
        while !is_over.get() {
            strike(&mut s, &mut rng).await;
            faults += 1;
            tokio::time::sleep(Duration::from_millis(rng.u64(200..900))).await;
        }
    };
    futures::join!(weather, async {
        users.await;
        is_over.set(true);
    });
    for (volume, _) in VOLUMES {
        bus.delete_and_wait(&format!("volume.disk.{volume}")).await;
    }
    // A node that was killed before it heard that all was over may be told once more to unmount.
    s.plugin.set_fate(|_| None);
    until("the last calls", async || s.plugin.state().is_empty()).await;
    s.assert_clean();
    Some(faults)
}

#[tokio::test]
async fn no_claim_gets_stuck_no_mount_leaks_and_there_are_never_two_writers() {
    let (first, seeds) =
        (setting("PILLION_STORM_SEED", 1), setting("PILLION_STORM_CYCLES", 96).div_ceil(CYCLES_A_SEED));
    for seed in first..first + seeds {
        println!("seed {seed}");
        let Some(faults) = storm(seed).await else { return };
        println!("{CYCLES_A_SEED} cycles, {faults} kills and partitions");
    }
}
