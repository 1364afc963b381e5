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
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Receipt {
    serial: usize,
    pub(super) generation: u64,
    /// How often NATS had lost its data by then.
    losses: usize,
}

pub(super) fn resources() -> Vec<Resource> {
    let mut all = Vec::new();
    let mut add = |kind, prefix: &str, scope, names: &[&'static str]| {
        all.extend(names.iter().map(|&name| {
            let key = format!("{}{name}", prefix.replace('*', scope));
            Resource { kind, key, scope, name, history: RefCell::default(), acknowledged: Cell::default() }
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
                json!({"entry": {"listeners": [marked, changing]}, "manage_protocols": true})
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

    /// The receipt for the last message, if NATS has given one since it last lost its data.
    pub(super) fn receipt(&self, losses: usize) -> Option<Receipt> {
        let last = self.history.borrow().is_spec.len().checked_sub(1)?;
        self.acknowledged.get().filter(|receipt| (receipt.serial, receipt.losses) == (last, losses))
    }

    /// The serial and the generation of what the stream's leader holds.
    pub(super) async fn stored(&self, bus: &Client) -> Result<(usize, u64), String> {
        let question = json!({"last_by_subj": format!("pillion.desired.{}", self.key)}).to_string();
        let answer = bus.request("$JS.API.STREAM.MSG.GET.PILLION_DESIRED", question.as_bytes()).await?;
        let read = || {
            let body = BASE64_STANDARD.decode(answer["message"]["data"].as_str()?).ok()?;
            Some((serial_in(&serde_json::from_slice(&body).ok()?)?, answer["message"]["seq"].as_u64()?))
        };
        read().ok_or_else(|| answer.to_string())
    }

    /// One try. It expects the last acknowledged message to be there, so if that is lost, no try ever succeeds.
    async fn offer(&self, bus: &Client, losses: usize) {
        let serial = self.history.borrow().is_spec.len() - 1;
        let expected = self.acknowledged.get().filter(|last| last.losses == losses).map_or(0, |last| last.generation);
        let mut headers = HeaderMap::new();
        headers.insert("Nats-Expected-Last-Subject-Sequence", expected.to_string());
        let request = Request::new().headers(headers).payload(self.message(serial).to_string().into());
        let reply =
            bus.0.send_request(format!("pillion.desired.{}", self.key), request.timeout(Some(Duration::from_secs(2))));
        let reply: Option<Value> = reply.await.ok().and_then(|reply| serde_json::from_slice(&reply.payload).ok());
        let generation = match reply {
            Some(reply) if reply["error"].is_null() => reply["seq"].as_u64(),
            // An earlier try may have landed.
            Some(_) => self.stored(bus).await.ok().filter(|(its, _)| *its == serial).map(|(_, generation)| generation),
            None => None,
        };
        if let Some(generation) = generation {
            self.acknowledged.set(Some(Receipt { serial, generation, losses }));
        }
    }

    /// Sends new messages while `is_busy`, and the last one again after a loss, as an operator would.
    pub(super) async fn keep_changing(
        &self,
        bus: &Client,
        mut rng: Rng,
        is_busy: &Cell<bool>,
        losses: &Cell<usize>,
    ) -> ! {
        loop {
            let is_first = self.history.borrow().is_spec.is_empty();
            if is_first || (is_busy.get() && self.receipt(losses.get()).is_some()) {
                let tombstones = match self.kind {
                    Kind::Node | Kind::Volume => 0.0,
                    Kind::Claim => 0.5,
                    _ => 0.2,
                };
                self.history.borrow_mut().is_spec.push(is_first || rng.f64() >= tombstones);
            }
            if self.receipt(losses.get()).is_none() {
                self.offer(bus, losses.get()).await;
            }
            // Some meet a pass under way, and some stay long enough to be finished.
            let longest = if self.receipt(losses.get()).is_none() || rng.bool() { 400 } else { 4000 };
            tokio::time::sleep(Duration::from_millis(rng.u64(20..longest))).await;
        }
    }
}
