//! A publisher and subscriber that knows the contract and none of pillion's code.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{ConnectOptions, Request};
use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::eventually;

#[derive(Clone)]
pub struct Client(pub async_nats::Client);

#[derive(Clone, Debug, PartialEq)]
pub struct Sent {
    pub generation: u64,
    digest: String,
}

impl Sent {
    pub fn is_answered_by(&self, status: &Value) -> bool {
        status["generation"] == self.generation && status["digest"].as_str().is_none_or(|digest| digest == self.digest)
    }
}

/// Every status that a plain subscription has carried.
pub struct Heard {
    statuses: Arc<Mutex<Vec<Value>>>,
    _listener: AbortOnDropHandle<()>,
}

impl Heard {
    pub fn count(&self, holds: impl Fn(&Value) -> bool) -> usize {
        self.statuses.lock().iter().filter(|status| holds(status)).count()
    }

    pub fn all(&self) -> Vec<Value> {
        self.statuses.lock().clone()
    }
}

impl Client {
    pub async fn connect(url: &str) -> Self {
        let options = ConnectOptions::new().retry_on_initial_connect().ignore_discovered_servers();
        Self(options.reconnect_delay_callback(|_| Duration::from_millis(20)).connect(url).await.unwrap())
    }

    pub async fn request(&self, subject: &str, body: &[u8]) -> Result<Value, String> {
        let request = Request::new().payload(body.to_vec().into()).timeout(Some(Duration::from_secs(5)));
        let reply = self.0.send_request(subject.to_owned(), request).await.map_err(|error| error.to_string())?;
        serde_json::from_slice(&reply.payload).map_err(|_| format!("{:?}", reply.status))
    }

    /// Sends until it is acknowledged, and returns the generation.
    pub async fn send_bytes(&self, key: &str, body: &[u8]) -> u64 {
        eventually("an acknowledgement", async || {
            let ack = self.request(&format!("pillion.desired.{key}"), body).await?;
            ack["seq"].as_u64().filter(|_| ack["error"].is_null()).ok_or(ack.to_string())
        })
        .await
    }

    pub async fn send(&self, key: &str, message: &Value) -> u64 {
        self.send_bytes(key, message.to_string().as_bytes()).await
    }

    pub async fn apply(&self, key: &str, spec: &Value) -> u64 {
        self.send(key, &json!({"spec": spec})).await
    }

    pub async fn delete(&self, key: &str) -> u64 {
        self.send(key, &json!({"deleted": true})).await
    }

    /// Sends a spec, or a tombstone, and keeps what tells it from any other message.
    pub async fn post(&self, key: &str, spec: Option<&Value>) -> Sent {
        let body = spec.map_or_else(|| json!({"deleted": true}), |spec| json!({"spec": spec})).to_string();
        let digest = pillion_sys::sha256(body.as_bytes())[..16].into();
        Sent { generation: self.send_bytes(key, body.as_bytes()).await, digest }
    }

    /// Like [`Self::reaches`], and safe across a rewind.
    pub async fn answers(&self, key: &str, sent: &Sent, word: &str) -> Value {
        self.status_where(key, |status| {
            sent.is_answered_by(status) && (status["state"] == word || status["reason"] == word)
        })
        .await
    }

    /// The status in the bucket.
    pub async fn status(&self, key: &str) -> Result<Value, String> {
        self.request(&format!("$JS.API.DIRECT.GET.KV_pillion_status.$KV.pillion_status.{key}"), b"").await
    }

    pub async fn status_where(&self, key: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("a status of {key}"), async || {
            let status = self.status(key).await.map_err(Value::from)?;
            if holds(&status) { Ok(status) } else { Err(status) }
        })
        .await
    }

    /// Waits for this generation to have this state, or this reason.
    pub async fn reaches(&self, key: &str, generation: u64, word: &str) -> Value {
        self.status_where(key, |status| {
            status["generation"] == generation && (status["state"] == word || status["reason"] == word)
        })
        .await
    }

    pub async fn apply_until(&self, key: &str, spec: &Value, word: &str) -> Value {
        self.reaches(key, self.apply(key, spec).await, word).await
    }

    pub async fn delete_and_wait(&self, key: &str) -> Value {
        self.reaches(key, self.delete(key).await, "deleted").await
    }

    pub async fn listen(&self) -> Heard {
        let mut messages = self.0.subscribe("pillion.status.>").await.unwrap();
        // A reply proves that the server has the subscription; a flush would not.
        eventually("the server", async || self.request("$JS.API.INFO", b"").await).await;
        let statuses = Arc::<Mutex<Vec<Value>>>::default();
        let heard = statuses.clone();
        let listener = tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                heard.lock().push(serde_json::from_slice(&message.payload).unwrap_or_default());
            }
        });
        Heard { statuses, _listener: AbortOnDropHandle::new(listener) }
    }

    pub async fn stream(&self, name: &str) -> Value {
        eventually(name, async || {
            let info = self.request(&format!("$JS.API.STREAM.INFO.{name}"), b"").await?;
            if info["error"].is_null() { Ok(info) } else { Err(info.to_string()) }
        })
        .await
    }

    /// It changes with every write of a record or a status.
    pub async fn write_marks(&self) -> [Value; 2] {
        [
            self.stream("KV_pillion_state").await["state"]["last_seq"].take(),
            self.stream("KV_pillion_status").await["state"]["last_seq"].take(),
        ]
    }

    /// Removes every lease, as 15 seconds would after its holder was killed.
    pub async fn expire_leases(&self) {
        loop {
            let state = self.stream("KV_pillion_leases").await["state"].take();
            if state["messages"] == 0 {
                return;
            }
            let first = json!({"seq": state["first_seq"], "no_erase": true}).to_string();
            self.request("$JS.API.STREAM.MSG.DELETE.KV_pillion_leases", first.as_bytes()).await.unwrap();
        }
    }
}
