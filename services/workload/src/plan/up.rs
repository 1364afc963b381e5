//! Bringing a group up, and keeping it so.

use std::collections::BTreeMap;

use pillion_schemas::kinds::workload::{CheckType, Service, TaskResult, WorkloadResult, WorkloadSpec};
use pillion_schemas::{Fault, Reason};

use super::{Draft, Step, WantedParts};
use crate::drivers::{HOLDER, State};
use crate::duties::{Duty, Script, Target};
use crate::environment::interpolate;
use crate::launch::{GRPC_SOCKET, HTTP_SOCKET, Launch, Member, members};
use crate::memory::{Memory, Standing};
use crate::network::Wanted;
use crate::observe::Seen;
use crate::ports;
use crate::prepare::{claim_part, image_part};
use crate::registration::Place;

impl Draft<'_> {
    /// The parts in `ahead` are for a newer spec, which waits for them.
    pub(super) fn up(
        &mut self,
        spec: &WorkloadSpec,
        node: &Standing,
        ahead: WantedParts,
    ) -> Result<WorkloadResult, Fault> {
        let (seen, members) = (self.seen, members(spec));
        crate::launch::check_drivers(spec, &seen.drivers)?;
        self.memory.spec = Some(spec.clone());
        let mut result = WorkloadResult {
            id: seen.group.id.clone(),
            address: None,
            ports: seen.memory.ports.clone(),
            tasks: BTreeMap::new(),
        };

        let requests = ports::requests(spec, node)?;
        if !ports::are_met(&requests, &seen.memory.ports) {
            self.duties.clone_from(&seen.duties);
            self.steps.push(Step::Reserve(requests));
            return Ok(result);
        }
        if !self.has_network(spec, Wanted::of(spec, &seen.memory.ports)) {
            return Ok(result);
        }
        (self.memory.stopping_since, self.memory.deregistered_at) = (None, None);
        result.address = seen.memory.network.as_ref().and_then(|network| network.address);
        let host = ports::addresses(node, "default").ok().map(|all| all[0]);
        let place =
            Place { group: &seen.group, spec, ports: &seen.memory.ports, host, alloc: result.address, driver: None };

        for (task, input) in &seen.outdated {
            self.steps.push(Step::Write(task.clone(), input.clone()));
        }
        self.steps.extend(seen.unwanted.iter().cloned().map(Step::Discard));
        let mut wanted = wanted_parts(seen, &place, &members);
        wanted.extend(ahead);
        let launches = Vec::from_iter(
            members.iter().map(|member| (member, member.launch(&place, &seen.memory, node, &seen.consul))),
        );
        self.run_tasks(spec, &launches, &wanted);
        self.tend(&place, &members);
        self.want_parts(&wanted);
        self.follow_parts(|_| true);
        self.faults.extend(seen.grpc.clone().and_then(Result::err));
        if let Some(key) = wanted.iter().find_map(|(key, spec)| spec.is_none().then_some(key)) {
            self.faults.push(Fault::passing(Reason::PartPending, format!("{key} cannot be published yet")));
        }
        result.tasks = launches
            .iter()
            .filter_map(|(member, launch)| Some((member.name.clone(), outcome(&seen.memory, launch.as_ref()?)?)))
            .collect();
        Ok(result)
    }

    /// If it has not, this plans the next step towards it. A namespace cannot be changed under its tasks.
    fn has_network(&mut self, spec: &WorkloadSpec, wanted: Option<Wanted>) -> bool {
        let (seen, made) = (self.seen, self.seen.memory.network.as_ref());
        let is_whole = made.is_some_and(|made| {
            made.address.is_some() && seen.has_namespace && (seen.is_running(HOLDER) || !made.has_holder)
        });
        let is_as_wanted = made.map(|made| &made.signature) == wanted.as_ref().map(|wanted| &wanted.signature);
        let is_broken = seen.has_traces_of_a_network() && !is_whole;
        match wanted {
            _ if is_as_wanted && !is_broken => return true,
            // Nobody can reach these tasks any more, so there is nothing to wait for.
            _ if is_broken && seen.has_tasks() => _ = self.retire(|_| true),
            _ if seen.has_tasks() => self.wind_down(Some(spec)),
            Some(wanted) if !seen.has_traces_of_a_network() => self.steps.push(Step::Connect(wanted)),
            _ => self.steps.push(Step::Disconnect),
        }
        false
    }

    /// The sockets, the script checks, and a watch on the container that holds the network.
    fn tend(&mut self, place: &Place<'_>, members: &[Member<'_>]) {
        let seen = self.seen;
        if let Some(Ok(grpc)) = &seen.grpc {
            self.duties.insert(Duty::Relay { socket: GRPC_SOCKET, target: grpc.into() });
        } else if seen.grpc.is_some() {
            // An agent that cannot be asked just now is no reason to cut the proxies off.
            self.duties.extend(
                seen.duties.iter().filter(|duty| matches!(duty, Duty::Relay { socket: GRPC_SOCKET, .. })).cloned(),
            );
        }
        if members.iter().any(|member| member.has_http_socket(&seen.consul)) {
            self.duties.insert(Duty::Relay { socket: HTTP_SOCKET, target: Target::from(&seen.consul) });
        }
        self.duties.extend(seen.instances.get(HOLDER).map(|holder| Duty::Watch {
            task: HOLDER.into(),
            driver: holder.driver,
            since: Default::default(),
        }));

        let is_registered = |service: &Service| {
            seen.memory.parts.get(&seen.group.part("proxy", &service.name)).is_some_and(|part| part.result.is_some())
        };
        for (owner, service) in place.spec.all_services().filter(|(_, service)| is_registered(service)) {
            for (index, check) in
                service.checks.iter().enumerate().filter(|(_, check)| check.r#type == CheckType::Script)
            {
                let member = members
                    .iter()
                    .find(|member| check.task(service, owner).is_some_and(|task| task.as_str() == member.name));
                let Some((member, attempt)) =
                    member.and_then(|member| Some((member, seen.memory.tasks.get(&member.name)?)))
                else {
                    continue;
                };
                let env = member.environment(place, &seen.consul);
                self.duties.insert(Duty::Script(Script {
                    check: seen.group.check_id(&service.name, index),
                    service: service.name.to_string(),
                    token: service.token.clone(),
                    task: member.name.clone(),
                    driver: attempt.driver,
                    command: check.command.iter().chain(&check.args).map(|text| interpolate(text, &env)).collect(),
                    interval: check.interval.0,
                    timeout: check.timeout.0,
                    running_since: seen.is_running(&member.name).then_some(attempt.started_at),
                }));
            }
        }
    }
}

fn wanted_parts(seen: &Seen, place: &Place<'_>, members: &[Member<'_>]) -> WantedParts {
    let (group, spec) = (&seen.group, place.spec);
    let claims = spec.volumes.values().map(|volume| claim_part(group, volume)).map(|(key, spec)| (key, Some(spec)));
    let mut wanted = WantedParts::from_iter(claims);
    // A group that waits for a volume is not advertised.
    let has_volumes = wanted.keys().all(|claim| seen.memory.result(claim, "path").is_some());
    let grpc = seen.grpc.as_ref().and_then(|grpc| grpc.as_ref().ok());
    for (owner, service) in spec.all_services() {
        let driver = match owner.map(|task| seen.instances.get(task.name.as_str()).map(|instance| instance.state)) {
            None => None,
            Some(Some(State::Running(address))) => address,
            // Its address may be given to another container.
            Some(_) => continue,
        };
        let owner = owner.and_then(|task| members.iter().find(|member| member.name == task.name.as_str()));
        let variables =
            owner.map_or_else(|| place.variables(spec.network.is_isolated()), |member| member.variables(place));
        let mut proxy = Place { driver, ..*place }.proxy(&service.filled(|text| interpolate(text, &variables)), grpc);
        for (field, name) in
            [("namespace", &seen.consul.tenancy.namespace), ("partition", &seen.consul.tenancy.partition)]
        {
            if let Some((proxy, name)) = proxy.as_mut().zip(name.as_deref()) {
                proxy[field] = name.into();
            }
        }
        wanted.insert(group.part("proxy", &service.name), proxy.filter(|_| has_volumes));
    }
    wanted.extend(members.iter().filter_map(|member| image_part(group, member)).map(|(key, spec)| (key, Some(spec))));
    wanted
}

fn outcome(memory: &Memory, launch: &Launch) -> Option<TaskResult> {
    let attempt = memory.tasks.get(&launch.task)?;
    Some(TaskResult {
        restarts: attempt.restarts,
        last_failure: attempt.last_failure.as_ref().map(ToString::to_string),
        image: launch.image.clone(),
    })
}
