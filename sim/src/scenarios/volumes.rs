//! Two CSI controllers and two nodes move two volumes with one writer each. One is made, grown and destroyed.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::channel::mpsc;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use pillion_bus::fake::FakeClient;
use pillion_fakes::fake_csi::{Abilities, Call, FakeCsi, Gate, MadeVolume, Twist};
use pillion_runtime::Runtime;
use pillion_schemas::{Reason, State, Status};
use serde_json::json;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use super::{Changes, Loss, Process, Scenario, Serving, Stage};
use crate::ledger::serial_of;
use crate::publisher::Messages;
use crate::trace::Trace;

const NODES: [&str; 2] = ["n1", "n2"];
const PROCESSES: [Process; 4] = [
    Process::new("csi", "1"),
    Process::new("csi", "2"),
    Process::new("csi-node", "n1"),
    Process::new("csi-node", "n2"),
];
const GIVEN: &str = "given";
const MADE: &str = "made";
const MIB: u64 = 1 << 20;

#[derive(Default)]
struct Watch {
    /// The next calls end in these ways.
    twists: Vec<Twist>,
    /// Each key's last tombstone had this serial.
    deleted_at: BTreeMap<String, u64>,
    /// These resources have been `ready` since their last tombstone, so a user may be relying on them.
    in_use: BTreeSet<String>,
    calls: u64,
    /// The volume with this id has been destroyed.
    destroyed: Option<String>,
    /// The controller's records have been lost or damaged in this run.
    has_lost_records: bool,
}

pub(super) struct Volumes {
    stage: Stage,
    plugin: FakeCsi,
    watch: Arc<Mutex<Watch>>,
}

fn volume_key(volume: &str) -> String {
    format!("volume.disk.{volume}")
}

fn claim_key(node: &str, volume: &str) -> String {
    format!("claim.{node}.disk.{volume}")
}

/// The plugin's id for a volume that it has made has the volume's name in it.
fn name_of(id: &str) -> &'static str {
    if id == GIVEN { GIVEN } else { MADE }
}

impl Watch {
    fn take_call(&mut self, call: &Call, trace: &Trace) -> Option<Twist> {
        let (volume, twist) = (name_of(&call.volume), self.twists.pop());
        self.calls += 1;
        let how = if twist.is_some() { ", which goes wrong" } else { "" };
        trace.note(format_args!("plugin: {} {volume} {}{how}", call.name, call.node));
        let taken = match call.name {
            "unpublish" => claim_key(&call.node, volume),
            "delete" => {
                self.destroyed = Some(call.volume.clone());
                volume_key(volume)
            }
            // A stage leaves no mount here, so the node would take one that is left for gone.
            "unstage" if matches!(twist, Some(Twist::Answer(_))) => return Some(Twist::ActThenAnswer(Code::Internal)),
            _ => return twist,
        };
        trace.require(!self.in_use.contains(&taken), || format!("{taken} is taken away with no tombstone"));
        twist
    }
}

impl Volumes {
    pub(super) fn new(stage: Stage) -> Self {
        let abilities = Abilities { mounts: false, delay: Duration::from_millis(5), ..Abilities::default() };
        let (plugin, watch) = (FakeCsi::new(&stage.directory.join("data"), abilities), Arc::<Mutex<Watch>>::default());
        let (trace, own_watch) = (stage.trace.clone(), watch.clone());
        plugin.set_fate(move |call| own_watch.lock().take_call(call, &trace));
        let volumes = Self { stage, plugin, watch };
        NODES.into_iter().for_each(|node| volumes.reboot(node));
        volumes
    }

    fn boot_id_file(&self, node: &str) -> PathBuf {
        self.stage.directory.join(format!("boot-{node}"))
    }

    fn connect(&self, node: &str) -> Channel {
        let (connections, incoming) = mpsc::unbounded::<Result<_, Infallible>>();
        tokio::spawn(self.plugin.router(node).serve_with_incoming(incoming));
        let connector = tower::service_fn(move |_| {
            let (ours, theirs) = tokio::io::duplex(1 << 16);
            std::future::ready(connections.unbounded_send(Ok(theirs)).map(|()| TokioIo::new(ours)))
        });
        Endpoint::from_static("http://plugin").connect_with_connector_lazy(connector)
    }

    fn nodes_with(&self, call: &str, volume: &str) -> Vec<String> {
        let state = self.plugin.state();
        let found = state.mounted.values().filter(|made| made.name == call && name_of(&made.volume) == volume);
        found.map(|made| made.node.clone()).collect()
    }

    /// Says whether the volume is attached, staged and published on just one of the nodes that want it, if any do.
    fn is_held_rightly(&self, volume: &str, last: &Messages) -> bool {
        let wants = |node: &str| last.get(&claim_key(node, volume)).is_some_and(|message| message.spec.is_some());
        let (published, staged) = (self.nodes_with("publish", volume), self.nodes_with("stage", volume));
        let (has_lost_records, state) = (self.watch.lock().has_lost_records, self.plugin.state());
        let attached = state.attached.iter().filter(|(id, _)| name_of(id) == volume).map(|(_, node)| node);
        let is_right = match &published[..] {
            [] => !NODES.into_iter().any(wants),
            [holder] => wants(holder),
            _ => false,
        };
        let attached = Vec::from_iter(attached.filter(|node| !has_lost_records || published.contains(node)).cloned());
        is_right && staged == published && attached == published
    }

    /// An attach that no node had heard of is lost with the records. It stays, and mounts nothing.
    fn is_from_a_lost_attach(&self, violation: &str) -> bool {
        let is_only_attached = violation.ends_with("it is in use") && self.nodes_with("stage", MADE).is_empty();
        self.watch.lock().has_lost_records && (violation.ends_with("attached elsewhere") || is_only_attached)
    }

    fn is_volume_met(&self, status: &Status, last: &Messages) -> bool {
        let message = &last[&status.key()];
        let sizes = Vec::from_iter(self.plugin.state().made.values().map(|made| made.size as u64));
        match (&message.spec, status.name.as_str()) {
            (Some(_), MADE) => status.state == State::Ready && sizes == [message.serial * MIB],
            (Some(_), _) => status.state == State::Ready,
            (None, _) => status.state == State::Deleted,
        }
    }
}

impl Scenario for Volumes {
    fn processes(&self) -> &'static [Process] {
        &PROCESSES
    }

    fn serve(&self, process: Process, runtime: Runtime, _: Arc<FakeClient>) -> Serving {
        let role = match process.is_on_a_node() {
            true => format!("node --boot-id-file {}", self.boot_id_file(process.place).display()),
            false => "controller --volume-prefix sim".into(),
        };
        let flags = self.stage.flags(process, &format!("{role} --plugin disk=unix:///plugin"));
        let channel = self.connect(process.place);
        Box::pin(async move { pillion_csi::serve(&runtime, &flags, Some(channel)).await })
    }

    fn change(&self, serial: u64, last: &Messages, rng: &mut Rng) -> Changes {
        let (volume, node) = ([GIVEN, MADE][rng.usize(..2)], NODES[rng.usize(..NODES.len())]);
        let mut spec = match volume {
            GIVEN => json!({"external_id": GIVEN}),
            _ => json!({"create": {"capacity": format!("{serial}MiB")}, "on_delete": "destroy"}),
        };
        spec["access_mode"] = "single-node-writer".into();
        let is_declared = last.get(&volume_key(volume)).is_some_and(|message| message.spec.is_some());
        let (declare, claim) =
            ((volume_key(volume), Some(spec)), (claim_key(node, volume), Some(json!({"volume": volume}))));
        let changes = match rng.u8(..10) {
            _ if !is_declared => vec![declare, claim],
            0 => NODES.iter().map(|node| (claim_key(node, volume), None)).chain([(volume_key(volume), None)]).collect(),
            1 => vec![declare],
            2..6 => vec![claim],
            _ => vec![(claim_key(node, volume), None)],
        };
        let mut watch = self.watch.lock();
        for (key, _) in changes.iter().filter(|(_, spec)| spec.is_none()) {
            watch.in_use.remove(key);
            watch.deleted_at.insert(key.clone(), serial);
        }
        changes
    }

    fn strike(&self, rng: &mut Rng) {
        let (gate, wait) = (Gate::new(), 2 * crate::pause(rng));
        let (name, twist) = match rng.u8(..5) {
            0 => ("RefuseCalls", Twist::Answer(Code::Unavailable)),
            1 => ("FailCalls", Twist::Answer(Code::Internal)),
            2 => ("ActAndFailCalls", Twist::ActThenAnswer(Code::Internal)),
            3 => ("LandCallsLate", Twist::Late(gate.clone())),
            _ => ("HoldCalls", Twist::Slow(gate.clone())),
        };
        self.stage.trace.note(format_args!("FAULT {name}"));
        self.watch.lock().twists = vec![twist; rng.usize(1..4)];
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            gate.cancel();
        });
    }

    fn reboot(&self, node: &str) {
        let mut state = self.plugin.state();
        // This plugin's mounts are links, which a real reboot would leave.
        for (path, _) in state.mounted.iter().filter(|(_, call)| call.node == node && call.name == "publish") {
            fs::remove_file(path).expect("a published volume has its link");
        }
        state.power_off(node);
        self.watch.lock().in_use.retain(|key| !key.starts_with(&claim_key(node, "")));
        fs::write(self.boot_id_file(node), format!("{:016x}", fastrand::u64(..))).expect("a boot id can be written");
    }

    fn heal(&self) {
        self.watch.lock().twists.clear();
    }

    /// Only the mount table would then show who has a volume, and this plugin's links are not in it.
    fn may_lose_both_sides(&self) -> bool {
        false
    }

    fn note_loss(&self, loss: Loss) {
        let mut watch = self.watch.lock();
        watch.has_lost_records |= loss != Loss::NodeRecord;
        // A copy from during a destroy finishes it, unless a node holds the volume.
        if loss == Loss::Messages && NODES.iter().all(|node| !watch.in_use.contains(&claim_key(node, MADE))) {
            watch.in_use.remove(&volume_key(MADE));
        }
    }

    /// Records from before a destroy have the volume for made. It then stalls, and is not replaced with an empty one.
    fn tidy_up(&self, last: &Messages, _: u64) {
        let (watch, is_wanted) = (self.watch.lock(), last.get(&volume_key(MADE)).is_some_and(|it| it.spec.is_some()));
        if let Some(id) = watch.destroyed.clone().filter(|_| watch.has_lost_records && is_wanted) {
            let size = (last[&volume_key(MADE)].serial * MIB) as i64;
            self.plugin.state().made.entry(id).or_insert(MadeVolume { size, usable: size, zone: None });
        }
    }

    fn note_status(&self, status: &Status) {
        let violations = std::mem::take(&mut self.plugin.state().violations);
        for violation in violations {
            self.stage.trace.require(self.is_from_a_lost_attach(&violation), || violation);
        }
        let (mut watch, key) = (self.watch.lock(), status.key());
        if status.state == State::Ready && serial_of(status) > watch.deleted_at.get(&key).copied() {
            watch.in_use.insert(key);
        }
    }

    fn is_met(&self, key: &str, status: &Status, last: &Messages) -> bool {
        if status.kind == "volume" {
            return self.is_held_rightly(&status.name, last) && self.is_volume_met(status, last);
        }
        let holders = self.nodes_with("publish", status.name.trim_start_matches("disk."));
        match last[key].spec {
            None => status.state == State::Deleted,
            Some(_) if holders.contains(&status.scope) => status.state == State::Ready,
            Some(_) => status.reason == Some(Reason::VolumeInUse.into()),
        }
    }

    fn writes(&self) -> u64 {
        self.watch.lock().calls
    }
}
