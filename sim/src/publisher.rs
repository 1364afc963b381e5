//! The operator, who changes a few images and one rollout, and remembers what was acknowledged.

use std::collections::BTreeMap;

use fastrand::Rng;
use pillion_bus::{Bus, Stream};
use serde_json::json;

use crate::site::{BATCH, Site};
use crate::trace::Trace;
use crate::world::{DIRECT, Version};

pub(crate) const ROLLOUT: &str = "rollout.sim.rolled";

#[derive(Clone)]
pub(crate) struct Sent {
    /// A tombstone has none.
    pub(crate) version: Option<Version>,
    pub(crate) generation: u64,
    pub(crate) body: String,
}

pub(crate) struct Publisher {
    bus: Bus,
    trace: Trace,
    rng: Rng,
    serial: u64,
    /// This is the last acknowledged message for each key.
    pub(crate) sent: BTreeMap<String, Sent>,
}

impl Publisher {
    pub(crate) fn new(site: &Site, rng: Rng) -> Self {
        Self { bus: site.bus.clone(), trace: site.trace.clone(), rng, serial: 0, sent: BTreeMap::new() }
    }

    pub(crate) async fn change_something(&mut self) {
        self.serial += 1;
        let (index, is_odd) = (self.rng.u8(..4), self.rng.u8(..4) == 0);
        match index {
            0 => self.send(ROLLOUT, Some(Version { serial: self.serial, is_bad: is_odd })).await,
            _ => {
                let version = (!is_odd).then_some(Version { serial: self.serial, is_bad: false });
                self.send(&format!("image.{DIRECT}.r{index}"), version).await;
            }
        }
    }

    pub(crate) async fn send(&mut self, key: &str, version: Option<Version>) {
        let body = match version.map(Version::spec) {
            Some(spec) if key == ROLLOUT => {
                let template = json!({"kind": "image", "name": "rolled", "spec": spec});
                json!({"spec": {"nodes": {}, "template": template, "batch": BATCH}})
            }
            Some(spec) => json!({"spec": spec}),
            // The label makes each tombstone's digest its own.
            None => json!({"deleted": true, "labels": {"serial": self.serial.to_string()}}),
        };
        let (body, _) = (body.to_string(), self.bus.ensure(Stream::Desired).await);
        if let Ok(generation) = self.bus.write(Stream::Desired, key, body.clone().into(), None).await {
            self.trace.note(format_args!("sent: {key} #{} {version:?}", generation % 1000));
            self.sent.insert(key.into(), Sent { version, generation, body });
        }
    }
}
