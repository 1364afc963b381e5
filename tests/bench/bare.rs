//! The floors: consumers that do next to nothing.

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
pub(crate) async fn replay(client: &Client, stream: &str) {
    let inbox = client.0.new_inbox();
    let deliveries = client.0.subscribe(inbox.clone()).await.unwrap();
    let config = Config {
        deliver_subject: Some(inbox),
        filter_subject: stream
            .strip_prefix("KV_")
            .map_or("pillion.desired.>".into(), |bucket| format!("$KV.{bucket}.>")),
        deliver_policy: DeliverPolicy::LastPerSubject,
        ack_policy: AckPolicy::None,
        memory_storage: true,
        ..Config::default()
    };
    let create = serde_json::json!({"stream_name": stream, "config": config}).to_string();
    let info = client.request(&format!("$JS.API.CONSUMER.CREATE.{stream}"), create.as_bytes()).await.unwrap();
    assert_eq!(info["error"], serde_json::Value::Null);
    assert!(
        deliveries.any(|message| std::future::ready(message.reply.is_some_and(|reply| reply.ends_with(".0")))).await
    );
}
