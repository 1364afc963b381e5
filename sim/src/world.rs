//! A model of an outside system such as Consul, and the reconciler that keeps `image` resources in it.
//!
//! Its objects are written conditionally, and carry the stamp of their message as a mark. Each spec has a serial number,
//! which rises with every message, so the model can see a resource go back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::fake::FakeClient;
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Waker};
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec, Source};
use pillion_schemas::{Fault, Key, Reason, Stamp};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::site::BATCH;
use crate::trace::Trace;

const CALL: Duration = Duration::from_millis(3);
/// The publisher sends resources of this scope itself. The others are a rollout's children.
pub(crate) const DIRECT: &str = "direct";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub(crate) serial: u64,
    /// A bad version can be written, and then does not work.
    pub(crate) is_bad: bool,
}

impl Version {
    pub(crate) fn spec(self) -> Value {
        json!({"versions": [format!("1.{}.{}", u8::from(self.is_bad), self.serial)]})
    }

    fn of(spec: &ImageSpec) -> Option<Self> {
        let text = spec.versions.as_ref()?.first()?.to_string();
        Some(Self { serial: text.rsplit('.').next()?.parse().ok()?, is_bad: text.starts_with("1.1.") })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Object {
    pub(crate) version: Version,
    mark: Stamp,
    index: u64,
}

pub(crate) struct World {
    trace: Trace,
    pub(crate) objects: BTreeMap<Key, Object>,
    /// Each serial that an object has ever had.
    pub(crate) ever: BTreeSet<(Key, u64)>,
    pub(crate) writes: u64,
    /// The highest serial that each object has had since NATS last lost something.
    highest: BTreeMap<Key, u64>,
    pub(crate) is_down: bool,
    /// Since the world was last judged, NATS has lost or damaged something.
    pub(crate) has_lost_data: bool,
}

impl World {
    pub(crate) fn new(trace: Trace) -> Self {
        let (objects, ever, highest) = Default::default();
        Self { trace, objects, ever, writes: 0, highest, is_down: false, has_lost_data: false }
    }

    /// A deleted object leaves no mark, so after a loss it may come back. One that is there must still never go back.
    pub(crate) fn note_loss(&mut self) {
        self.has_lost_data = true;
        self.highest.retain(|key, _| self.objects.contains_key(key));
    }

    fn write(&mut self, key: &Key, seen: Option<Object>, next: Option<(Version, Stamp)>) -> Result<(), Fault> {
        if self.objects.get(key) != seen.as_ref() {
            return Err(Fault::passing(Reason::NotConverging, "it has changed meanwhile"));
        }
        self.writes += 1;
        let Some((version, mark)) = next else {
            self.trace.note(format_args!("world: {key} is removed"));
            self.objects.remove(key);
            if self.has_lost_data {
                self.highest.remove(key);
            }
            return Ok(());
        };
        self.trace.note(format_args!("world: {key} is {version:?}"));
        self.objects.insert(key.clone(), Object { version, mark, index: self.writes });
        self.ever.insert((key.clone(), version.serial));
        if key.scope.as_str() == DIRECT {
            let highest = self.highest.entry(key.clone()).or_default();
            self.trace.require(version.serial >= *highest, || format!("{key} has gone back from {highest}"));
            *highest = version.serial;
        }
        let broken = self.objects.values().filter(|object| object.version.is_bad).count();
        self.trace.require(broken <= BATCH, || format!("{broken} nodes have a bad version"));
        Ok(())
    }
}

pub(crate) struct Keeper {
    pub(crate) world: Arc<Mutex<World>>,
    pub(crate) images: Arc<Resources<Image>>,
    /// A process that is frozen makes no calls to the world either.
    pub(crate) connection: Arc<FakeClient>,
}

pub(crate) struct Seen {
    key: Key,
    object: Option<Object>,
    stamp: Stamp,
}

pub(crate) struct Write(Option<Version>);

impl std::fmt::Display for Write {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "write {:?}", self.0)
    }
}

impl Keeper {
    async fn travel(&self) -> Result<(), Fault> {
        sleep(CALL).await;
        self.connection.until_released().await;
        if self.world.lock().is_down { Err(Fault::passing(Reason::ConsulUnreachable, "it is down")) } else { Ok(()) }
    }
}

impl Reconciler for Keeper {
    type Kind = Image;
    type Seen = Seen;
    type Step = Write;

    async fn observe(&self, goal: &Goal<ImageSpec>, _: &Waker) -> Result<Seen, Fault> {
        self.travel().await?;
        let object = self.world.lock().objects.get(&goal.key).copied();
        self.travel().await?;
        if let Some(object) = object {
            self.images.world_shows(&goal.key, object.mark)?;
        }
        Ok(Seen { key: goal.key.clone(), object, stamp: self.images.stamp(&goal.key).unwrap_or_default() })
    }

    fn plan(goal: &Goal<ImageSpec>, seen: &Seen) -> Result<Plan<Write, ImageResult>, Fault> {
        match goal.wanted().and_then(Version::of) {
            wanted if wanted != seen.object.map(|object| object.version) => Ok(Plan::Do(vec![Write(wanted)])),
            None => Ok(Plan::Gone),
            Some(Version { is_bad: true, .. }) => Err(Fault::stalled(Reason::TokenNotFound, "it is a bad version")),
            Some(Version { serial, .. }) => {
                let (image, skipped) = (serial.to_string(), Vec::new());
                let result = ImageResult {
                    image,
                    version: None,
                    consul_version: None,
                    source: Source::Spec,
                    verified: false,
                    skipped,
                };
                Ok(Plan::Ready(result, Vec::new()))
            }
        }
    }

    async fn apply(&self, seen: &mut Seen, Write(version): Write) -> Result<(), Fault> {
        self.travel().await?;
        self.world.lock().write(&seen.key, seen.object, version.map(|version| (version, seen.stamp)))?;
        self.travel().await
    }
}
