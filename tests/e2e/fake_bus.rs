//! The fake bus that the runtime's in-process tests run on answers as a real server does.

use std::time::{Duration, SystemTime};

use clap::Parser;
use futures::StreamExt;
use pillion_bus::fake::FakeServer;
use pillion_bus::{Bus, Consumer, Event, NatsArgs, Provider, Stream, Write};
use pillion_tests::World;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Uses every call of a bus, and lists the answers. Revisions count from the bucket's first sequence.
async fn transcript(bus: Bus) -> Vec<String> {
    let mut lines = Vec::new();
    let stream = Stream::Status;
    lines.push(format!("{:?}", bus.incarnation(stream).await.err()));
    lines.push(format!("{:?}", bus.write(stream, "k.a.one", "0".into(), None).await));
    let first = bus.ensure(stream).await.unwrap().id;
    lines.push(format!("{:?}", bus.ensure(Stream::Leases).await.unwrap().max_age));
    let mut announced = bus.status_changes("k.b.>").await.unwrap();
    for (key, body, expected) in [
        ("k.a.one", Some("1"), Some(0)),
        ("k.a.one", Some("2"), Some(0)),
        ("k.a.two", Some("3"), None),
        ("k.b.one", Some("4"), None),
        ("k.a.one", None, Some(first + 1)),
        ("k.a.one", Some("5"), Some(0)),
    ] {
        let write = Write { body: body.map(Into::into), expected, author: None };
        lines.push(format!("{:?}", bus.put(stream, key, write).await.map(|at| at - first)));
        lines.push(format!("{:?}", bus.read(stream, key).await.unwrap().map(|stored| stored.body)));
    }
    lines.push(format!("{:?}", announced.next().await));

    let mut watch = bus.watch(stream, "k.a.*", Consumer::Named("test")).await.unwrap();
    for _ in 0..4 {
        match watch.next().await.unwrap() {
            Event::Stored(stored) => {
                lines.push(format!("{} {} {:?}", stored.key, stored.revision - first, stored.body))
            }
            Event::CaughtUp => {
                lines.push(format!("{}", bus.write(stream, "k.a.late", "6".into(), None).await.unwrap() - first))
            }
        }
    }
    lines.push(format!("{:?}", [bus.remove(stream, first + 2).await, bus.remove(stream, first + 2).await]));
    lines.push(format!("{:?}", bus.read(stream, "k.a.two").await));

    lines.push(format!("{:?}", bus.call::<u8>("double", &4, TIMEOUT).await));
    let mut calls = bus.listen("*").await.unwrap();
    let answer = async {
        let call = calls.next().await;
        let number: u8 = call.request().unwrap();
        call.reply(&(number * 2)).await;
    };
    lines.push(format!("{:?}", tokio::join!(bus.call::<u8>("double", &4, TIMEOUT), answer)));

    let [service, version, instance, kind, scope] = ["pillion-test", "1.0.0", "i", "k", "a"].map(String::from);
    let provider = Provider { service, version, instance, kind, scope, name_prefix: None, is_standing_by: true };
    let _announcement = bus.announce(provider).await.unwrap();
    lines.push(format!("{:?}", bus.providers(TIMEOUT, |_| true).await));
    lines
}

#[tokio::test]
async fn the_fake_bus_answers_as_nats_does() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        nats: NatsArgs,
    }
    let world = World::new().await;
    let flags = Flags::parse_from(["test", "--nats", &world.to_nats.address]);
    let real = transcript(Bus::connect(&flags.nats, "test").await.unwrap()).await;
    assert_eq!(transcript(FakeServer::start(SystemTime::now()).connect().bus()).await, real);
}
