//! The operator, who changes the scenario's resources and remembers the last message for each.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use pillion_bus::{Bus, Stream};
use serde_json::{Value, json};
use tokio::time::{Duration, sleep};

use crate::scenarios::Scenario;
use crate::site::Site;
use crate::trace::Trace;

#[derive(Clone)]
pub(crate) struct Message {
    pub(crate) serial: u64,
    /// A tombstone has none.
    pub(crate) spec: Option<Value>,
    /// This is `None` if NATS refused the message.
    pub(crate) generation: Option<u64>,
}

impl Message {
    pub(crate) fn body(&self) -> String {
        let labels = json!({"serial": self.serial.to_string()});
        match &self.spec {
            Some(spec) => json!({"spec": spec, "labels": labels}).to_string(),
            None => json!({"deleted": true, "labels": labels}).to_string(),
        }
    }
}

/// The last message for each key.
pub(crate) type Messages = BTreeMap<String, Message>;

pub(crate) struct Publisher {
    scenario: Rc<dyn Scenario>,
    bus: Bus,
    trace: Trace,
    rng: Rng,
    serial: u64,
    pub(crate) last: Messages,
}

impl Publisher {
    pub(crate) fn new(site: &Site, rng: Rng) -> Self {
        let (scenario, bus, trace) = (site.scenario.clone(), site.stage.bus.clone(), site.stage.trace.clone());
        Self { scenario, bus, trace, rng, serial: 0, last: Messages::new() }
    }

    pub(crate) async fn change_something(&mut self) {
        self.serial += 1;
        let mut changes = self.scenario.change(self.serial, &self.last, &mut self.rng);
        self.rng.shuffle(&mut changes);
        for (key, spec) in changes {
            self.send(key, Message { serial: self.serial, spec, generation: None }).await;
            sleep(Duration::from_millis(self.rng.u64(..5))).await;
        }
    }

    pub(crate) async fn send(&mut self, key: String, mut message: Message) {
        let _ = self.bus.ensure(Stream::Desired).await;
        message.generation = self.bus.write(Stream::Desired, &key, message.body().into(), None).await.ok();
        if let Some(generation) = message.generation {
            let what = if message.spec.is_some() { "spec" } else { "tombstone" };
            self.trace.note(format_args!("sent: {key} #{} {what} {}", generation % 1000, message.serial));
        }
        self.last.insert(key, message);
    }
}
