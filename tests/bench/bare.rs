//! The floor: a consumer that does nothing but write the status key.

use async_nats::jetstream::consumer::{AckPolicy, Config};
use futures::StreamExt;
use pillion_tests::Client;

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
