//! Leads each proxy to its relay, sees that its Envoy gets through, and restarts a node's proxies one at a time.

use std::path::Path;
use std::time::Duration;

use pillion_schemas::kinds::proxy::ProxySpec;
use pillion_schemas::{Fault, Reason};

use super::{Planner, Seen, Step};
use crate::group::GRPC_SOCKET;
use crate::supervisor::{Target, Worker};
use crate::task::TaskSpec;

/// An Envoy may take this long to start and be configured, on a busy node.
const START_TIMEOUT: Duration = Duration::from_secs(30);

impl Planner<'_> {
    pub(super) fn want_xds_sockets(&mut self, tasks: &[TaskSpec<'_>]) {
        let seen = self.seen;
        for TaskSpec { name, proxy_of, .. } in tasks {
            let Some(service) = proxy_of else { continue };
            let socket = seen.group.xds_socket(name);
            match seen.record.result(&seen.group.proxy(&service.name), "path") {
                // The name is fixed, so that a status cannot lead a task to any socket on the node.
                Some(bootstrap) => {
                    let target = Target::Unix(Path::new(bootstrap).with_file_name(ProxySpec::RELAY_SOCKET));
                    self.workers.insert(Worker::Relay { socket, target });
                }
                // The child is being changed, and the running Envoy must not notice.
                None => self.keep_socket(&socket),
            }
        }
        if seen.record.tasks.values().any(|task| task.is_proxy && !task.is_relayed) {
            let socket = seen.group.sockets().join(GRPC_SOCKET);
            match &seen.grpc {
                Some(Ok(grpc)) => _ = self.workers.insert(Worker::Relay { socket, target: grpc.into() }),
                _ => self.keep_socket(&socket),
            }
        }
    }

    fn keep_socket(&mut self, path: &Path) {
        self.keep_workers(|worker| matches!(worker, Worker::Relay { socket, .. } if socket == path));
    }

    /// Reports each running Envoy that is not through to Consul.
    pub(super) fn await_envoys(&mut self, tasks: &[TaskSpec<'_>]) {
        let seen = self.seen;
        for task in tasks.iter().filter(|task| seen.is_running(&task.name) && !is_through(seen, task)) {
            // One that waits to be restarted may never have had a relay, and its wait is the news.
            if matches!(seen.workers.get(&Worker::RestartTurn { task: task.name.clone() }), Some(Some(_))) {
                continue;
            }
            let Some(since) = seen.record.tasks.get(&task.name).map(|record| record.started_at) else { continue };
            let is_starting = since.left_of(START_TIMEOUT, seen.now).is_some();
            if is_starting {
                self.workers.insert(Worker::WakeAfter { since, span: START_TIMEOUT });
            }
            let (name, fault) = (&task.name, if is_starting { Fault::passing } else { Fault::awaited });
            let fault = fault(Reason::EnvoyNotConnected, format!("the task `{name}` has no configuration from Consul"));
            let hint = format!("On the node, run `pillion serve workload logs {} {name}`", seen.group.name);
            self.faults.push(fault.with_hint(hint));
        }
    }

    /// Restarts a running proxy that `is_outdated`, once it has the node's turn. It keeps the turn until it is back.
    /// Returns whether one is being stopped.
    pub(super) fn restart_proxies_in_turn(
        &mut self,
        tasks: &[TaskSpec<'_>],
        is_outdated: impl Fn(&str) -> bool,
    ) -> bool {
        let seen = self.seen;
        for task in tasks.iter().filter(|task| task.proxy_of.is_some()) {
            let (turn, is_running) = (Worker::RestartTurn { task: task.name.clone() }, seen.is_running(&task.name));
            let is_due = is_running && is_outdated(&task.name);
            match seen.workers.get(&turn) {
                Some(None) if is_due => self.steps.push(Step::StopForRestart(task.name.clone())),
                Some(None) if !is_running || !is_through(seen, task) => {}
                Some(Some(waiting)) if is_due => self.faults.push(waiting.clone()),
                None if is_due => {}
                _ => continue,
            }
            self.workers.insert(turn);
        }
        self.steps.iter().any(|step| matches!(step, Step::StopForRestart(_)))
    }
}

/// A gateway need only be connected, since Consul sends it nothing until it has an entry.
fn is_through(seen: &Seen, task: &TaskSpec<'_>) -> bool {
    let Some(service) = task.proxy_of.filter(|_| task.reads_bootstrap()) else { return true };
    let field = if service.connect.gateway.is_some() { "connected" } else { "accepted" };
    let result = seen.record.children.get(&seen.group.proxy(&service.name)).and_then(|child| child.result.as_ref());
    result.and_then(|result| result.get(field)).is_some_and(|holds| holds == true)
}
