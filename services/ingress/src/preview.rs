//! The call by which `pillion diff` asks what the writer would do with a spec.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use pillion_bus::Bus;
use pillion_consul_config::{Difference, EntryId, ImpliedTenancy};
use pillion_schemas::kinds::entry::{Entry, EntryKind};
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::{Change, Fault, Key, Kind};
use serde::{Deserialize, Serialize};

use crate::declaration::decode;
use crate::order::Facts;

/// This is longer than the writer's own deadline for a call to Consul.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);
/// The messages that go with a request have this many bytes at most, which keeps it well within a message's size.
const MOST_BESIDE: usize = 384 * 1024;

/// Both calls share one subject, since NATS's permissions name it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Request {
    /// The messages `beside` would be sent at the same time.
    Preview {
        message: Sent,
        beside: Vec<Sent>,
    },
    Migration {
        ingress: String,
    },
}

/// A message as it would be sent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sent {
    pub key: String,
    pub body: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Preview {
    /// The writes are in the order in which they would be made.
    pub writes: Vec<Write>,
    /// The fault with which the resource would stall, after those writes.
    pub obstacle: Option<Fault>,
}

#[derive(Serialize, Deserialize)]
pub struct Write {
    pub action: Action,
    pub kind: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    pub fields: Vec<Difference>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Delete,
}

pub fn address(datacenter: &str) -> String {
    format!("ingress.{datacenter}.preview")
}

pub fn is_served_by_the_writer(key: &Key) -> bool {
    [Ingress::NAME, Entry::NAME].contains(&key.kind.as_str())
}

/// The messages for one scope, so that each can be previewed together with the changes that it may rest on.
#[derive(Default)]
pub struct Batch {
    /// An unchanged message is not kept, but its topics still lead from one change to another.
    messages: Vec<(Option<Sent>, Vec<EntryId>)>,
    changed_bytes: usize,
    by_topic: BTreeMap<EntryId, Vec<usize>>,
}

/// Lists the services and entries that a spec is about. Anything may rest on the mesh's own entries, and they on anything.
fn topics(sent: &Sent) -> Vec<EntryId> {
    let implied = ImpliedTenancy::default();
    let Ok((_, Change::Apply(declaration))) = decode(sent, &implied) else { return Vec::new() };
    let id = implied.id(&declaration.address());
    let topic = |id: &EntryId| {
        if id.kind.is_in_chain() || id.kind == EntryKind::Intentions { id.service() } else { id.clone() }
    };
    let topics = Facts::of(&id, &declaration.entry).links().into_iter().chain([&id]).map(topic).collect();
    if id.kind.only_name().is_some() || id.is_wildcard() { vec![everything()] } else { topics }
}

fn everything() -> EntryId {
    EntryId::first(EntryKind::Mesh)
}

impl Batch {
    /// `stored` is the message that this one replaces, whose entry may stand in the way of others.
    pub fn add(&mut self, sent: Sent, stored: Option<&Sent>, is_changed: bool) {
        let topics = Vec::from_iter([Some(&sent), stored].into_iter().flatten().flat_map(topics));
        topics.iter().for_each(|topic| self.by_topic.entry(topic.clone()).or_default().push(self.messages.len()));
        self.changed_bytes += if is_changed { sent.body.len() } else { 0 };
        self.messages.push((is_changed.then_some(sent), topics));
    }

    /// Gives the nearest messages first, until there is no more room.
    fn beside(&self, sent: &Sent, stored: Option<&Sent>) -> Vec<Sent> {
        let mut open = VecDeque::from_iter([Some(sent), stored].into_iter().flatten().flat_map(topics));
        // An entry that is in no file may connect any two, so a few changes are all sent.
        if open.contains(&everything()) || self.changed_bytes <= MOST_BESIDE / 16 {
            open.extend(self.by_topic.keys().cloned());
        }
        open.push_front(everything());
        let (mut topics, mut taken, mut beside, mut bytes) = (BTreeSet::new(), BTreeSet::new(), Vec::new(), 0);
        while let Some(topic) = open.pop_front() {
            let near = self.by_topic.get(&topic).filter(|_| topics.insert(topic.clone())).into_iter().flatten();
            for (other, theirs) in near.filter(|at| taken.insert(**at)).map(|at| &self.messages[*at]) {
                bytes += other.as_ref().map_or(0, |other| other.key.len() + other.body.len());
                if bytes > MOST_BESIDE {
                    return beside;
                }
                beside.extend(other.clone().filter(|other| other.key != sent.key));
                open.extend(theirs.iter().cloned());
            }
        }
        beside
    }

    /// Asks the writer that serves `scope`.
    pub async fn ask(
        &self,
        bus: &Bus,
        scope: &str,
        message: Sent,
        stored: Option<&Sent>,
    ) -> Result<Preview, pillion_bus::Error> {
        let beside = self.beside(&message, stored);
        bus.call(&address(scope), &Request::Preview { message, beside }, TIMEOUT).await
    }
}
