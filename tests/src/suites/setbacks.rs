//! What is stored comes back older, or damaged.

use pillion_local::provision::Dependency;
use serde_json::Value;

use super::{converged, converged_on, kill, reach, restart, stays};
use crate::damage::{Damage, Record};
use crate::subjects::Form::{self, First, Second};
use crate::{Subject, World, eventually};

const STREAMS: [&str; 3] = ["PILLION_DESIRED", "KV_pillion_state", "KV_pillion_status"];

/// The world is still as `form` left it, and the status asks for a new message.
async fn is_kept<S: Subject>(world: &World, subject: &mut S, form: Option<Form>) -> Value {
    world.bus.status_where(S::KEY, |status| status["reason"] == "Rewound").await;
    subject.services()[0].more_passes_over(S::KEY).await;
    subject.check(world, form).await.unwrap();
    let status = world.bus.status(S::KEY).await.unwrap();
    assert_eq!([&status["state"], &status["reason"]], ["stalled", "Rewound"]);
    status
}

/// Under running services. The client goes by the generation alone.
pub async fn rewound_under<S: Subject>(nats: &Dependency) {
    let (mut world, mut subject, _) = converged_on::<S>(nats).await;
    let histories: [(&[Option<Form>], Option<Form>); 4] = [
        (&[Some(Second)], None),
        (&[Some(Second)], Some(First)),
        (&[Some(Second), Some(First), None], Some(First)),
        (&[None, Some(First), Some(Second)], Some(First)),
    ];
    for (lost, next) in histories {
        let (copy, old) = (world.copy_nats().await, world.bus.status(S::KEY).await.unwrap());
        for form in lost {
            reach(&world, &subject, *form).await;
        }
        world.rewind_nats(&copy).await;
        assert_eq!(is_kept(&world, &mut subject, lost[lost.len() - 1]).await["generation"], old["generation"]);
        reach(&world, &subject, next).await;
    }
    stays(&world, &mut subject, First).await;
}

/// The services are down from before the rewind until after the next message.
pub async fn rewound_without<S: Subject>() {
    let (mut world, mut subject, _) = converged::<S>().await;
    for (lost, next) in [(Some(Second), None), (Some(Second), Some(First)), (None, Some(Second))] {
        let copy = world.copy_nats().await;
        let used = reach(&world, &subject, lost).await["generation"].take();
        kill(&mut subject);
        world.rewind_nats(&copy).await;
        let sent = world.bus.post(S::KEY, next.map(S::spec).as_ref()).await;
        assert_eq!(used, sent.generation);
        restart(&world, &mut subject).await;
        world.bus.answers(S::KEY, &sent, if next.is_some() { "ready" } else { S::AFTER_DELETION }).await;
        subject.check(&world, next).await.unwrap();
    }
}

/// A power cut can take more of one stream than of another. The services are restarted too.
pub async fn streams_rewound_apart<S: Subject>() {
    let (mut world, mut subject, _) = converged::<S>().await;
    for stream in STREAMS {
        let copy = world.copy_nats().await;
        let newest = reach(&world, &subject, Some(Second)).await;
        kill(&mut subject);
        world.rewind_streams(&copy, &[stream]).await;
        restart(&world, &mut subject).await;
        if stream == STREAMS[0] {
            is_kept(&world, &mut subject, Some(Second)).await;
        } else {
            world.bus.reaches(S::KEY, newest["generation"].as_u64().unwrap(), "ready").await;
            stays(&world, &mut subject, Second).await;
        }
        reach(&world, &subject, Some(First)).await;
    }
}

pub async fn fast_clock<S: Subject>() {
    let mut world = World::new().await;
    world.cli(&["setup"], "").await.exits(0);
    for stream in STREAMS.into_iter().chain(["KV_pillion_leases"]) {
        let mut config = world.bus.stream(stream).await["config"].take();
        config["first_seq"] = (config["first_seq"].as_u64().unwrap() + 3_600_000_000).into();
        for (verb, body) in [("DELETE", String::new()), ("CREATE", config.to_string())] {
            let answer = world.bus.request(&format!("$JS.API.STREAM.{verb}.{stream}"), body.as_bytes()).await.unwrap();
            assert!(answer["error"].is_null(), "{answer}");
        }
    }
    let mut subject = S::start(&mut world).await;
    let before = reach(&world, &subject, Some(First)).await;
    world.empty_nats().await;
    let after = reach(&world, &subject, Some(Second)).await;
    assert!(after["generation"].as_u64() < before["generation"].as_u64());
    kill(&mut subject);
    restart(&world, &mut subject).await;
    reach(&world, &subject, Some(First)).await;
    reach(&world, &subject, None).await;
}

pub async fn damaged_records<S: Subject>() {
    let (world, mut subject, _) = converged::<S>().await;
    reach(&world, &subject, None).await;
    reach(&world, &subject, Some(First)).await;
    for (index, record) in Record::all(&world).await.into_iter().enumerate() {
        let damages = if record.key() == S::KEY { &Damage::ALL[..] } else { &Damage::ALL[index % 3..=index % 3] };
        for &damage in damages {
            println!("{record:?} is {damage:?}");
            let generation = world.bus.status(S::KEY).await.unwrap()["generation"].as_u64().unwrap();
            kill(&mut subject);
            record.spoil(&world, damage).await;
            restart(&world, &mut subject).await;
            eventually("the damage to be named", async || {
                let logs = String::from_iter(subject.services().iter().map(crate::Service::log));
                logs.lines()
                    .any(|line| line.contains("RecordDamaged") && line.contains(record.key()))
                    .then_some(())
                    .ok_or(logs)
            })
            .await;
            subject.services()[0].more_passes_over(S::KEY).await;
            world.bus.reaches(S::KEY, generation, "ready").await;
            subject.check(&world, Some(First)).await.unwrap();
            reach(&world, &subject, None).await;
            reach(&world, &subject, Some(First)).await;
        }
    }

    // With the resource's own record damaged, a tombstone still finds what there is to remove.
    kill(&mut subject);
    let own = Record::all(&world).await.into_iter().find(|record| record.key() == S::KEY).unwrap();
    own.spoil(&world, Damage::BitFlipped).await;
    let sent = world.bus.post(S::KEY, None).await;
    restart(&world, &mut subject).await;
    world.bus.answers(S::KEY, &sent, S::AFTER_DELETION).await;
    subject.check(&world, None).await.unwrap();
}
