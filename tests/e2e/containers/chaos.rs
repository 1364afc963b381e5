//! The fault suite. `PILLION_CHAOS_FAULTS` and `PILLION_CHAOS_SEED` set its size and its seed.
//!
//! The seed fixes the faults and their lengths. What they meet depends on timing too.

use std::cell::Cell;
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use futures::future::join_all;
use futures::{StreamExt, stream};
use pillion_schemas::Timestamp;
use pillion_tests::setting;
use serde_json::Value;

use super::faults::{SHORT_RUN, Striker, deck};
use super::publisher::{Losses, Resource, resources};
use super::rig::Rig;
use super::{judge, observer};
use crate::workloads::images;

const ROUND: usize = 16;
const AT_ONCE: usize = 4;
/// A lease, the longest pause between two tries and a resync, with room for a busy machine.
const PATIENCE: Duration = Duration::from_secs(150);

async fn converge(rig: &Rig, resources: &[Resource], losses: &Losses) -> Duration {
    let began = Instant::now();
    loop {
        let check = async |resource: &Resource| {
            observer::has_converged(rig, resource, losses).await.map_err(|why| format!("{}: {why}", resource.key))
        };
        let checks = join_all(resources.iter().map(check)).await;
        let problems: Vec<_> = checks.into_iter().chain([observer::has_no_leak(rig)]).filter_map(Result::err).collect();
        if problems.is_empty() {
            return began.elapsed();
        }
        assert!(began.elapsed() < PATIENCE, "no convergence:\n{}", problems.join("\n"));
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

#[tokio::test]
#[ignore = "it needs root, Docker and the images: just chaos"]
async fn the_world_follows_the_specs_through_every_fault() {
    let (count, seed) = (setting("PILLION_CHAOS_FAULTS", SHORT_RUN as u64) as usize, setting("PILLION_CHAOS_SEED", 1));
    images::build(images::TOOLS).await;
    let (rig, resources, mut rng) = (Rig::start(true).await, resources(), Rng::with_seed(seed));
    let faults: Vec<_> = std::iter::repeat_with(|| deck(&mut rng)).flatten().take(count).collect();
    let (striker, is_busy, looks) = (Striker::new(&rig, &resources), Cell::new(false), Cell::new(0));
    let (mut rewound, mut damaged) = (0, 0);
    let hold = async |resource| {
        if observer::hold_to_its_word(&rig, resource).await {
            looks.update(|count| count + 1);
        }
    };

    let mut statuses = rig.bus.0.subscribe("pillion.status.>").await.unwrap();
    let listener = async {
        while let Some(message) = statuses.next().await {
            let key = message.subject.trim_start_matches("pillion.status.");
            if let Some(resource) = resources.iter().find(|resource| resource.key == key) {
                let status: Value = serde_json::from_slice(&message.payload).unwrap();
                rewound += usize::from(status["reason"] == "Rewound");
                observer::hear(resource, &status);
                hold(resource).await;
            }
        }
    };
    let patrol = async {
        for resource in resources.iter().cycle() {
            hold(resource).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let publishers = resources.iter().map(|one| one.keep_changing(&rig.bus, rng.fork(), &is_busy, &striker.losses));
    let rounds = async {
        let mut waits = Vec::new();
        converge(&rig, &resources, &striker.losses).await;
        for round in faults.chunks(ROUND) {
            is_busy.set(true);
            let strike = async |&(fault, lasting)| {
                println!("{} {fault:?} for {lasting:.1?}", Timestamp::from(SystemTime::now()));
                striker.strike(fault, lasting).await;
            };
            stream::iter(round).for_each_concurrent(AT_ONCE, strike).await;
            is_busy.set(false);
            waits.push(converge(&rig, &resources, &striker.losses).await);
            striker.losses.may_need_adoption.set(false);
            println!("round {} converged in {:.1?}", waits.len(), waits[waits.len() - 1]);
        }
        waits
    };
    let mut waits = tokio::select! {
        waits = rounds => waits,
        _ = async { futures::join!(listener, patrol, join_all(publishers)) } => unreachable!("they never end"),
    };

    let calls = observer::calls(&rig).await;
    let mounts = calls.iter().filter(|call| call.name == "publish").count();
    judge::one_writer(calls).unwrap();
    for service in rig.containers.keys() {
        // Docker counts only the restarts that nobody asked for, and forgets them at one that somebody did.
        let (log, container) = (rig.log(service).await, rig.inspect(service).await);
        assert!(container["RestartCount"] == 0 && !log.contains("panicked"), "{service} ended by itself");
        // Until `pillion setup` is through, each service tries to make every stream, also those that it never uses,
        // and first asks for the account's limits.
        let making = [
            "$JS.API.INFO",
            "STREAM.CREATE",
            "INFO.KV_pillion_state",
            "INFO.KV_pillion_leases",
            "INFO.KV_pillion_history",
        ];
        let denial =
            log.lines().find(|line| line.contains("Violation") && !making.iter().any(|call| line.contains(call)));
        assert_eq!(denial, None, "{service}");
        damaged += log.matches("RecordDamaged: the record").count();
    }
    let messages: usize = resources.iter().map(|resource| resource.history.borrow().is_spec.len()).sum();
    assert!(mounts > 0 && looks.get() > messages / 2);
    assert!(count < SHORT_RUN || (rewound > 0 && damaged > 0), "the services have met no rewind, or no damage");
    waits.sort();
    println!("seed {seed}: {count} faults, {messages} messages, {mounts} mounts, {} looks at the world", looks.get());
    println!("{rewound} statuses said Rewound, and damaged records were named {damaged} times");
    println!("convergence: median {:.1?}, longest {:.1?}", waits[waits.len() / 2], waits[waits.len() - 1]);
}
