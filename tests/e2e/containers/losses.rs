//! Faults in which NATS loses data: all of it, or the latest.

use std::path::Path;
use std::time::{Duration, SystemTime};

use pillion_stack::docker::output_of;
use pillion_tests::{eventually, until};
use serde_json::{Value, json};
use tokio::process::Command;

use super::damage::IN_THE_BUCKET;
use super::faults::{LEADER, LONG, SERVERS, Striker};
use super::publisher::{Kind, Resource};

const STREAMS: [&str; 4] = ["KV_pillion_status", "KV_pillion_state", "KV_pillion_leases", "PILLION_DESIRED"];
const ON_NODES: [&str; 5] = ["node", "bootstrap", "csi-node", "csi-node-2", "workload"];
const HOUR: Duration = Duration::from_hours(1);

/// Of whoever makes the streams anew.
#[derive(Clone, Copy, Debug)]
pub(super) enum Clock {
    Right,
    Fast,
    Slow,
}

/// What the services do across a rewind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Services {
    Running,
    Restarted,
}

async fn copy_tree(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    output_of(Command::new("cp").arg("-a").args([from, to]), b"").await.unwrap();
}

impl Striker<'_> {
    pub(super) async fn lose_data(&self, clock: Clock, lasting: Duration) {
        let (_alone, bus) = (self.alone(&[LEADER]).await, &self.rig.bus);
        let configs =
            futures::future::join_all(STREAMS.map(async |name| bus.stream(name).await["config"].take())).await;
        let wipe = async {
            for server in SERVERS {
                std::fs::remove_dir_all(self.rig.disk(server).join("jetstream")).unwrap();
            }
            self.losses.count.update(|count| count + 1);
            self.losses.may_need_adoption.set(true);
            tokio::time::sleep(lasting).await;
        };
        self.between(["kill", "start"], &SERVERS, wipe).await;
        let wrong_time = match clock {
            Clock::Right => None,
            Clock::Fast => Some(SystemTime::now() + HOUR),
            Clock::Slow => Some(SystemTime::now() - HOUR),
        };
        let first = wrong_time.map(|time| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_micros() as u64);
        if let Some(first) = first {
            futures::future::join_all(configs.into_iter().map(|config| self.begin_stream(config, first))).await;
        }
        eventually("`pillion setup`", async || {
            let setup = self.rig.cli("admin", &["setup", "--replicas", "3"]).await;
            if setup.code == Some(0) { Ok(()) } else { Err(setup) }
        })
        .await;
        let made = bus.stream("PILLION_DESIRED").await;
        assert!(first.is_none_or(|first| made["config"]["first_seq"] == first), "{made}");
    }

    /// Takes the first step of `pillion setup`, the only one that reads the clock. Anyone may then finish it.
    async fn begin_stream(&self, mut config: Value, first: u64) {
        let name = config["name"].as_str().unwrap().to_owned();
        (config["first_seq"], config["subjects"]) = (first.into(), json!([format!("pillion.rpc.setup.{name}")]));
        config["republish"].take();
        eventually(&name, async || {
            let subject = format!("$JS.API.STREAM.CREATE.{name}");
            let made = self.rig.bus.request(&subject, config.to_string().as_bytes()).await?;
            if made["error"].is_null() { Ok(()) } else { Err(made.to_string()) }
        })
        .await;
    }

    /// Copies the three stores, lets changes go on, and puts the copies back.
    pub(super) async fn rewind(&self, services: Services, lasting: Duration) {
        let _no_damage = self.only_copy.write().await;
        let mut targets = Vec::from_iter(IN_THE_BUCKET.iter().flat_map(|(_, replicas, _)| *replicas));
        targets.extend(ON_NODES.into_iter().filter(|_| services == Services::Restarted));
        // Replicas that are to keep running must not be restarted by another fault, or they would know less.
        let (_servers, alone) = (self.alone(&[LEADER]).await, self.alone(&targets).await);
        self.until_all_are_sent().await;

        let places = SERVERS
            .map(|server| self.rig.disk(server))
            .map(|disk| (disk.join("jetstream"), disk.with_extension("copy")));
        let kept = Vec::from_iter(self.resources.iter().map(Resource::acknowledged_serial));
        let copy = futures::future::join_all(places.iter().map(|(store, copy)| copy_tree(store, copy)));
        self.between(["pause", "unpause"], &SERVERS, copy).await;
        let acknowledged = || self.resources.iter().map(Resource::acknowledged_serial).sum::<usize>();
        let enough = acknowledged() + self.resources.len();
        tokio::time::sleep(lasting).await;
        until("messages to lose", async || acknowledged() >= enough).await;

        let restore = async {
            futures::future::join_all(places.iter().map(|(store, copy)| copy_tree(copy, store))).await;
            self.losses.count.update(|count| count + 1);
            self.losses.is_unannounced.set(true);
            // These kinds have their records in NATS.
            let is_forgotten = |resource: &Resource| matches!(resource.kind, Kind::Ingress | Kind::Claim);
            for (resource, kept) in self.resources.iter().zip(kept) {
                if services == Services::Restarted && is_forgotten(resource) {
                    resource.history.borrow_mut().forget_since(kept);
                }
            }
        };
        let restarted = targets.into_iter().filter(|_| services == Services::Restarted);
        self.between(["kill", "start"], &Vec::from_iter(SERVERS.into_iter().chain(restarted)), restore).await;
        let _alone = (services == Services::Running).then_some(alone);
        // Time for the services to act on what is left. New replicas first wait for the old leases to run out.
        self.leader().await;
        tokio::time::sleep(if services == Services::Running { LONG / 4 } else { LONG }).await;
        self.losses.is_unannounced.set(false);
        self.until_all_are_sent().await;
    }

    /// Since the last loss.
    async fn until_all_are_sent(&self) {
        for resource in self.resources {
            until(&format!("a receipt for {}", resource.key), async || resource.receipt(&self.losses).is_some()).await;
        }
    }
}
