//! These tests drive the planner alone, against a stand-in that applies its steps to a `Seen`.

use pillion_runtime::Want;
use pillion_schemas::kinds::workload::{Driver, Mapping};
use serde_json::{Value, from_value, json};

use super::*;
use crate::children::ChildState;
use crate::drivers::{Exit, Instance, Preflight, State};
use crate::faults::driver_error;
use crate::record::{ChildRecord, NetworkRecord, Time};

const VOLUME: &str = "/volumes/db";

fn task(name: &str, command: &str) -> Value {
    json!({"name": name, "driver": "exec", "config": {"command": command}})
}

fn spec(spec: Value) -> Want<WorkloadSpec> {
    Want::Present(from_value(spec).unwrap())
}

fn deleted(want: &Want<WorkloadSpec>) -> Want<WorkloadSpec> {
    let Want::Present(spec) = want else { panic!("it is deleted already") };
    Want::Gone(Some(spec.clone()))
}

fn empty_node() -> Seen {
    Seen {
        now: Time(1_000_000),
        group: crate::group::example(),
        record: GroupRecord { is_admitted: true, ..GroupRecord::default() },
        is_record_rebuilt: false,
        node: from_value(json!({"is_eligible": true, "networks": {"default": ["192.0.2.1"]}})).unwrap(),
        is_node_unsaved: false,
        enabled_drivers: vec![Driver::Exec],
        consul: Default::default(),
        grpc: None,
        instances: Default::default(),
        has_directory: false,
        volume_root: "/volumes".into(),
        mount_points: Default::default(),
        children: Default::default(),
        files: Default::default(),
        workers: Default::default(),
        missing_images: Default::default(),
        preflights: Vec::new(),
        preflight_results: Default::default(),
        blocker: None,
    }
}

impl Seen {
    fn plan(&self, want: &Want<WorkloadSpec>) -> Outcome {
        plan(&Goal { key: "workload.pi4.shop".parse().unwrap(), want: want.clone(), stale: BTreeSet::new() }, self)
    }

    /// Runs one pass. Returns its steps, but for bookkeeping, and then how it ended.
    fn pass(&mut self, want: &Want<WorkloadSpec>) -> String {
        let mut log = Vec::new();
        for _ in 0..50 {
            let ending = match self.plan(want) {
                Ok(Plan::Do(steps)) => {
                    for step in steps {
                        if !matches!(step, Step::SaveRecord(_) | Step::Supervise(_) | Step::Wait(_)) {
                            log.push(step.to_string());
                        }
                        self.apply(step);
                    }
                    continue;
                }
                Ok(Plan::Ready(..)) => "ready".into(),
                Ok(Plan::Gone) => "gone".into(),
                Err(fault) => fault.reason.to_string(),
            };
            log.push(ending);
            return log.join("; ");
        }
        panic!("the pass does not end: {log:?}")
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::SaveRecord(record) => self.record = *record,
            Step::ReplaceDamagedRecord => self.is_record_rebuilt = false,
            Step::SaveNodeFacts => self.is_node_unsaved = false,
            Step::Admit => self.record.is_admitted = true,
            Step::RunPreflights => {
                self.preflight_results.extend(self.preflights.iter().map(|one| (one.task.clone(), Ok(()))))
            }
            Step::ReservePorts(requests) => {
                let mapping = Mapping { ip: [192, 0, 2, 1].into(), port: 20000, to: 20000 };
                self.record.ports = requests.into_keys().map(|label| (label, mapping)).collect();
            }
            Step::Connect(NetworkRequest { signature, .. }) => {
                let address = Some([10, 0, 0, 2].into());
                self.record.network = Some(NetworkRecord { signature, address, ..NetworkRecord::default() });
                self.mount_points.insert(self.group.namespace());
            }
            Step::Disconnect => {
                self.record.network = None;
                self.mount_points.remove(&self.group.namespace());
            }
            Step::Start(launch) => {
                let record = self.record.tasks.get_mut(&launch.task).expect("a task is on record before it starts");
                record.start(Ok(()), self.now);
                let instance =
                    Instance { driver: launch.driver, signature: launch.signature(), state: State::Running(None) };
                self.instances.insert(launch.task, instance);
            }
            Step::Stop(tasks) => {
                self.record.tasks.retain(|task, _| !tasks.contains(task));
                self.instances.retain(|task, _| !tasks.contains(task));
            }
            Step::StopForRestart(task) => {
                self.record.restarting.insert(task.clone(), self.record.tasks[&task].restarts + 1);
                self.apply(Step::Stop(vec![task]));
            }
            Step::Supervise(workers) => {
                let mut old = std::mem::take(&mut self.workers);
                self.workers =
                    workers.into_iter().map(|worker| (worker.clone(), old.remove(&worker).flatten())).collect();
            }
            Step::Wait(span) => self.now.0 += span.as_millis() as u64,
            Step::RemoveGroup => (self.record, self.has_directory) = (GroupRecord::default(), false),
            Step::Write(_) | Step::Publish { .. } | Step::Remove(_) => {}
        }
    }

    fn end(&mut self, task: &str) {
        self.instances.get_mut(task).unwrap().state = State::Ended(Exit { code: Some(1), is_out_of_memory: false });
    }

    fn child(&mut self, kind: &str) -> &mut ChildRecord {
        self.record.children.iter_mut().find(|(key, _)| key.starts_with(kind)).unwrap().1
    }
}

fn running(want: &Want<WorkloadSpec>) -> Seen {
    let mut seen = empty_node();
    assert!(seen.pass(want).ends_with("ready"));
    seen
}

#[test]
fn a_group_comes_up_in_order_stays_so_and_leaves_nothing() {
    let want = spec(json!({"network": {"mode": "bridge", "ports": {"web": {}}}, "tasks": [task("app", "/a")]}));
    let mut seen = Seen { record: GroupRecord::default(), has_directory: true, ..empty_node() };
    assert_eq!(seen.pass(&want), "admit the group; reserve ports; set up the network; start app; ready");
    assert!(matches!(seen.plan(&want), Ok(Plan::Ready(..))));
    assert_eq!(seen.pass(&deleted(&want)), "stop app; tear down the network; remove the group's files; gone");
    assert!(seen.record.is_empty() && seen.workers.is_empty());
}

#[test]
fn what_was_only_read_is_stored_before_anything_is_done_with_it() {
    let want = spec(json!({"tasks": [task("app", "/a")]}));
    let mut seen = Seen { is_record_rebuilt: true, is_node_unsaved: true, ..empty_node() };
    assert_eq!(seen.pass(&want), "update the record; note the node's facts; start app; ready");
}

#[test]
fn an_ineligible_node_keeps_its_groups_and_a_drain_stops_them() {
    let want = spec(json!({"tasks": [task("app", "/a")]}));
    let mut seen = running(&want);
    seen.node.as_mut().unwrap().is_eligible = false;
    assert_eq!(seen.pass(&want), "ready");
    seen.node.as_mut().unwrap().is_draining = true;
    assert_eq!(seen.pass(&want), "stop app; NodeDraining");
    seen.node.as_mut().unwrap().is_draining = false;
    assert_eq!(seen.pass(&want), "NodeIneligible");
    seen.node = None;
    assert_eq!(seen.pass(&want), "NodeUnknown");
}

#[test]
fn a_change_replaces_only_the_task_that_it_touches() {
    let mut seen = running(&spec(json!({"tasks": [task("app", "/a"), task("log", "/l")]})));
    let changed = spec(json!({"tasks": [task("app", "/b"), task("log", "/l")]}));
    assert_eq!(seen.pass(&changed), "stop app; start app; ready");
}

#[test]
fn a_proxy_of_the_first_release_keeps_its_socket_until_it_has_had_its_turn_and_is_relayed() {
    let connect = json!({"sidecar_service": {}, "sidecar_task": {"driver": "exec", "config": {"command": "/envoy"}}});
    let services = json!([{"name": "shop", "port": 80, "connect": connect}]);
    let want = spec(json!({"network": {"mode": "bridge"}, "services": services, "tasks": [task("app", "/a")]}));
    let answer = |seen: &mut Seen, sha256: &str, accepted: bool| {
        let result = json!({"path": "/proxies/shop/envoy-bootstrap.json", "sha256": sha256, "accepted": accepted});
        seen.child("proxy").result = from_value(result).unwrap();
    };
    let sockets = |seen: &Seen| {
        let relays = seen.workers.keys().filter_map(|worker| match worker {
            Worker::Relay { socket, .. } => Some(socket.file_name()?.display().to_string()),
            _ => None,
        });
        Vec::from_iter(relays)
    };
    let mut seen = Seen { grpc: Some(Ok("127.0.0.1:8502".parse().unwrap())), ..empty_node() };
    seen.pass(&want);
    answer(&mut seen, "old", true);
    assert_eq!(seen.pass(&want), "start connect-proxy-shop; start app; ready");

    // Such a record has no `is_relayed`, and another group has the turn.
    seen.record.tasks.get_mut("connect-proxy-shop").unwrap().is_relayed = false;
    assert_eq!(seen.pass(&want), "ready");
    let turn = Worker::RestartTurn { task: "connect-proxy-shop".into() };
    seen.workers.insert(turn.clone(), Some(crate::faults::pending("it waits for its turn")));
    answer(&mut seen, "new", false);
    assert_eq!(seen.pass(&want), "PartPending");
    assert_eq!(sockets(&seen), ["consul_grpc.sock", "xds.sock"]);

    seen.workers.insert(turn.clone(), None);
    assert_eq!(seen.pass(&want), "stop connect-proxy-shop, to restart it; start connect-proxy-shop; EnvoyNotConnected");
    assert!(seen.workers.contains_key(&turn));
    answer(&mut seen, "new", true);
    assert_eq!(seen.pass(&want), "ready");
    assert!(!seen.workers.contains_key(&turn) && sockets(&seen) == ["xds.sock"]);
    assert_eq!(seen.record.tasks["connect-proxy-shop"].restarts, 1);
}

#[test]
fn a_blocked_change_stops_nothing_and_the_old_tasks_are_still_restarted() {
    let mut seen = running(&spec(json!({"tasks": [task("app", "/a")]})));
    let (changed, before) = (spec(json!({"tasks": [task("app", "/b")]})), seen.instances["app"].signature.clone());
    seen.blocker = Some(driver_error("there is no program"));
    seen.preflights.push(Preflight::default());
    seen.end("app");
    assert_eq!(seen.pass(&changed), "look into the new tasks' images; DriverError");
    seen.now.0 += 1000;
    assert_eq!(seen.pass(&changed), "start app; DriverError");
    assert_eq!(seen.instances["app"].signature, before);
}

#[test]
fn the_restart_delay_doubles_and_a_task_is_ready_only_once_it_has_stayed_up() {
    let want = spec(json!({"tasks": [task("app", "/a")]}));
    let mut seen = running(&want);
    for delay in [1000, 2000, 4000, 8000, 16000, 30000] {
        seen.end("app");
        assert_eq!(seen.pass(&want), "TaskFailed");
        seen.now.0 += delay - 1;
        assert_eq!(seen.pass(&want), "TaskFailed");
        seen.now.0 += 1;
        assert_eq!(seen.pass(&want), "start app; TaskFailed");
    }
    seen.now.0 += 3000;
    assert_eq!((seen.pass(&want), seen.record.tasks["app"].restarts), ("ready".into(), 6));
}

#[test]
fn a_network_is_never_changed_under_its_tasks() {
    let want = spec(json!({"network": {"mode": "bridge"}, "tasks": [task("app", "/a")]}));
    let mut seen = running(&want);
    seen.mount_points.clear();
    assert_eq!(seen.pass(&want), "stop app; tear down the network; set up the network; start app; ready");
    let on_the_host = spec(json!({"tasks": [task("app", "/a")]}));
    assert_eq!(seen.pass(&on_the_host), "stop app; tear down the network; start app; ready");
}

#[test]
fn tasks_run_on_until_they_are_deregistered_or_that_has_taken_too_long() {
    let want = spec(json!({"services": [{"name": "shop"}], "shutdown_delay": "2s", "tasks": [task("app", "/a")]}));
    for (is_deregistered, wait) in [(true, 0), (false, 30_000)] {
        let mut seen = running(&want);
        assert_eq!(seen.pass(&deleted(&want)), "PartPending");
        assert_eq!(seen.child("proxy").spec, None);
        if is_deregistered {
            seen.record.children.clear();
        }
        seen.now.0 += wait;
        assert_eq!(seen.pass(&deleted(&want)), "PartPending");
        seen.now.0 += 2000;
        assert!(seen.pass(&deleted(&want)).starts_with("stop app"));
    }
}

#[test]
fn a_task_runs_only_on_a_mounted_volume_and_its_claim_outlasts_it() {
    let mut writer = task("app", "/a");
    writer["volume_mounts"] = json!([{"volume": "data", "destination": "/data"}]);
    let volumes = json!({"data": {"plugin": "dir", "volume": "db"}});
    let want = spec(json!({"volumes": volumes, "shutdown_delay": "1s", "tasks": [writer]}));
    let mut seen = empty_node();
    assert_eq!(seen.pass(&want), "PartPending");
    seen.child("claim").result = from_value(json!({"path": VOLUME})).unwrap();
    assert_eq!(seen.pass(&want), "PartPending");
    seen.mount_points.insert(VOLUME.into());
    assert_eq!(seen.pass(&want), "start app; ready");

    seen.mount_points.clear();
    let Ok(Plan::Do(steps)) = seen.plan(&want) else { panic!("nothing is planned") };
    assert!(matches!(&steps[..], [Step::SaveRecord(record)] if record.tasks["app"].kill_timeout.is_zero()));
    assert_eq!(seen.pass(&want), "stop app; PartPending");
    seen.mount_points.insert(VOLUME.into());
    assert_eq!(seen.pass(&want), "start app; ready");

    assert_eq!(seen.pass(&deleted(&want)), "PartPending");
    assert!(seen.child("claim").spec.is_some());
    seen.now.0 += 1000;
    let key = seen.record.children.keys().next().unwrap().clone();
    seen.children.insert(key.clone(), ChildState::Held(crate::faults::pending("it is not released yet")));
    assert_eq!(seen.pass(&deleted(&want)), "stop app; PartPending");
    assert_eq!(seen.child("claim").spec, None);
    seen.children.insert(key, ChildState::Deleted);
    assert_eq!(seen.pass(&deleted(&want)), "gone");
}
