//! The resources that the fault suite keeps changing.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use async_nats::{HeaderMap, Request};
use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use pillion_tests::Client;
use serde_json::{Value, json};

use super::judge::History;
use crate::workloads::images::TOOLS;

/// A serial shows in the world as this much more, as a port.
pub(super) const PORTS: usize = 10_000;
pub(super) const NODES: [&str; 2] = ["dev", "n2"];
pub(super) const VOLUMES: [&str; 2] = ["v0", "v1"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Image,
    Node,
    Proxy,
    Ingress,
    Volume,
    Claim,
    Workload,
}

pub(super) struct Resource {
    pub(super) kind: Kind,
    pub(super) key: String,
    pub(super) scope: &'static str,
    /// In the world. For a claim, its volume's.
    pub(super) name: &'static str,
    pub(super) history: RefCell<History>,
    acknowledged: Cell<Option<Receipt>>,
    /// The serials of the specs that set `adopt`.
    adopting: RefCell<Vec<usize>>,
}

/// What an operator knows of NATS's losses, whether of all its data or of the latest.
#[derive(Default)]
pub(super) struct Losses {
    pub(super) count: Cell<usize>,
    /// The last was a rewind, which nobody has been told of yet.
    pub(super) is_unannounced: Cell<bool>,
    /// All was lost since the world last converged. A writer that was lost too takes its entries for another's.
    pub(super) may_need_adoption: Cell<bool>,
}

/// One message. After a rewind its generation can be another's too.
#[derive(Debug, PartialEq)]
pub(super) struct Stored {
    generation: u64,
    digest: String,
}

impl Stored {
    pub(super) fn is_answered_by(&self, status: &Value) -> bool {
        status["generation"] == self.generation && status["digest"] == self.digest
    }
}

fn digest(body: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, body).as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Receipt {
    serial: usize,
    generation: u64,
    /// How often NATS had lost data by then.
    losses: usize,
    standing: Standing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    /// Since the last loss, so no service may ask for it again.
    Sent,
    /// It was found in the stream after a loss.
    Kept,
    /// It was kept, but its status says `Rewound`.
    AskedFor,
}

pub(super) fn resources() -> Vec<Resource> {
    let mut all = Vec::new();
    let mut add = |kind, prefix: &str, scope, names: &[&'static str]| {
        all.extend(names.iter().map(|&name| {
            let key = format!("{}{name}", prefix.replace('*', scope));
            Resource {
                kind,
                key,
                scope,
                name,
                history: RefCell::default(),
                acknowledged: Cell::default(),
                adopting: RefCell::default(),
            }
        }));
    };
    add(Kind::Image, "image.*.", "dev", &["i0", "i1"]);
    add(Kind::Node, "node.*.", "dev", &["agent"]);
    add(Kind::Proxy, "proxy.*.", "dev", &["p0", "p1", "p2"]);
    add(Kind::Ingress, "ingress.*.", "dc1", &["g0", "g1", "g2"]);
    add(Kind::Volume, "volume.*.", "dir", &VOLUMES);
    NODES.into_iter().for_each(|node| add(Kind::Claim, "claim.*.dir.", node, &VOLUMES));
    add(Kind::Workload, "workload.*.", "dev", &["w0"]);
    all
}

/// Its sequence and its body, from the stream's leader.
pub(super) async fn last_message(bus: &Client, stream: &str, subject: &str) -> Result<Option<(u64, Vec<u8>)>, String> {
    const NO_MESSAGE: u64 = 10037;
    let question = json!({"last_by_subj": subject}).to_string();
    let answer = bus.request(&format!("$JS.API.STREAM.MSG.GET.{stream}"), question.as_bytes()).await?;
    let body = BASE64_STANDARD.decode(answer["message"]["data"].as_str().unwrap_or_default()).unwrap();
    match answer["message"]["seq"].as_u64() {
        Some(sequence) => Ok(Some((sequence, body))),
        None if answer["error"]["err_code"] == NO_MESSAGE => Ok(None),
        None => Err(answer.to_string()),
    }
}

pub(super) fn serial_in(labelled: &Value) -> Option<usize> {
    labelled["labels"]["serial"].as_str()?.parse().ok()
}

impl Resource {
    fn message(&self, serial: usize) -> Value {
        let (name, port, mark) = (self.name, PORTS + serial, serial.to_string());
        let spec = match self.kind {
            _ if !self.history.borrow().is_spec[serial] => return json!({"deleted": true, "labels": {"serial": mark}}),
            Kind::Image => json!({"versions": [format!("1.30.{serial}")], "verify": "off"}),
            Kind::Node => json!({"meta": {"serial": mark}}),
            Kind::Proxy => {
                let service = json!({"name": name, "port": port, "connect": {"sidecar_service": {}}});
                json!({"services": [service], "admin_bind": format!("127.0.0.2:{port}")})
            }
            Kind::Ingress => {
                // The second listener is taken off while its protocol changes, so the first carries the serial.
                let protocol = ["tcp", "http", "grpc"][serial / 4 % 3];
                let marked = json!({"port": port, "services": [{"name": "anchor"}]});
                let changing =
                    json!({"port": 9000, "protocol": protocol, "services": [{"name": format!("{name}-app")}]});
                let adopt = self.adopting.borrow().contains(&serial);
                json!({"entry": {"listeners": [marked, changing]}, "manage_protocols": true, "adopt": adopt})
            }
            Kind::Volume => json!({"external_id": name, "access_mode": "single-node-writer"}),
            Kind::Claim => json!({"volume": name}),
            Kind::Workload => {
                let config = json!({"image": TOOLS, "command": "busybox", "args": ["sleep", port.to_string()]});
                json!({"services": [{"name": name, "port": port}], "tasks": [{"name": "app", "driver": "docker", "config": config, "kill_timeout": "0s"}]})
            }
        };
        json!({"spec": spec, "labels": {"serial": mark}})
    }

    pub(super) fn digest(&self, serial: usize) -> String {
        digest(self.message(serial).to_string().as_bytes())
    }

    pub(super) fn acknowledged_serial(&self) -> usize {
        self.acknowledged.get().map_or(0, |receipt| receipt.serial)
    }

    /// The last message, if NATS has acknowledged or shown it since it last lost data.
    pub(super) fn receipt(&self, losses: &Losses) -> Option<Stored> {
        let last = self.history.borrow().is_spec.len().checked_sub(1)?;
        let receipt = self.acknowledged.get().filter(|receipt| receipt.standing != Standing::AskedFor)?;
        ((receipt.serial, receipt.losses) == (last, losses.count.get()))
            .then(|| Stored { generation: receipt.generation, digest: self.digest(last) })
    }

    /// What the stream's leader holds.
    pub(super) async fn stored(&self, bus: &Client) -> Result<Option<Stored>, String> {
        let found = last_message(bus, "PILLION_DESIRED", &format!("pillion.desired.{}", self.key)).await?;
        Ok(found.map(|(generation, body)| Stored { generation, digest: digest(&body) }))
    }

    /// One try. It expects the last acknowledged message to be there, so if that is lost with no fault to excuse it,
    /// no try ever succeeds.
    async fn offer(&self, bus: &Client, losses: usize) {
        let serial = self.history.borrow().is_spec.len() - 1;
        let note = |generation, standing| self.acknowledged.set(Some(Receipt { serial, generation, losses, standing }));
        let is_ours = |stored: &Stored| stored.digest == self.digest(serial);
        let expected = match self.acknowledged.get().filter(|last| last.losses == losses) {
            Some(last) => last.generation,
            None => match self.stored(bus).await {
                Ok(Some(stored)) if is_ours(&stored) => return note(stored.generation, Standing::Kept),
                Ok(other) => other.map_or(0, |other| other.generation),
                Err(_) => return,
            },
        };
        let mut headers = HeaderMap::new();
        headers.insert("Nats-Expected-Last-Subject-Sequence", expected.to_string());
        let request = Request::new().headers(headers).payload(self.message(serial).to_string().into());
        let reply =
            bus.0.send_request(format!("pillion.desired.{}", self.key), request.timeout(Some(Duration::from_secs(2))));
        let reply: Option<Value> = reply.await.ok().and_then(|reply| serde_json::from_slice(&reply.payload).ok());
        let generation = match reply {
            Some(reply) if reply["error"].is_null() => reply["seq"].as_u64(),
            // An earlier try may have landed.
            Some(_) => self.stored(bus).await.ok().flatten().filter(is_ours).map(|stored| stored.generation),
            None => None,
        };
        if let Some(generation) = generation.filter(|generation| *generation != expected) {
            note(generation, Standing::Sent);
        }
    }

    async fn status_with(&self, bus: &Client, reason: &str) -> Option<Value> {
        bus.status(&self.key).await.ok().filter(|status| status["reason"] == reason)
    }

    /// Whether the last message has stalled for this reason.
    async fn is_stalled(&self, bus: &Client, losses: &Losses, reason: &str) -> bool {
        let status = self.status_with(bus, reason).await;
        status.zip(self.receipt(losses)).is_some_and(|(status, receipt)| receipt.is_answered_by(&status))
    }

    /// Sends new messages while `is_busy`. After a loss it sends the last one again, as an operator would: if the stream
    /// has another in its place, or its status is `Rewound`.
    pub(super) async fn keep_changing(&self, bus: &Client, mut rng: Rng, is_busy: &Cell<bool>, losses: &Losses) -> ! {
        let mut known_losses = 0;
        loop {
            // Some go straight on, into sequences that were used. The rest leave the services alone with the old message.
            if std::mem::replace(&mut known_losses, losses.count.get()) != known_losses && rng.u8(..3) > 0 {
                while losses.is_unannounced.get() && self.status_with(bus, "Rewound").await.is_none() {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
            if let Some(kept) = self.acknowledged.get().filter(|receipt| receipt.standing == Standing::Kept)
                && self.is_stalled(bus, losses, "Rewound").await
            {
                self.acknowledged.set(Some(Receipt { standing: Standing::AskedFor, ..kept }));
            }
            if self.kind == Kind::Ingress
                && losses.may_need_adoption.get()
                && self.is_stalled(bus, losses, "NotOwned").await
            {
                let mut history = self.history.borrow_mut();
                self.adopting.borrow_mut().push(history.is_spec.len());
                history.is_spec.push(true);
            }
            let is_first = self.history.borrow().is_spec.is_empty();
            if is_first || (is_busy.get() && self.receipt(losses).is_some()) {
                let tombstones = match self.kind {
                    Kind::Node | Kind::Volume => 0.0,
                    // Deleting a resource that is `NotOwned` leaves the entry to its owner.
                    Kind::Ingress if losses.may_need_adoption.get() => 0.0,
                    Kind::Claim => 0.5,
                    _ => 0.2,
                };
                self.history.borrow_mut().is_spec.push(is_first || rng.f64() >= tombstones);
            }
            if self.receipt(losses).is_none() {
                self.offer(bus, losses.count.get()).await;
            }
            // Some meet a pass under way, and some stay long enough to be finished.
            let longest = if self.receipt(losses).is_none() || rng.bool() { 400 } else { 4000 };
            tokio::time::sleep(Duration::from_millis(rng.u64(20..longest))).await;
        }
    }
}
