//! The smallest reconciler that has a world: it keeps `image` resources as objects that are written conditionally, and
//! that carry the stamp of their message as a mark.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::fake::FakeClient;
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Runtime, Selector, Waker};
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec, Source};
use pillion_schemas::{Fault, Key, Reason, Stamp};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Stage;
use super::rollouts::BATCH;
use crate::ledger::Ledger;
use crate::trace::Trace;

const CALL: Duration = Duration::from_millis(3);
/// The publisher sends resources with this prefix itself. The others are a rollout's children.
pub(super) const DIRECT: &str = "image.direct.";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Version {
    pub(super) serial: u64,
    /// A bad version can be written, and then does not work.
    pub(super) is_bad: bool,
}

impl Version {
    pub(super) fn spec(self) -> Value {
        json!({"versions": [format!("1.{}.{}", u8::from(self.is_bad), self.serial)]})
    }

    pub(super) fn in_text(text: &str) -> Option<Self> {
        Some(Self { serial: text.rsplit('.').next()?.parse().ok()?, is_bad: text.starts_with("1.1.") })
    }

    fn of(spec: &ImageSpec) -> Option<Self> {
        Self::in_text(&spec.versions.as_ref()?.first()?.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Object {
    version: Version,
    mark: Stamp,
    index: u64,
}

pub(super) struct World {
    trace: Trace,
    ledger: Arc<Mutex<Ledger>>,
    objects: BTreeMap<String, Object>,
    pub(super) writes: u64,
    pub(super) is_down: bool,
}

impl World {
    pub(super) fn new(Stage { trace, ledger, .. }: &Stage) -> Self {
        Self { trace: trace.clone(), ledger: ledger.clone(), objects: BTreeMap::new(), writes: 0, is_down: false }
    }

    pub(super) fn version_of(&self, key: &str) -> Option<Version> {
        self.objects.get(key).map(|object| object.version)
    }

    fn write(&mut self, key: &Key, seen: Option<Object>, next: Option<(Version, Stamp)>) -> Result<(), Fault> {
        let key = key.to_string();
        if self.objects.get(&key) != seen.as_ref() {
            return Err(Fault::passing(Reason::NotConverging, "it has changed meanwhile"));
        }
        self.writes += 1;
        match next {
            Some((version, mark)) => self.objects.insert(key.clone(), Object { version, mark, index: self.writes }),
            None => self.objects.remove(&key),
        };
        let version = self.version_of(&key);
        // A rollout's children go back when it reverts.
        if key.starts_with(DIRECT) {
            self.ledger.lock().show(&key, version.map(|version| version.serial));
        } else {
            self.trace.note(format_args!("world: {key} is {version:?}"));
        }
        let broken = self.objects.values().filter(|object| object.version.is_bad).count();
        self.trace.require(broken <= BATCH, || format!("{broken} nodes have a bad version"));
        Ok(())
    }
}

pub(super) async fn serve(
    runtime: &Runtime,
    world: Arc<Mutex<World>>,
    connection: Arc<FakeClient>,
) -> anyhow::Result<()> {
    let mut manager = runtime.cluster_manager("all");
    let images = manager.resources::<Image>(&Selector::All)?;
    manager.reconcile(images.clone(), Keeper { world, images, connection });
    manager.run().await
}

struct Keeper {
    world: Arc<Mutex<World>>,
    images: Arc<Resources<Image>>,
    /// A process that is frozen makes no calls to the world either.
    connection: Arc<FakeClient>,
}

struct Seen {
    key: Key,
    object: Option<Object>,
    stamp: Stamp,
}

struct Write(Option<Version>);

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
        let object = self.world.lock().objects.get(&goal.key.to_string()).copied();
        self.travel().await?;
        if let Some(object) = object {
            self.images.check_goal_against(&goal.key, object.mark)?;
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
