//! Brings a group up, and keeps it so.

use std::collections::BTreeMap;

use pillion_schemas::kinds::workload::{CheckType, TaskResult, WorkloadResult, WorkloadSpec};
use pillion_schemas::{Fault, Reason, Warning};

use super::children::wanted_children;
use super::{Planner, Seen, Step, WantedChildren};
use crate::drivers::{PAUSE, Script};
use crate::faults::pending;
use crate::group::HTTP_SOCKET;
use crate::network::NetworkRequest;
use crate::ports;
use crate::record::{NodeFacts, Time};
use crate::registration::Placement;
use crate::supervisor::{ScriptCheck, Target, Worker};
use crate::task::{TaskSpec, check_drivers, interpolate};

impl Planner<'_> {
    /// The children in `ahead` are for a newer spec, which waits for them.
    pub(super) fn up(
        &mut self,
        spec: &WorkloadSpec,
        node: &NodeFacts,
        ahead: WantedChildren,
    ) -> Result<WorkloadResult, Fault> {
        let seen = self.seen;
        let (group, ports) = (&seen.group, &seen.record.ports);
        check_drivers(spec, &seen.enabled_drivers)?;
        self.record.spec = Some(spec.clone());
        let address = seen.record.network.as_ref().and_then(|network| network.address);
        let mut result = WorkloadResult { id: group.id.clone(), address, ports: ports.clone(), tasks: BTreeMap::new() };

        let requests = ports::requests(spec, node)?;
        if !ports::are_met(&requests, ports) {
            // This replaces any pull that is newly wanted, which starts once the ports are there.
            self.workers = seen.workers.keys().cloned().collect();
            self.steps.push(Step::ReservePorts(requests));
            return Ok(result);
        }
        if !self.ensure_network(spec) {
            return Ok(result);
        }
        (self.record.stopping_since, self.record.deregistered_at) = (None, None);
        self.steps.extend(seen.files.outdated.iter().cloned().map(Step::Write));
        self.steps.extend(seen.files.unwanted.iter().cloned().map(Step::Remove));

        let place = Placement { group, spec, ports, node, consul: &seen.consul, alloc: address, driver: None };
        let tasks = TaskSpec::all(spec);
        let launches = tasks.iter().filter_map(|task| task.launch(&place, &seen.record));
        let launches = launches.map(|launch| (launch.task.clone(), launch)).collect();
        let mut children = wanted_children(seen, &place, &tasks);
        children.extend(ahead);
        self.run_tasks(spec, &launches, &children);
        self.want_network_workers(&tasks);
        self.want_script_checks(&place, &tasks);
        self.want_children(&children);
        self.follow_children(|_| true);
        self.faults.extend(seen.grpc.clone().and_then(Result::err));
        if let Some((key, _)) = children.iter().find(|(_, spec)| spec.is_none()) {
            self.faults.push(pending(format!("{key} cannot be published yet")));
        }
        for (name, launch) in launches {
            let Some(task) = seen.record.tasks.get(&name) else { continue };
            let last_failure = task.last_failure.as_ref().map(ToString::to_string);
            result.tasks.insert(name, TaskResult { restarts: task.restarts, last_failure, image: launch.image });
        }
        Ok(result)
    }

    /// Returns whether the network is as wanted, and else plans the next step. It cannot be changed under its tasks.
    fn ensure_network(&mut self, spec: &WorkloadSpec) -> bool {
        let seen = self.seen;
        let (made, wanted) = (seen.record.network.as_ref(), NetworkRequest::of(spec, &seen.record.ports));
        let is_whole = made.is_some_and(|made| {
            made.address.is_some() && seen.has_namespace() && (seen.is_running(PAUSE) || !made.has_pause_container)
        });
        let is_as_wanted = made.map(|made| &made.signature) == wanted.as_ref().map(|wanted| &wanted.signature);
        let is_broken = seen.has_traces_of_a_network() && !is_whole;
        match wanted {
            _ if is_as_wanted && !is_broken => return true,
            // Nobody can reach these tasks any more, so there is nothing to wait for.
            _ if is_broken && seen.has_tasks() => _ = self.stop_tasks(|_| true),
            _ if seen.has_tasks() => self.shut_down(Some(spec)),
            Some(wanted) if !seen.has_traces_of_a_network() => self.steps.push(Step::Connect(wanted)),
            _ => self.steps.push(Step::Disconnect),
        }
        false
    }

    /// Asks for the sockets that lead to Consul, and for a watch on the pause container.
    fn want_network_workers(&mut self, tasks: &[TaskSpec<'_>]) {
        let seen = self.seen;
        self.want_xds_sockets(tasks);
        if tasks.iter().any(|task| task.has_http_socket(&seen.consul)) {
            let socket = seen.group.sockets().join(HTTP_SOCKET);
            self.workers.insert(Worker::Relay { socket, target: Target::from(&seen.consul) });
        }
        if let Some(pause) = seen.instances.get(PAUSE) {
            self.workers.insert(Worker::WakeOnExit { task: PAUSE.into(), driver: pause.driver, since: Time(0) });
        }
    }

    fn want_script_checks(&mut self, place: &Placement<'_>, tasks: &[TaskSpec<'_>]) {
        let seen = self.seen;
        for (owner, service) in place.spec.all_services() {
            let proxy = seen.record.children.get(&seen.group.proxy(&service.name));
            if proxy.is_none_or(|proxy| proxy.result.is_none()) {
                continue;
            }
            let scripts = service.checks.iter().enumerate().filter(|(_, check)| check.r#type == CheckType::Script);
            for (index, check) in scripts {
                let Some(name) = check.task(service, owner) else { continue };
                let Some(task) = tasks.iter().find(|task| task.name == name.as_str()) else { continue };
                let Some(record) = seen.record.tasks.get(&task.name) else { continue };
                let env = task.environment(place);
                let words = check.command.iter().chain(&check.args).map(|text| interpolate(text, &env)).collect();
                self.workers.insert(Worker::Script(ScriptCheck {
                    check_id: seen.group.check_id(&service.name, index),
                    service: service.name.to_string(),
                    token: service.token.clone(),
                    script: Script { task: task.name.clone(), driver: record.driver, words, timeout: check.timeout.0 },
                    interval: check.interval.0,
                    running_since: seen.is_running(&task.name).then_some(record.started_at),
                }));
            }
        }
    }
}

pub(super) fn warnings(seen: &Seen) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for (worker, fault) in &seen.workers {
        if let (Worker::Script(_), Some(fault)) = (worker, fault) {
            let message = format!("a script check cannot be reported: {}", fault.message());
            warnings.push(Warning::new(fault.reason, message));
        }
    }
    for task in &seen.files.without_name_server {
        let message = format!("the task `{task}` has no name server that it can reach; set `network.dns.servers`");
        warnings.push(Warning::new(Reason::NetworkError, message));
    }
    warnings
}
