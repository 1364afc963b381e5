//! The smallest kind: a lamp that should shine in a colour. Its world is a map in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::{Fault, Invalid, Key, Kind, Reason};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub(crate) struct Lamp;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct LampSpec {
    colour: String,
    /// Only one lamp can be plugged into a socket.
    socket: Option<String>,
}

impl Kind for Lamp {
    const NAME: &'static str = "lamp";
    const SUMMARY: &'static str = "A lamp";
    const SCOPE: &'static str = "a room";
    const SERVED_BY: &'static str = "the tests";
    type Spec = LampSpec;
    type Result = LampSpec;

    fn check(_key: &Key, _spec: &LampSpec) -> Result<(), Invalid> {
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct World {
    pub(crate) colours: BTreeMap<String, String>,
    /// Looking at a lamp takes this long.
    pub(crate) delays: BTreeMap<String, Duration>,
    /// Looking at a lamp gives this fault.
    pub(crate) faults: BTreeMap<String, Fault>,
    pub(crate) looks: Vec<(String, Instant)>,
    /// Each step is listed with the replica that applied it.
    pub(crate) steps: Vec<(&'static str, String)>,
}

impl World {
    pub(crate) fn looks_at(&self, name: &str) -> Vec<Instant> {
        self.looks.iter().filter(|(lamp, _)| lamp == name).map(|(_, at)| *at).collect()
    }

    pub(crate) fn unplug(&mut self, name: &str) {
        self.faults.insert(name.into(), Fault::passing(Reason::ConsulUnreachable, "no power"));
    }
}

pub(crate) struct Switch {
    pub(crate) replica: &'static str,
    pub(crate) world: Arc<Mutex<World>>,
}

pub(crate) struct Seen {
    name: String,
    colour: Option<String>,
}

const OFF: &str = "off";

impl Reconciler for Switch {
    type Kind = Lamp;
    type Seen = Seen;
    type Step = String;

    fn identities(&self, _key: &Key, spec: &LampSpec) -> BTreeSet<String> {
        spec.socket.iter().cloned().collect()
    }

    async fn observe(&self, goal: &Goal<LampSpec>, _waker: &Waker) -> Result<Seen, Fault> {
        let name = goal.key.name.to_string();
        self.world.lock().looks.push((name.clone(), Instant::now()));
        let delay = self.world.lock().delays.get(&name).copied();
        if let Some(delay) = delay {
            tokio::time::sleep(delay).await;
        }
        let world = self.world.lock();
        match world.faults.get(&name) {
            Some(fault) => Err(fault.clone()),
            None => Ok(Seen { colour: world.colours.get(&name).cloned(), name }),
        }
    }

    fn plan(goal: &Goal<LampSpec>, seen: &Seen) -> Result<Plan<String, LampSpec>, Fault> {
        Ok(match (goal.wanted(), &seen.colour) {
            (Some(spec), Some(colour)) if spec.colour == *colour => Plan::Ready(spec.clone(), Vec::new()),
            (Some(spec), _) => Plan::Do(vec![spec.colour.clone()]),
            (None, Some(_)) => Plan::Do(vec![OFF.into()]),
            (None, None) => Plan::Gone,
        })
    }

    async fn apply(&self, seen: &mut Seen, colour: String) -> Result<(), Fault> {
        let mut world = self.world.lock();
        world.steps.push((self.replica, colour.clone()));
        match colour.as_str() {
            OFF => world.colours.remove(&seen.name),
            _ => world.colours.insert(seen.name.clone(), colour),
        };
        Ok(())
    }
}
