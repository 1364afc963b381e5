//! What the fault suite does to the containers.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use fastrand::Rng;
use pillion_stack::docker::{docker, output_of};
use pillion_tests::eventually;
use serde_json::Value;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::publisher::{NODES, VOLUMES};
use super::rig::Rig;

const SERVERS: [&str; 3] = ["nats-1", "nats-2", "nats-3"];
/// Whichever server leads the stream of desired state.
const LEADER: &str = "nats";
/// Longer than a lease, and than NATS takes to give up on a silent client.
const LONG: Duration = Duration::from_secs(18);

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Kill(&'static str),
    Freeze(&'static str),
    Partition(&'static str),
    FillDisk(&'static str),
    LoseQuorum,
    LoseData,
    RestartAllInTurn,
}

/// Every fault once, shuffled, each with how long it lasts.
pub(super) fn deck(rng: &mut Rng) -> Vec<(Fault, Duration)> {
    let mut faults = vec![Fault::LoseQuorum, Fault::LoseData, Fault::RestartAllInTurn];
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
    let lasting = |fault| (fault, if rng.u8(..8) == 0 { LONG } else { Duration::from_millis(rng.u64(200..3000)) });
    faults.into_iter().map(lasting).collect()
}

pub(super) struct Striker<'a> {
    rig: &'a Rig,
    /// One fault at a time on each target. The NATS servers are one target.
    locks: BTreeMap<&'a str, Mutex<()>>,
    pub(super) losses: Cell<usize>,
}

impl<'a> Striker<'a> {
    pub(super) fn new(rig: &'a Rig) -> Self {
        let targets = rig.containers.keys().map(String::as_str).filter(|name| !SERVERS.contains(name));
        Self { rig, locks: targets.chain([LEADER]).map(|name| (name, Mutex::new(()))).collect(), losses: Cell::new(0) }
    }

    /// Makes the fault, lets it last, and ends it.
    pub(super) async fn strike(&self, fault: Fault, lasting: Duration) {
        let target = match fault {
            Fault::Kill(target) | Fault::Freeze(target) | Fault::Partition(target) | Fault::FillDisk(target) => target,
            Fault::LoseQuorum | Fault::LoseData => LEADER,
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
            Fault::LoseData => {
                // Controllers may be lost meanwhile. If a holder is away as well, the manual promises nothing.
                let _holders = (self.locks["csi-node"].lock().await, self.locks["csi-node-2"].lock().await);
                let wipe = async {
                    for server in SERVERS {
                        std::fs::remove_dir_all(self.rig.disk(server).join("jetstream")).unwrap();
                    }
                    self.losses.set(self.losses.get() + 1);
                    outage().await;
                };
                self.between(["kill", "start"], &SERVERS, wipe).await;
                eventually("`pillion setup`", async || {
                    let setup = self.rig.cli("admin", &["setup", "--replicas", "3"]).await;
                    if setup.code == Some(0) { Ok(()) } else { Err(setup) }
                })
                .await;
                self.until_the_holders_are_asked().await;
            }
            Fault::RestartAllInTurn => unreachable!("it has no one target"),
        }
    }

    async fn until_the_holders_are_asked(&self) {
        for node in NODES {
            eventually("a claim that has got somewhere", async || {
                let mut seen = Vec::new();
                for volume in VOLUMES {
                    seen.extend(self.rig.bus.status(&format!("claim.{node}.dir.{volume}")).await);
                }
                let is_settled = |status: &Value| {
                    status["state"] == "ready" || status["state"] == "deleted" || status["reason"] == "VolumeInUse"
                };
                if seen.iter().any(is_settled) { Ok(()) } else { Err(seen) }
            })
            .await;
        }
    }

    async fn restart_all(&self) {
        for service in self.rig.containers.keys().map(String::as_str) {
            let _alone = self.locks[if SERVERS.contains(&service) { LEADER } else { service }].lock().await;
            self.docker("restart", &[service]).await;
        }
    }

    async fn leader(&self) -> &'static str {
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

    async fn between(&self, [begin, end]: [&str; 2], services: &[&str], meanwhile: impl Future) {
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
