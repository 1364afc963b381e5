//! The faults that every service must come through.

mod setbacks;

use std::time::Duration;

use pillion_local::provision::{self, Dependency};
use serde_json::{Value, json};

pub use setbacks::{damaged_records, fast_clock, rewound_under, rewound_without, streams_rewound_apart};

use crate::subjects::Form::{self, First, Second};
use crate::{Fault, Subject, World, assert_has, eventually, failpoints, until};

/// Declares every suite as a test of `$subject`.
#[macro_export]
macro_rules! fault_suites {
    ($subject:ty) => {
        $crate::fault_suites! { @each $subject:
            one_message_sent_100_times_makes_one_change = repeats();
            a_kill_at_any_step_is_made_good = kills(false);
            a_kill_at_any_step_leaves_nothing_that_a_deletion_misses = kills(true);
            a_restart_of_nats_2_10_changes_nothing = nats_restart(&$crate::suites::OLDEST);
            a_restart_of_the_newest_nats_changes_nothing = nats_restart(&$crate::suites::NEWEST);
            an_emptied_nats_2_10_is_filled_again = nats_emptied(&$crate::suites::OLDEST);
            an_emptied_newest_nats_is_filled_again = nats_emptied(&$crate::suites::NEWEST);
            a_rewind_of_nats_2_10_undoes_nothing = rewound_under(&$crate::suites::OLDEST);
            a_rewind_of_the_newest_nats_undoes_nothing = rewound_under(&$crate::suites::NEWEST);
            a_message_that_reuses_a_sequence_is_acted_on_after_a_restart = rewound_without();
            a_rewind_of_one_stream_alone_undoes_nothing = streams_rewound_apart();
            streams_that_were_made_under_a_fast_clock_can_be_lost = fast_clock();
            each_damaged_record_is_named_and_heals = damaged_records();
            bad_messages_are_rejected_and_the_last_good_spec_stays = bad_messages();
            lost_and_late_replies_are_made_good = lost_replies();
            the_printed_permissions_are_enough_to_change_and_roll_back = least_permissions();
        }
    };
    (@each $subject:ty: $($name:ident = $suite:ident($($argument:expr)?);)*) => {$(
        #[tokio::test]
        async fn $name() {
            $crate::suites::$suite::<$subject>($($argument)?).await;
        }
    )*};
}

pub const OLDEST: Dependency = provision::NATS_OLDEST;
pub const NEWEST: Dependency = provision::NATS_NEWEST;

/// Starts the subject, and brings its first form to `ready`.
pub async fn converged<S: Subject>() -> (World, S, Value) {
    converged_on(&crate::usual_nats()).await
}

pub async fn converged_on<S: Subject>(nats: &Dependency) -> (World, S, Value) {
    let mut world = World::on(nats).await;
    let subject = S::start(&mut world).await;
    let status = reach(&world, &subject, Some(First)).await;
    (world, subject, status)
}

async fn send<S: Subject>(world: &World, form: Option<Form>) -> u64 {
    match form {
        Some(form) => world.bus.apply(S::KEY, &S::spec(form)).await,
        None => world.bus.delete(S::KEY).await,
    }
}

/// The world must be right as soon as the status says so.
async fn arrive<S: Subject>(world: &World, subject: &S, form: Option<Form>, generation: u64) -> Value {
    let status = world.bus.reaches(S::KEY, generation, if form.is_some() { "ready" } else { S::AFTER_DELETION }).await;
    subject.check(world, form).await.unwrap();
    status
}

async fn reach<S: Subject>(world: &World, subject: &S, form: Option<Form>) -> Value {
    arrive(world, subject, form, send::<S>(world, form).await).await
}

/// Passes go on, and write nothing: not to the world, and not to the bus.
async fn stays<S: Subject>(world: &World, subject: &mut S, form: Form) {
    subject.services()[0].more_passes_over(S::KEY).await;
    let before = (subject.changes(world), world.bus.write_marks().await);
    subject.services()[0].more_passes_over(S::KEY).await;
    assert_eq!((subject.changes(world), world.bus.write_marks().await), before);
    subject.check(world, Some(form)).await.unwrap();
}

async fn kill_and_restart<S: Subject>(world: &World, subject: &mut S) {
    kill(subject);
    restart(world, subject).await;
}

fn kill<S: Subject>(subject: &mut S) {
    subject.services().iter_mut().for_each(crate::Service::kill);
}

async fn restart<S: Subject>(world: &World, subject: &mut S) {
    world.bus.expire_leases().await;
    for service in subject.services() {
        service.start();
        service.ready().await;
    }
}

async fn repairs_drift<S: Subject>(world: &World, subject: &S) {
    subject.drift(world).await;
    eventually("the repair", async || subject.check(world, Some(First)).await).await;
}

pub async fn repeats<S: Subject>() {
    let mut world = World::new().await;
    let mut subject = S::start(&mut world).await;
    let heard = world.bus.listen().await;
    // Half in a burst, which meets passes under way; half in turn, each of which gets a pass of its own.
    let burst = futures::future::join_all((0..50).map(|_| send::<S>(&world, Some(First)))).await;
    let first = arrive(&world, &subject, Some(First), burst.into_iter().max().unwrap()).await;
    let mut last = Value::Null;
    for _ in 0..50 {
        last = reach(&world, &subject, Some(First)).await;
        assert_eq!(last["result"], first["result"]);
    }
    stays(&world, &mut subject, First).await;
    assert_eq!(subject.changes(&world), S::CHANGES);

    until("the last status on the subscription", async || heard.all().contains(&last)).await;
    let mine = heard.all().into_iter().filter(|status| S::KEY.starts_with(status["kind"].as_str().unwrap()));
    assert!(mine.map(|status| status["generation"].as_u64().unwrap()).is_sorted());
}

/// Takes the resource through its life again and again, killing a service at a later failpoint each
/// time. With `abandon`, the resource is deleted while that service is down.
pub async fn kills<S: Subject>(abandon: bool) {
    let mut world = World::new().await;
    world.allow_many_kills();
    let mut subject = S::start(&mut world).await;
    for victim in 0..subject.services().len() {
        for (kills, failpoint) in failpoints(3).enumerate() {
            subject.services()[victim].stop().await;
            subject.services()[victim].start_doomed(failpoint);
            let mut killed = false;
            for mut form in [Some(First), Some(Second), Some(First), None] {
                let mut generation = send::<S>(&world, form).await;
                loop {
                    let word = if form.is_some() { "ready" } else { S::AFTER_DELETION };
                    tokio::select! {
                        biased;
                        () = until("a death", async || subject.services()[victim].has_ended()) => {}
                        _ = world.bus.reaches(S::KEY, generation, word) => break,
                    }
                    assert!(!killed, "it died a second time");
                    killed = true;
                    if abandon {
                        (form, generation) = (None, send::<S>(&world, None).await);
                    }
                    if victim == 0 {
                        world.bus.expire_leases().await;
                    }
                    subject.services()[victim].start();
                }
                subject
                    .check(&world, form)
                    .await
                    .unwrap_or_else(|problem| panic!("after failpoint {failpoint}: {problem}"));
                if form.is_none() {
                    break;
                }
            }
            // The last failpoints come after `deleted` is published.
            let service = &mut subject.services()[victim];
            if !killed {
                let done = async |service: &crate::Service| {
                    service
                        .get("/metrics")
                        .await
                        .is_some_and(|(_, text)| S::AFTER_DELETION == "ready" || !holds_any::<S>(&text))
                };
                until("the end of the clean-up", async || service.has_ended() || done(service).await).await;
                killed = service.has_ended();
            }
            if !killed {
                assert!(kills >= 2 && failpoint > 4, "only {kills} kills, before failpoint {failpoint}");
                service.kill();
                world.bus.expire_leases().await;
                service.start();
                break;
            }
            if service.has_ended() {
                world.bus.expire_leases().await;
                service.start();
            }
            service.ready().await;
        }
    }
}

/// Whether the metrics still count a resource of the subject's kind.
fn holds_any<S: Subject>(metrics: &str) -> bool {
    let kind = format!("kind=\"{}\"", S::KEY.split('.').next().unwrap());
    metrics.lines().any(|line| line.starts_with("pillion_resources{") && line.contains(&kind) && !line.ends_with(" 0"))
}

pub async fn nats_restart<S: Subject>(nats: &Dependency) {
    let (mut world, mut subject, status) = converged_on::<S>(nats).await;
    stays(&world, &mut subject, First).await;
    let before = (subject.changes(&world), world.bus.write_marks().await);
    world.restart_nats().await;
    until("a new watch", async || subject.services()[0].log().matches("serving").count() >= 2).await;
    stays(&world, &mut subject, First).await;
    assert_eq!((subject.changes(&world), world.bus.write_marks().await), before);
    assert_eq!(world.bus.status(S::KEY).await.unwrap(), status);

    // A message that is sent while the services are cut off waits for them, through another restart.
    world.to_nats.set(Fault::Cut);
    let generation = send::<S>(&world, Some(Second)).await;
    world.restart_nats().await;
    world.to_nats.set(Fault::None);
    arrive(&world, &subject, Some(Second), generation).await;
    reach(&world, &subject, None).await;
}

pub async fn nats_emptied<S: Subject>(nats: &Dependency) {
    let (mut world, mut subject, status) = converged_on::<S>(nats).await;
    let changes = subject.changes(&world);
    world.empty_nats().await;
    world.bus.status_where(S::KEY, |back| *back == status).await;
    subject.services()[0].ready().await;
    stays(&world, &mut subject, First).await;

    // No spec was sent again, so after this only what was written back knows of the resource.
    kill_and_restart(&world, &mut subject).await;
    stays(&world, &mut subject, First).await;
    assert_eq!((subject.changes(&world), world.bus.status(S::KEY).await.unwrap()), (changes, status.clone()));
    repairs_drift(&world, &subject).await;

    let next = reach(&world, &subject, Some(Second)).await;
    assert!(next["generation"].as_u64() > status["generation"].as_u64());
    reach(&world, &subject, Some(First)).await;
    reach(&world, &subject, None).await;
}

pub async fn bad_messages<S: Subject>() {
    let (world, mut subject, good) = converged::<S>().await;
    let changes = subject.changes(&world);
    let (field, slip) = S::MISSPELT;
    let mut misspelt = S::spec(Second);
    misspelt[slip] = true.into();
    let deep = (0..40).fold(json!({}), |inner, _| json!({"spec": inner}));
    let messages = [
        (b"\x00\xffgarbage".to_vec(), "neither a JSON object nor a MessagePack map".to_owned()),
        (Vec::new(), "the message is empty".into()),
        (json!({"spec": misspelt}).to_string().into(), format!("unknown field `{slip}`; did you mean `{field}`?")),
        (deep.to_string().into(), "nested deeper than 32 levels".into()),
        (rmp_serde::to_vec_named(&deep).unwrap(), "nested deeper than 32 levels".into()),
        (vec![b'{'; 300 << 10], "over the limit of 256 KiB".into()),
    ];
    let mut rejected = Value::Null;
    for (body, cause) in messages {
        let generation = world.bus.send_bytes(S::KEY, &body).await;
        let answered = |status: &Value| status["generation"] == generation && status["enforced"]["state"] == "ready";
        rejected = world.bus.status_where(S::KEY, answered).await;
        assert_has(rejected["message"].as_str().unwrap(), &cause);
        assert_eq!([&rejected["state"], &rejected["reason"]], ["rejected", "InvalidMessage"]);
        assert_eq!([&rejected["enforced"]["generation"], &rejected["result"]], [&good["generation"], &good["result"]]);
    }

    // The stream now holds only garbage, so the spec has to come from the service's own record.
    kill_and_restart(&world, &mut subject).await;
    stays(&world, &mut subject, First).await;
    assert_eq!((subject.changes(&world), world.bus.status(S::KEY).await.unwrap()), (changes, rejected));
    repairs_drift(&world, &subject).await;
    assert!(reach(&world, &subject, Some(Second)).await["enforced"].is_null());
}

pub async fn lost_replies<S: Subject>() {
    let mut world = World::new().await;
    let subject = S::start(&mut world).await;
    let through = async |proxy: &crate::FaultProxy, fault: Fault, form: Option<Form>| {
        let strikes = proxy.strikes();
        proxy.set(fault);
        let generation = send::<S>(&world, form).await;
        until("the fault to strike", async || proxy.strikes() > strikes).await;
        proxy.set(Fault::None);
        arrive(&world, &subject, form, generation).await;
    };
    if let Some(write) = S::CONSUL_WRITE {
        through(&world.to_consul, Fault::LoseReplyTo(write), Some(First)).await;
        assert_eq!(subject.changes(&world), S::CHANGES, "a write that had landed was made again");
    }
    through(&world.to_nats, Fault::LoseReplyTo("HPUB $KV.pillion_stat"), Some(Second)).await;
    through(&world.to_nats, Fault::Delay(Duration::from_millis(200)), Some(First)).await;
    // The message itself is dropped, on a connection that stays up. Only the next heartbeat can tell.
    through(&world.to_nats, Fault::DropReplies, None).await;
}

pub async fn least_permissions<S: Subject>() {
    let mut world = World::new().await;
    world.restrict().await;
    world.cli_as("admin", "setup").await.exits(0);
    let mut subject = S::start(&mut world).await;
    reach(&world, &subject, Some(First)).await;
    for service in subject.services() {
        service.stop().await;
        service.start();
    }
    reach(&world, &subject, Some(Second)).await;
    kill_and_restart(&world, &mut subject).await;
    // The way back to the first form is through the history, which takes permissions too.
    let sent = world.cli_as("publisher", &format!("rollback {} -o json", S::KEY.replacen('.', " ", 2))).await.exits(0);
    let status = arrive(&world, &subject, Some(First), sent.json()[0]["generation"].as_u64().unwrap()).await;
    world.cli_as("subscriber", "get --stuck 0s").await.exits(0);
    assert_eq!(world.violations(), [""; 0]);

    // No service may make streams, so each says who can.
    world.empty_nats().await;
    let service = &subject.services()[0];
    until("the advice", async || service.get("/readyz").await.is_some_and(|(_, why)| why.contains("pillion setup")))
        .await;
    world.cli_as("admin", "setup").await.exits(0);
    world.bus.status_where(S::KEY, |back| *back == status).await;
    reach(&world, &subject, None).await;
}
