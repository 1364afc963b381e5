//! The fake Consul that the simulation runs on answers as a real agent does. Both get the same seeded calls.

use std::sync::Arc;

use clap::Parser;
use fastrand::Rng;
use pillion_consul::{ConfigEntry, Consul, ConsulArgs, Permission};
use pillion_fakes::fake_consul::FakeConsul;
use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::Registration;
use pillion_tests::World;
use serde_json::{Value, json};

const KINDS: [&str; 5] =
    ["service-defaults", "service-resolver", "service-splitter", "service-router", "ingress-gateway"];

/// Returns clients for the real agent and for the fake.
fn clients(world: &World) -> [Consul; 2] {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        consul: ConsulArgs,
    }
    let (flags, fake) =
        (Flags::parse_from(["test", "--http-addr", &world.consul.address.to_string()]), FakeConsul::default());
    let in_memory = Consul::through(
        Some(Arc::new(move |call| {
            let fake = fake.clone();
            Box::pin(async move {
                fake.until_due(&call).await;
                Some(fake.answer(&call))
            })
        })),
        &flags.consul,
    );
    [Consul::new(&flags.consul).unwrap(), in_memory.unwrap()]
}

fn any_entry(kind: &str, rng: &mut Rng) -> ConfigEntry {
    let (protocol, subset) = (["tcp", "http", "grpc"][rng.usize(..3)], ["blue", "green"][rng.usize(..2)]);
    let mut entry = match kind {
        "service-defaults" => json!({"Protocol": protocol}),
        "service-resolver" => json!({"Subsets": {subset: {"OnlyPassing": true}}}),
        "service-splitter" => json!({"Splits": [{"Weight": 100, "ServiceSubset": subset}]}),
        "service-router" => json!({}),
        _ => json!({"Listeners": [{"Port": 8080, "Protocol": protocol, "Services": [{"Name": "web"}]}]}),
    };
    // A write that changes nothing may or may not move the index, depending on the version.
    (entry["Kind"], entry["Name"], entry["Meta"]) = (kind.into(), "web".into(), json!({"n": rng.u64(..).to_string()}));
    serde_json::from_value(entry).unwrap()
}

/// Consul's versions put different words before the cause.
fn cause(fault: Fault) -> String {
    format!("{:?} {}", fault.reason, fault.message().rsplit(": ").next().unwrap())
}

async fn entries_transcript(consul: &Consul, deletes_conditionally: bool) -> Vec<String> {
    let (mut rng, mut lines) = (Rng::with_seed(1), Vec::new());
    for _ in 0..600 {
        let (kind, is_deletion, is_stale) = (KINDS[rng.usize(..5)], rng.u8(..3) == 0, rng.u8(..8) == 0);
        let (before, index) = consul.config_entry("dc1", kind, "web").await.unwrap();
        let mut entry = any_entry(kind, &mut rng);
        entry.modify_index = before.as_ref().map_or(0, |before| before.modify_index);
        if is_stale && (deletes_conditionally || !is_deletion) {
            entry.modify_index += 1;
        }
        let outcome = match is_deletion {
            true => consul.delete_config_entry("dc1", &entry).await.map(|()| true),
            false => consul.write_config_entry("dc1", &entry).await,
        };
        let (after, _) = consul.config_entry("dc1", kind, "web").await.unwrap();
        let is_kept = before.as_ref().zip(after.as_ref()).map(|(old, new)| old.create_index == new.create_index);
        // After a change, a blocking query from before it answers at once.
        let has_changed = before != after;
        let listed = consul.follow_config("dc1", kind, if has_changed { index } else { 0 }).await.unwrap();
        assert!(!has_changed || listed.index > index);
        let (outcome, meta) = (outcome.map_err(cause), after.map(|entry| entry.meta));
        lines.push(format!(
            "{is_deletion} {}: {outcome:?} {meta:?} {is_kept:?} {}",
            entry.body(),
            listed.entries.len()
        ));
    }
    lines
}

#[tokio::test]
async fn the_fake_consul_takes_and_refuses_the_entries_that_consul_does() {
    let world = World::with_consul().await;
    let ([real, fake], is_conditional) = (clients(&world), !world.consul_is_older([1, 11, 0]));
    let expected = entries_transcript(&real, is_conditional).await;
    for (step, (line, expected)) in entries_transcript(&fake, is_conditional).await.iter().zip(&expected).enumerate() {
        assert_eq!(line, expected, "at step {step}");
    }
    for words in ["Ok(true)", "Ok(false)", "listener protocol", "does not have a subset", "advanced routing"] {
        assert!(expected.iter().any(|line| line.contains(words)), "no call has ended in {words}");
    }
}

fn summary(found: impl IntoIterator<Item = Registration>) -> Value {
    found.into_iter().map(|one| json!([one.id, one.name, one.port, one.meta("mark"), one.checks.len()])).collect()
}

async fn services_transcript(consul: &Consul) -> Vec<String> {
    let (mut rng, mut lines) = (Rng::with_seed(1), Vec::new());
    let needs = [Permission::WriteService("web".into()).within(consul.tenancy())];
    lines.push(format!("{:?} {}", consul.lacking(&needs).await, consul.agent().await.unwrap().primary_datacenter));
    for _ in 0..60 {
        let (id, port, mark) = (format!("web-{}", rng.u8(..3)), rng.i64(1..4), rng.u8(..2).to_string());
        if rng.u8(..3) == 0 {
            consul.deregister(&id, "web").await.unwrap();
        } else {
            let service = json!({"name": "web", "id": id, "port": port, "meta": {"mark": mark}});
            consul.register(&serde_json::from_value(service).unwrap()).await.map_err(Fault::from).unwrap();
        }
        let seen = [
            summary(consul.service(&id, "web").await.unwrap()),
            summary(consul.service_and_checks(&id, "web").await.unwrap()),
            summary(consul.visible_services().await.unwrap()),
            summary(consul.services_marked("mark", "1").await.unwrap()),
            summary(consul.services_on([1, 2]).await.unwrap()),
            consul.visible_checks().await.unwrap().len().into(),
        ];
        lines.push(format!("{seen:?}"));
    }
    lines
}

#[tokio::test]
async fn the_fake_consul_keeps_services_as_an_agent_does() {
    let world = World::with_consul().await;
    let [real, fake] = clients(&world);
    assert_eq!(services_transcript(&fake).await, services_transcript(&real).await);
}
