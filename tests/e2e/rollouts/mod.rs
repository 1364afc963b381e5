//! Rollouts. Most are of images, so that one real resolver answers for every node.

mod faults;
mod nodes;
mod traffic;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures::StreamExt;
use parking_lot::Mutex;
use pillion_tests::subjects::Rollout;
use pillion_tests::{FakeNodes, Service, World, assert_has, fault_suites};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

fault_suites!(Rollout);

const KEY: &str = "rollout.shop.envoy";
const NODES: usize = 50;
const BATCH: usize = 12;
/// The meta `late` is no platform on this node, and `never` is none on any.
const ODD_NODE: usize = 30;

/// Makes a spec whose images are `1.30.VERSION`, for the platform that the meta `platform_key` holds.
pub(crate) fn spec(version: usize, platform_key: &str) -> Value {
    let image = json!({"platform": format!("${{node.meta.{platform_key}}}"), "versions": [format!("1.30.{version}")], "verify": "off"});
    json!({"nodes": {}, "template": {"kind": "image", "name": "envoy", "spec": image}})
}

fn file(spec: &Value) -> String {
    json!({"kind": "rollout", "scope": "shop", "name": "envoy", "labels": {"repo": "shop"}, "spec": spec}).to_string()
}

fn counts(status: &Value) -> [u64; 4] {
    ["nodes", "updated", "ready", "failed"].map(|count| status["result"][count].as_u64().unwrap())
}

/// What a bystander on the bus has seen of the nodes' images.
#[derive(Default)]
struct Observed {
    last_ready_digest: HashMap<String, String>,
    /// These nodes have been sent a message that is not yet `ready`, with this digest.
    unready: HashMap<String, String>,
    most_unready: usize,
    /// Each body that was sent, and to which node.
    sent: Vec<(String, String)>,
}

impl Observed {
    fn take(&mut self, subject: &str, body: &[u8]) {
        let node = subject.split('.').nth(3).unwrap().to_owned();
        if subject.starts_with("pillion.desired.") {
            let digest = pillion_sys::sha256(body)[..16].to_owned();
            self.sent.push((String::from_utf8_lossy(body).into(), node.clone()));
            if self.last_ready_digest.get(&node) != Some(&digest) {
                self.unready.insert(node, digest);
            }
            self.most_unready = self.most_unready.max(self.unready.len());
            return;
        }
        let status: Value = serde_json::from_slice(body).unwrap();
        let digest = status["digest"].as_str().unwrap_or_default().to_owned();
        self.last_ready_digest.remove(&node);
        if status["state"] == "ready" {
            self.unready.retain(|its_node, its_digest| (its_node, &*its_digest) != (&node, &digest));
            self.last_ready_digest.insert(node, digest);
        }
    }

    fn reached_by(&self, version: usize) -> usize {
        let with_it = self.sent.iter().filter(|(body, _)| body.contains(&format!("\"1.30.{version}\"")));
        BTreeSet::from_iter(with_it.map(|(_, node)| node)).len()
    }
}

/// Fifty fake nodes on which version 0 is ready.
struct Site {
    rollout: Service,
    resolver: Service,
    nodes: FakeNodes,
    observed: Arc<Mutex<Observed>>,
    _observer: AbortOnDropHandle<()>,
    world: World,
}

impl Site {
    async fn start() -> Self {
        let world = World::new().await;
        let late = |index| if index == ODD_NODE { "no platform" } else { "linux/amd64" };
        let meta = |index| json!({"good": "linux/arm64", "late": late(index), "never": "no platform"});
        let nodes = FakeNodes::start(&world, NODES, meta).await;
        let (observed, _observer) = observe(&world).await;
        let quiet = |name| world.service(name, &[name]).with("PILLION_RESYNC", "1m");
        let (resolver, rollout) = (quiet("resolver").up().await, quiet("rollout").up().await);
        world.bus.apply_until(KEY, &spec(0, "good"), "ready").await;
        Self { rollout, resolver, nodes, observed, _observer, world }
    }

    async fn assert_all_have(&self, version: usize) {
        for node in (0..NODES).map(FakeNodes::name) {
            let status = self.world.bus.status(&format!("image.{node}.envoy")).await.unwrap();
            assert_eq!(status["state"], "ready", "{status}");
            assert!(status["result"]["image"].as_str().unwrap().ends_with(&format!(":v1.30.{version}")), "{status}");
        }
        let most = self.observed.lock().most_unready;
        assert!((2..=BATCH).contains(&most), "{most} nodes were changing at once");
    }
}

async fn observe(world: &World) -> (Arc<Mutex<Observed>>, AbortOnDropHandle<()>) {
    let mut messages = world.bus.0.subscribe("pillion.*.image.>").await.unwrap();
    // A reply proves that the server has the subscription.
    world.bus.stream("PILLION_DESIRED").await;
    let observed = Arc::<Mutex<Observed>>::default();
    let shared = observed.clone();
    let observer = tokio::spawn(async move {
        while let Some(message) = messages.next().await {
            shared.lock().take(&message.subject, &message.payload);
        }
    });
    (observed, AbortOnDropHandle::new(observer))
}

#[tokio::test]
async fn over_fifty_nodes_a_good_change_reaches_all_and_a_bad_one_reaches_one() {
    let site = Site::start().await;
    let apply = async |spec| site.world.cli(&["apply", "-f", "-", "--wait", "-o", "json"], &file(&spec)).await;
    assert_eq!(counts(&apply(spec(1, "good")).await.exits(0).json()[0]), [50, 50, 50, 0]);
    site.assert_all_have(1).await;

    let failed = apply(spec(2, "never")).await.exits(1).json()[0].take();
    assert_eq!((&failed["reason"], counts(&failed)), (&"RolloutReverted".into(), [50, 0, 0, 1]));
    assert_has(&failed["message"], "reverted, since the node `n0000` failed: InvalidMessage: spec.platform");
    assert_eq!(site.observed.lock().reached_by(2), 1);
    site.assert_all_have(1).await;

    assert_has(apply(spec(3, "late")).await.exits(1).out, "the node `n0030` failed");
    assert_eq!(site.observed.lock().reached_by(3), 1 + 3 * BATCH);
    site.assert_all_have(1).await;

    let sent = site.observed.lock().sent.len();
    site.world.cli(&["rollback", "rollout", "shop", "envoy", "--wait"], "").await.exits(0);
    assert_eq!(site.observed.lock().sent.len(), sent);
}

#[tokio::test]
async fn a_node_that_misses_its_deadline_halts_the_change_and_a_wait_shows_the_progress() {
    let site = Site::start().await;
    let mut slow = spec(1, "good");
    slow["template"]["spec"]["verify"] = "require".into();
    slow["template"]["spec"]["image"] = "127.0.0.1:1/envoy:v${NOMAD_envoy_version}".into();
    (slow["deadline"], slow["on_failure"]) = ("5s".into(), "halt".into());
    let waited = site.world.cli(&["apply", "-f", "-", "--wait"], &file(&slow)).await.exits(1);
    assert_has(&waited.err, "RollingOut: 0 of 50 nodes ready; waiting for `n0000`");
    assert_has(&waited.out, "halted, since the node `n0000` failed: RegistryUnreachable: not ready within 5s");
    assert_eq!(site.observed.lock().reached_by(1), 1);

    site.world.cli(&["rollback", "rollout", "shop", "envoy", "--wait"], "").await.exits(0);
    site.assert_all_have(0).await;
}

#[tokio::test]
async fn a_silent_node_is_passed_over_and_is_no_success_until_it_is_forgotten() {
    let mut site = Site::start().await;
    site.rollout.stop().await;
    site.rollout.set("PILLION_RESYNC", "500ms");
    site.rollout.start();
    site.rollout.more_passes().await;
    site.nodes.kill(0);
    let silent = site.world.bus.status_where(KEY, |status| status["reason"] == "NodeSilent").await;
    assert_eq!(counts(&silent), [50, 50, 49, 0]);
    let changed = site.world.bus.apply_until(KEY, &spec(1, "good"), "NodeSilent").await;
    assert_has(&changed["message"], "`n0000`");
    assert_eq!((counts(&changed), site.observed.lock().reached_by(1)), ([50, 49, 49, 0], 49));

    site.world.cli(&["node", "forget", "n0000", "--yes"], "").await.exits(0);
    assert_eq!(counts(&site.world.bus.status_where(KEY, |status| status["state"] == "ready").await), [49, 49, 49, 0]);
    site.world.cli(&["status"], "").await.exits(0);
}
