//! Seeded rewinds of NATS to earlier copies, with every kind in use, and each service running, stopped or restarted
//! across them. `PILLION_REWINDS` and `PILLION_REWINDS_SEED` set their number and the first seed. The plugin is a fake.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fastrand::Rng;
use pillion_sys::mounts;
use pillion_tests::subjects::Form::{self, First, Second};
use pillion_tests::subjects::{Bootstrap, Ingress, Node, Resolver};
use pillion_tests::{Sent, Service, Storage, Subject, eventually, setting};
use serde_json::{Value, json};

use crate::volumes::{ON_A, ON_B};
use crate::workloads::images::busybox;
use crate::workloads::site::{Site, is_lacking, output};

const WORKLOAD: &str = "workload.n2.job";
const VOLUME: &str = "volume.disk.spare";
const KEYS: [&str; 8] = [Resolver::KEY, Bootstrap::KEY, Ingress::KEY, Node::KEY, WORKLOAD, VOLUME, ON_A, ON_B];
/// `None` is a tombstone. A claim's first form is published, and its second released.
const FORMS: [Option<Form>; 3] = [Some(First), Some(Second), None];
const REWINDS_A_SEED: u64 = 5;

/// The last message of each resource.
type Messages = BTreeMap<&'static str, (Option<Form>, Sent)>;

/// Fields are dropped in this order, so the directory goes last.
struct Fleet {
    resolver: Resolver,
    bootstrap: Bootstrap,
    ingress: Ingress,
    node: Node,
    /// With its own node agent, since the other node is drained at times.
    runner: [Service; 2],
    site: Site,
    storage: Storage,
    /// What the stream has.
    stored: Messages,
    /// What the users have asked for, whatever the stream has lost.
    wanted: Messages,
    copies: Vec<(PathBuf, Messages)>,
}

fn rival_of(key: &str) -> Option<&'static str> {
    [(ON_A, ON_B), (ON_B, ON_A)].into_iter().find(|(claim, _)| *claim == key).map(|(_, rival)| rival)
}

impl Fleet {
    async fn start() -> Option<Self> {
        let mut storage = Storage::start().await.filter(|_| !is_lacking())?;
        let world = &mut storage.world;
        let (resolver, bootstrap) = (Resolver::start(world).await, Bootstrap::start(world).await);
        let (ingress, node) = (Ingress::start(world).await, Node::start(world).await);
        let site = Site::new(world, "n2").await;
        let agent = world.service("agent", &["node", "--node", "n2"]).with("PILLION_STATE_DIR", site.state.display());
        let runner = futures::join!(site.runner(world).with("PILLION_RESYNC", "1s").up(), agent.up()).into();
        let (stored, wanted, copies) = Default::default();
        Some(Self { resolver, bootstrap, ingress, node, runner, site, storage, stored, wanted, copies })
    }

    fn services(&mut self) -> Vec<&mut Service> {
        let subjects =
            [self.resolver.services(), self.bootstrap.services(), self.ingress.services(), self.node.services()];
        let nodes = self.storage.nodes.values_mut().map(|machine| &mut machine.service);
        subjects
            .into_iter()
            .flatten()
            .chain([&mut self.storage.controller])
            .chain(nodes)
            .chain(&mut self.runner)
            .collect()
    }

    /// How long the workload's task sleeps, which tells it from every other process.
    fn seconds(&self, form: Form) -> String {
        format!("{}000{}", self.site.bridge.trim_start_matches("pt"), form as u8)
    }

    fn spec(&self, key: &str, form: Form) -> Value {
        match key {
            Resolver::KEY => Resolver::spec(form),
            Bootstrap::KEY => Bootstrap::spec(form),
            Ingress::KEY => Ingress::spec(form),
            Node::KEY => Node::spec(form),
            WORKLOAD => {
                let config = json!({"command": busybox(), "args": ["sleep", self.seconds(form)]});
                json!({"tasks": [{"name": "main", "driver": "exec", "config": config, "kill_timeout": "0s"}]})
            }
            VOLUME => json!({"external_id": format!("{form:?}"), "access_mode": "single-node-writer"}),
            _ => json!({"volume": "v", "want": if form == First { "published" } else { "released" }}),
        }
    }

    fn is_mounted(&self, claim: &str) -> bool {
        let root = self.storage.world.path(if claim == ON_A { "a.root/disk/claims" } else { "b.root/disk/claims" });
        !mounts::under(&root).unwrap().is_empty()
    }

    async fn check(&self, key: &str, form: Option<Form>) -> Result<(), String> {
        let world = &self.storage.world;
        let is_right = match key {
            Resolver::KEY => return self.resolver.check(world, form).await,
            Bootstrap::KEY => return self.bootstrap.check(world, form).await,
            Ingress::KEY => return self.ingress.check(world, form).await,
            Node::KEY => return self.node.check(world, form).await,
            WORKLOAD => [First, Second].into_iter().all(|each| {
                output(&format!("pgrep --full sleep.{}$", self.seconds(each))).lines().count()
                    == usize::from(form == Some(each))
            }),
            VOLUME => true,
            claim => self.is_mounted(claim) == (form == Some(First)),
        };
        is_right.then_some(()).ok_or_else(|| format!("the world is not as {form:?} leaves it"))
    }

    async fn send(&mut self, key: &'static str, form: Option<Form>) {
        let sent = self.storage.world.bus.post(key, form.map(|form| self.spec(key, form)).as_ref()).await;
        println!("  {key} {form:?} {}", sent.generation);
        self.stored.insert(key, (form, sent.clone()));
        self.wanted.insert(key, (form, sent));
    }

    /// Whether the status says that the stream's message is carried out, or that it waits for the other claim.
    fn is_met(&self, key: &str, status: &Value) -> bool {
        let (form, sent) = &self.stored[key];
        let state = if form.is_some() || key == Node::KEY { "ready" } else { "deleted" };
        let waits = status["reason"] == "VolumeInUse" && rival_of(key).is_some_and(|rival| self.is_mounted(rival));
        sent.is_answered_by(status) && (status["state"] == state || waits)
    }

    /// What the world should be like, by a status that [`Self::is_met`].
    fn form_by(&self, key: &str, status: &Value) -> Option<Form> {
        self.stored[key].0.filter(|_| status["reason"] != "VolumeInUse")
    }

    /// The world must be right as soon as the status says so.
    async fn settle(&self, key: &str) {
        let status = self.storage.world.bus.status_where(key, |status| self.is_met(key, status)).await;
        let check = async || self.check(key, self.form_by(key, &status)).await;
        // A claim that waits may get its turn at any moment, and a task is ready just before its `exec`.
        match (&status["reason"], key) {
            (Value::String(_), _) => {}
            (_, WORKLOAD) => eventually("the task", check).await,
            _ => check().await.unwrap_or_else(|problem| panic!("{key}: {problem}, but the status is {status}")),
        }
    }

    async fn copy(&mut self) {
        println!("  copy {}", self.copies.len());
        self.copies.push((self.storage.world.copy_nats().await, self.stored.clone()));
    }

    /// Some changes, with copies taken between them and in the middle of them.
    async fn live(&mut self, rng: &mut Rng) {
        for _ in 0..rng.usize(1..8) {
            let (key, form) = (KEYS[rng.usize(..KEYS.len())], FORMS[rng.usize(..3)]);
            let rival = rival_of(key).filter(|rival| form == Some(First) && self.is_mounted(rival));
            for (key, form) in rival.map(|rival| (rival, FORMS[rng.usize(1..3)])).into_iter().chain([(key, form)]) {
                let moment = rng.u8(..4);
                if moment == 0 {
                    self.copy().await;
                }
                self.send(key, form).await;
                if moment == 1 {
                    self.copy().await;
                }
                self.settle(key).await;
            }
        }
    }

    /// Gives the resources that were sent a message afterwards, and whether each of [`Self::services`] ran throughout.
    async fn rewind(&mut self, rng: &mut Rng) -> (Vec<&'static str>, Vec<bool>) {
        // A later copy would be of a history that no longer leads here.
        self.copies.truncate(rng.usize(1..=self.copies.len()));
        let (copy, stored) = self.copies.last().unwrap().clone();
        let for_all = rng.u8(..4);
        // 0 runs throughout, 1 is restarted with NATS, and 2 is stopped until after the next messages.
        let fates = Vec::from_iter(self.services().iter().map(|_| if for_all < 3 { for_all } else { rng.u8(..3) }));
        println!("rewind to copy {}, services {fates:?}", self.copies.len() - 1);
        self.services().into_iter().zip(&fates).filter(|(_, fate)| **fate > 0).for_each(|(service, _)| service.kill());
        self.storage.plugin.take_calls();
        self.storage.world.rewind_nats(&copy).await;
        self.stored = stored;
        if for_all > 0 {
            self.storage.world.bus.expire_leases().await;
        }
        self.services()
            .into_iter()
            .zip(&fates)
            .filter(|(_, fate)| **fate == 1)
            .for_each(|(service, _)| service.start());

        // In the order of the lost messages, so that sequences are often used again for the same resource.
        let mut later = Vec::from_iter(KEYS.into_iter().filter(|_| rng.u8(..3) == 0));
        later.sort_by_key(|key| (self.wanted[key] == self.stored[key], self.wanted[key].1.generation));
        for key in &later {
            self.send(key, FORMS[rng.usize(..3)]).await;
        }
        self.services()
            .into_iter()
            .zip(&fates)
            .filter(|(_, fate)| **fate == 2)
            .for_each(|(service, _)| service.start());
        (later, fates.iter().map(|fate| *fate == 0).collect())
    }

    /// For a resource with no message since: it is left as it was, and says so, or its old message is truly carried out.
    async fn judge(&self, key: &str, may_go_back: bool) -> Result<(), String> {
        let (status, newest) = (self.storage.world.bus.status(key).await?, self.wanted[key].0);
        let is_lost = self.wanted[key] != self.stored[key];
        let judged = match status["reason"].as_str() {
            Some("Rewound") if is_lost => self.check(key, newest).await,
            _ if !self.is_met(key, &status) => Err("it is not settled".into()),
            _ if self.stored[key].0 != newest && !may_go_back => Err("it was undone".into()),
            _ => self.check(key, self.form_by(key, &status)).await,
        };
        judged.map_err(|problem| format!("{key}: {problem}; it was {newest:?}, and the status is {status}"))
    }

    async fn round(&mut self, rng: &mut Rng) {
        self.live(rng).await;
        let holder = [ON_A, ON_B].into_iter().find(|claim| self.is_mounted(claim));
        let (later, ran) = self.rewind(rng).await;
        for service in self.services() {
            service.ready().await;
        }
        for key in &later {
            self.settle(key).await;
        }
        self.storage.more_sweeps("a").await;
        for key in KEYS.into_iter().filter(|key| !later.contains(key)) {
            // A cluster service that was restored along with NATS knows only what the world shows.
            let may_go_back = match key {
                Resolver::KEY => !ran[0],
                Ingress::KEY => !ran[2] && self.wanted[key].0.is_none(),
                Node::KEY | Bootstrap::KEY | WORKLOAD => false,
                _ => !ran[4] && holder != Some(key),
            };
            eventually("a true status", async || self.judge(key, may_go_back).await).await;
        }
        if let Some(claim) = holder.filter(|claim| self.wanted[claim].0 == Some(First)) {
            let (calls, node) = (self.storage.plugin.take_calls(), claim.split('.').nth(1).unwrap());
            assert!(
                self.is_mounted(claim) && !calls.contains(&format!("unpublish@{node}")),
                "{claim} lost its mount: {calls}"
            );
        }
        self.catch_up().await;
        assert_eq!(self.storage.plugin.state().violations, [""; 0]);
    }

    /// Sends again what was lost, as the manual says. Of two claims that want the volume, one gives way.
    async fn catch_up(&mut self) {
        for key in KEYS.into_iter().filter(|key| self.wanted[key] != self.stored[key]).collect::<Vec<_>>() {
            self.send(key, self.wanted[key].0).await;
        }
        if [ON_A, ON_B].iter().all(|claim| self.wanted[claim].0 == Some(First)) {
            self.send(ON_A, None).await;
        }
        for key in KEYS {
            self.storage
                .world
                .bus
                .status_where(key, |status| self.is_met(key, status) && status["reason"].is_null())
                .await;
            self.settle(key).await;
        }
    }
}

#[tokio::test]
async fn no_rewind_gives_two_writers_removes_a_live_mount_drops_a_message_or_reports_falsely() {
    let (first, seeds) = (setting("PILLION_REWINDS_SEED", 1), setting("PILLION_REWINDS", 5).div_ceil(REWINDS_A_SEED));
    for seed in first..first + seeds {
        println!("seed {seed}");
        let (Some(mut fleet), mut rng) = (Fleet::start().await, Rng::with_seed(seed)) else { return };
        for key in KEYS {
            fleet.send(key, if key == ON_B { None } else { Some(First) }).await;
            fleet.settle(key).await;
        }
        fleet.copy().await;
        for _ in 0..REWINDS_A_SEED {
            fleet.round(&mut rng).await;
        }
    }
    println!("{} rewinds", seeds * REWINDS_A_SEED);
}
