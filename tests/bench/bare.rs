//! The floors: consumers that do next to nothing.

use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, Config, DeliverPolicy};
use futures::StreamExt;
use pillion_tests::Client;

/// Only writes the status key.
pub(crate) async fn consume(client: Client) {
    let mut deliveries = client.0.subscribe("bare.deliveries").await.unwrap();
    let config = Config {
        deliver_subject: Some("bare.deliveries".into()),
        filter_subject: "pillion.desired.bare.>".into(),
        ack_policy: AckPolicy::None,
        memory_storage: true,
        ..Config::default()
    };
    let create = serde_json::json!({"stream_name": "PILLION_DESIRED", "config": config}).to_string();
    assert!(
        client.request("$JS.API.CONSUMER.CREATE.PILLION_DESIRED", create.as_bytes()).await.unwrap()["error"].is_null()
    );
    eprintln!("serving");
    while let Some(message) = deliveries.next().await {
        let generation = message.reply.as_ref().and_then(|reply| reply.split('.').nth(5)).unwrap();
        let status = format!(r#"{{"generation":{generation},"state":"ready"}}"#);
        let key = message.subject.replace("pillion.desired.", "$KV.pillion_status.");
        client.0.request(key, status.into()).await.unwrap();
    }
}

/// Receives the last message of every subject, and looks at none.
///
/// A large one has to be paced: NATS cuts off a client that is 64 MiB behind.
pub(crate) async fn replay(client: &Client, stream: &str, is_paced: bool) {
    let inbox = client.0.new_inbox();
    let mut deliveries = client.0.subscribe(inbox.clone()).await.unwrap();
    let config = Config {
        deliver_subject: Some(inbox),
        filter_subject: stream
            .strip_prefix("KV_")
            .map_or("pillion.desired.>".into(), |bucket| format!("$KV.{bucket}.>")),
        deliver_policy: DeliverPolicy::LastPerSubject,
        ack_policy: AckPolicy::None,
        flow_control: is_paced,
        idle_heartbeat: Duration::from_secs(if is_paced { 5 } else { 0 }),
        memory_storage: true,
        ..Config::default()
    };
    let create = serde_json::json!({"stream_name": stream, "config": config}).to_string();
    let info = client.request(&format!("$JS.API.CONSUMER.CREATE.{stream}"), create.as_bytes()).await.unwrap();
    assert_eq!(info["error"], serde_json::Value::Null);
    while let Some(message) = deliveries.next().await {
        match (message.status, message.reply) {
            (None, Some(position)) if position.ends_with(".0") => return,
            (Some(_), Some(request)) => client.0.publish(request, Default::default()).await.unwrap(),
            (Some(_), None) => panic!("the replay of {stream} has stopped"),
            _ => {}
        }
    }
}
