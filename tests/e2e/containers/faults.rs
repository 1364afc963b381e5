//! What the fault suite does to the containers.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use fastrand::Rng;
use pillion_stack::docker::{docker, output_of};
use pillion_tests::eventually;
use tokio::process::Command;
use tokio::sync::{Mutex, MutexGuard, RwLock};

use super::losses::{Clock, Services};
use super::publisher::{Losses, Resource};
use super::rig::Rig;

/// As many as CI runs.
pub(super) const SHORT_RUN: usize = 48;
pub(super) const SERVERS: [&str; 3] = ["nats-1", "nats-2", "nats-3"];
/// Whichever server leads the stream of desired state.
pub(super) const LEADER: &str = "nats";
/// Longer than a lease, and than NATS takes to give up on a silent client.
pub(super) const LONG: Duration = Duration::from_secs(18);

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Kill(&'static str),
    Freeze(&'static str),
    Partition(&'static str),
    FillDisk(&'static str),
    LoseQuorum,
    LoseData(Clock),
    Rewind(Services),
    /// With the seed that picks the records, and what is done to them.
    Damage(&'static str, u64),
    RestartAllInTurn,
}

/// Every fault once, shuffled, each with how long it lasts.
pub(super) fn deck(rng: &mut Rng) -> Vec<(Fault, Duration)> {
    let mut faults = vec![Fault::LoseQuorum, Fault::RestartAllInTurn];
    let cluster = ["resolver-1", "resolver-2", "ingress-1", "ingress-2", "csi-controller-1", "csi-controller-2"];
    for target in cluster.into_iter().chain([
        "monitor",
        "node",
        "bootstrap",
        "csi-node",
        "csi-node-2",
        "workload",
        "consul",
        LEADER,
    ]) {
        faults.extend([Fault::Kill, Fault::Freeze, Fault::Partition].map(|fault| fault(target)));
    }
    faults.extend([Fault::Kill("csi-plugin"), Fault::Freeze("csi-plugin-2")]);
    faults.extend([LEADER, "node", "bootstrap", "csi-node"].map(Fault::FillDisk));
    rng.shuffle(&mut faults);

    // A short run has all of these. The clocks stay in this order, so that the sequences fall twice.
    let mut losses = Vec::from([Clock::Fast, Clock::Right, Clock::Slow].map(Fault::LoseData));
    let with_records = ["resolver", "ingress", "csi-controller", "node", "bootstrap", "csi-node", "workload"];
    let damage = with_records.map(|service| Fault::Damage(service, rng.u64(..)));
    for fault in [Services::Running, Services::Restarted].map(Fault::Rewind).into_iter().chain(damage) {
        losses.insert(rng.usize(..=losses.len()), fault);
    }
    let mut places = rng.choose_multiple(0..SHORT_RUN, losses.len());
    places.sort_unstable();
    places.into_iter().zip(losses).for_each(|(place, fault)| faults.insert(place, fault));

    let lasting = |fault| (fault, if rng.u8(..8) == 0 { LONG } else { Duration::from_millis(rng.u64(200..3000)) });
    faults.into_iter().map(lasting).collect()
}

pub(super) struct Striker<'a> {
    pub(super) rig: &'a Rig,
    pub(super) resources: &'a [Resource],
    pub(super) losses: Losses,
    /// One fault at a time on each target. The NATS servers are one target.
    locks: BTreeMap<&'a str, Mutex<()>>,
    /// Damage and a rewind must not meet: each leaves one copy of a message, which the other would take.
    pub(super) only_copy: RwLock<()>,
}

impl<'a> Striker<'a> {
    pub(super) fn new(rig: &'a Rig, resources: &'a [Resource]) -> Self {
        let targets = rig.containers.keys().map(String::as_str).filter(|name| !SERVERS.contains(name));
        let locks = targets.chain([LEADER]).map(|name| (name, Mutex::new(()))).collect();
        Self { rig, resources, losses: Losses::default(), locks, only_copy: RwLock::default() }
    }

    /// Whoever takes several takes [`LEADER`] first, so none can wait for each other.
    pub(super) async fn alone(&self, targets: &[&str]) -> Vec<MutexGuard<'_, ()>> {
        let mut guards = Vec::new();
        for target in targets {
            guards.push(self.locks[*target].lock().await);
        }
        guards
    }

    /// Makes the fault, lets it last, and ends it.
    pub(super) async fn strike(&self, fault: Fault, lasting: Duration) {
        let target = match fault {
            Fault::Kill(target) | Fault::Freeze(target) | Fault::Partition(target) | Fault::FillDisk(target) => target,
            Fault::LoseQuorum => LEADER,
            Fault::LoseData(clock) => return self.lose_data(clock, lasting).await,
            Fault::Rewind(services) => return self.rewind(services, lasting).await,
            Fault::Damage(service, seed) => return self.damage(service, Rng::with_seed(seed)).await,
            Fault::RestartAllInTurn => return self.restart_all().await,
        };
        let _alone = self.locks[target].lock().await;
        let service = if target == LEADER { self.leader().await } else { target };
        let outage = async || tokio::time::sleep(lasting).await;
        match fault {
            Fault::Kill(_) => self.between(["kill", "start"], &[service], outage()).await,
            Fault::Freeze(_) => self.between(["pause", "unpause"], &[service], outage()).await,
            Fault::Partition(_) => self.partition(service, outage()).await,
            Fault::FillDisk(_) => {
                let filler = self.rig.disk(service).join("filler");
                let mut file = std::fs::File::create(&filler).unwrap();
                while file.write_all(&[0; 1 << 16]).is_ok() {}
                outage().await;
                drop(file);
                std::fs::remove_file(filler).unwrap();
                // A server that has run out of space keeps JetStream off until it is restarted.
                if target == LEADER {
                    self.docker("restart", &[service]).await;
                }
            }
            Fault::LoseQuorum => {
                let other = SERVERS.into_iter().find(|server| *server != service).unwrap();
                self.between(["kill", "start"], &[service, other], outage()).await;
            }
            _ => unreachable!("it has no one target"),
        }
    }

    async fn restart_all(&self) {
        for service in self.rig.containers.keys().map(String::as_str) {
            let _alone = self.locks[if SERVERS.contains(&service) { LEADER } else { service }].lock().await;
            self.docker("restart", &[service]).await;
        }
    }

    pub(super) async fn leader(&self) -> &'static str {
        eventually("a NATS leader", async || {
            let info = self.rig.bus.request("$JS.API.STREAM.INFO.PILLION_DESIRED", b"").await?;
            SERVERS.into_iter().find(|server| info["cluster"]["leader"] == *server).ok_or(info.to_string())
        })
        .await
    }

    async fn docker(&self, verb: &str, services: &[&str]) {
        let ids = services.iter().map(|service| self.rig.containers[*service].as_str());
        docker(&Vec::from_iter([verb].into_iter().chain(ids))).await.unwrap();
    }

    pub(super) async fn between(&self, [begin, end]: [&str; 2], services: &[&str], meanwhile: impl Future) {
        self.docker(begin, services).await;
        meanwhile.await;
        self.docker(end, services).await;
    }

    /// Drops packets from the other containers, inside the service's own network namespace. The test still reaches it.
    async fn partition(&self, service: &str, meanwhile: impl Future) {
        let container = self.rig.inspect(service).await;
        let network = container["NetworkSettings"]["Networks"].as_object().unwrap().values().next().unwrap();
        let host = network["Gateway"].as_str().unwrap();
        let iptables = async |rule: String| {
            let mut command = Command::new("nsenter");
            command.args(["--net", "--target", &container["State"]["Pid"].to_string(), "iptables", "--wait"]);
            output_of(command.args(rule.split(' ')), b"").await.unwrap();
        };
        iptables(format!("-A INPUT ! -i lo ! -s {host} -j DROP")).await;
        iptables(format!("-A OUTPUT -o eth0 ! -d {host} -j DROP")).await;
        meanwhile.await;
        iptables("-F".into()).await;
    }
}
