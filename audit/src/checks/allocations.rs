//! Judges whether one allocation runs, and whether Consul would send it requests. It does no I/O.

use std::time::Duration;

use pillion_consul::CatalogInstance;
use pillion_nomad_api::{Allocation, Event, Group, Job, Service, TaskState};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::is_within;
use crate::words::{shell_word, without_secrets};

pub(super) enum Trouble {
    Broken(Fault),
    /// Every allocation passes through this while it starts.
    Unfinished(Fault),
}

/// A task that has crashed twice in this time counts as failing, also in a moment when it runs.
const CRASH_WINDOW: Duration = Duration::from_secs(300);

/// These events tell of progress, or of what Nomad did about another event.
const ROUTINE: [&str; 16] = [
    "Received",
    "Task Setup",
    "Building Task Directory",
    "Downloading Artifacts",
    "Driver",
    "Template",
    "Started",
    "Signaling",
    "Restart Signaled",
    "Restarting",
    "Not Restarting",
    "Killing",
    "Killed",
    "Sibling Task Failed",
    "Main Tasks Dead",
    "Alloc Unhealthy",
];

/// Returns the event that says why the task failed. An exit that Nomad itself asked for is no failure.
fn cause(task: &TaskState) -> Option<&Event> {
    let fatal = task.events.iter().rfind(|event| event.fails_task && event.kind != "Not Restarting");
    fatal.or_else(|| failures(task).last())
}

fn failures(task: &TaskState) -> impl Iterator<Item = &Event> {
    let mut was_asked = false;
    task.events.iter().filter(move |event| {
        let kind = event.kind.as_str();
        was_asked = matches!(kind, "Killing" | "Restart Signaled") || (was_asked && kind != "Started");
        !(ROUTINE.contains(&kind) || (was_asked && kind == "Terminated"))
    })
}

fn keeps_crashing(task: &TaskState) -> bool {
    failures(task).filter(|event| event.kind == "Terminated" && is_within(CRASH_WINDOW, event.time())).count() > 1
}

pub(super) fn not_running(
    allocation: &Allocation,
    job: &Job,
    group: &Group,
    auth_methods: &[String; 2],
) -> Option<Trouble> {
    let fault =
        |task: &str, how: &str, event: &Event| explain(allocation, task, how, &event.display_message, auth_methods);
    let tasks = || allocation.task_states.iter();
    let is_lasting =
        |name: &str| !job.is_batch() && group.tasks.iter().any(|task| task.name == name && task.is_lasting());
    let is_down = |name: &str, task: &TaskState| task.state == "pending" || (task.state == "dead" && is_lasting(name));
    let failed = tasks().filter(|(_, task)| task.failed);
    let stopped = tasks().filter(|(name, task)| is_down(name, task));
    if let Some((name, event)) = failed.chain(stopped).find_map(|(name, task)| Some((name, cause(task)?))) {
        return Some(Trouble::Broken(fault(name, "failed", event)));
    }
    if !allocation.is_live() {
        let message =
            format!("it is {}: {}", allocation.client_status, without_secrets(&allocation.client_description));
        return Some(Trouble::Broken(Fault::stalled(Reason::AllocationFailed, message)));
    }
    if let Some((name, task)) = tasks().find(|(_, task)| task.state == "running" && keeps_crashing(task)) {
        return Some(Trouble::Broken(fault(name, "keeps restarting", cause(task)?)));
    }
    // Tasks wait for each other, so the one that has come furthest says most. One that runs after the others waits for long.
    let holds_up = |name: &str, task: &TaskState| is_down(name, task) && (is_lasting(name) || !allocation.is_running());
    let waiting = tasks().filter(|(name, task)| holds_up(name, task)).max_by_key(|(_, task)| task.events.len());
    match waiting.and_then(|(name, task)| Some((name, task.events.last()?))) {
        Some((name, event)) => Some(Trouble::Unfinished(fault(name, "does not run", event))),
        None if allocation.is_running() => None,
        None => Some(Trouble::Unfinished(Fault::stalled(Reason::AllocationFailed, "its node has not started it"))),
    }
}

fn explain(
    allocation: &Allocation,
    task: &str,
    how: &str,
    words: &str,
    [of_services, of_tasks]: &[String; 2],
) -> Fault {
    let words = without_secrets(words);
    if let Some(at) = words.find("failed to derive Consul token") {
        let method = if words.contains("for task") { of_tasks } else { of_services };
        let method = shell_word(if method.is_empty() { "nomad-workloads" } else { method });
        let hint = if words.contains("Permission denied") {
            format!(
                "No binding rule of the auth method {method} fits this workload: see `consul acl binding-rule list -method {method}`"
            )
        } else {
            format!(
                "Consul needs an auth method {method} that can fetch Nomad's keys, with the identity's audience: see `consul acl auth-method read -name {method}`. `nomad setup consul` makes one"
            )
        };
        return Fault::stalled(Reason::LoginRefused, &words[at..]).with_hint(hint);
    }
    let fault = Fault::stalled(Reason::AllocationFailed, format!("the task {} {how}: {words}", quote(task)));
    if words.contains("SI token") {
        return fault.with_hint("Give Nomad's servers a `consul.token` with `acl = \"write\"`");
    }
    let namespace = shell_word(&allocation.namespace);
    fault.with_hint(format!("See `nomad alloc status -namespace {namespace} ID`, and `nomad alloc logs -namespace {namespace} -stderr ID {}`", shell_word(task)))
}

/// `lost_agent` names the node's Consul agent if the catalog lacks that too.
pub(super) fn not_serving(
    allocation: &Allocation,
    job: &Job,
    group: &Group,
    instances: &[CatalogInstance],
    lost_agent: Option<&str>,
) -> Option<Trouble> {
    let of_tasks = group.tasks.iter().filter(|task| allocation.runs_task(&task.name)).flat_map(|task| &task.services);
    let wanted = Vec::from_iter(group.services.iter().chain(of_tasks).filter(|service| service.is_in_consul()));
    // An allocation of an earlier version may have other services.
    let missing = match allocation.job_version == job.version {
        true => missing(&wanted, instances),
        false => (instances.is_empty() && !wanted.is_empty()).then(|| "its services".into()),
    };
    if let Some(missing) = missing {
        let fault = Fault::stalled(Reason::ServiceMissing, format!("it runs, and Consul's catalog lacks {missing}"));
        return Some(Trouble::Unfinished(match lost_agent {
            Some(name) => fault.with_hint(format!("The catalog lacks its node {} too, or hides it from this token. Start that Consul agent, or join it to its servers", quote(name))),
            None => fault,
        }));
    }
    let checks = instances.iter().flat_map(|instance| instance.checks.iter().map(move |check| (instance, check)));
    // A sidecar has an alias of its service's checks, which says less than they do.
    let critical = checks.filter(|(_, check)| check.status == "critical");
    let (instance, check) =
        critical.min_by_key(|(instance, check)| (instance.sidecar_of().is_some(), check.words().is_empty()))?;
    let output = if check.words().is_empty() {
        "its output has not reached Consul's servers".into()
    } else {
        without_secrets(check.words())
    };
    let message = format!("the check {} of {} is critical: {output}", quote(&check.name), quote(instance.name()));
    let fault = Fault::stalled(Reason::ServiceUnhealthy, message);
    Some(if check.words().is_empty() { Trouble::Unfinished(fault) } else { Trouble::Broken(fault) })
}

/// A name with a variable is filled in on the node, so such services are only counted.
fn missing(wanted: &[&Service], instances: &[CatalogInstance]) -> Option<String> {
    for service in wanted.iter().filter(|service| !service.name.contains("${")) {
        if !instances.iter().any(|instance| instance.name() == service.name) {
            return Some(format!("the service {}", quote(&service.name)));
        }
        if service.has_sidecar() && !instances.iter().any(|instance| instance.sidecar_of() == Some(&service.name)) {
            return Some(format!("the sidecar of {}", quote(&service.name)));
        }
    }
    let count = wanted.len() + wanted.iter().filter(|service| service.has_sidecar()).count();
    (instances.len() < count).then(|| format!("{} of its {count} services and sidecars", count - instances.len()))
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use serde_json::{from_value, json};

    use super::*;

    fn judge(state: &str, kinds: &str) -> String {
        let now = UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
        let events =
            Vec::from_iter(kinds.split(',').map(|kind| json!({"Type": kind, "DisplayMessage": kind, "Time": now})));
        let allocation = json!({"DesiredStatus": "run", "ClientStatus": "running", "TaskStates": {"app": {"State": state, "Events": events}, "after": {"State": "pending"}}});
        let group = from_value(json!({"Tasks": [{"Name": "app"}, {"Name": "after", "Lifecycle": {}}]})).unwrap();
        match not_running(&from_value(allocation).unwrap(), &Job::default(), &group, &Default::default()) {
            None => "runs".into(),
            Some(Trouble::Broken(fault)) => fault.message().into(),
            Some(Trouble::Unfinished(fault)) => format!("unfinished: {}", fault.message()),
        }
    }

    #[test]
    fn only_a_task_that_is_down_or_keeps_crashing_counts() {
        let (crash, asked) = ("Started,Terminated,Restarting", "Started,Restart Signaled,Terminated,Restarting");
        assert_eq!(judge("running", &format!("{crash},Started")), "runs");
        assert_eq!(judge("running", &format!("{asked},{asked},Started")), "runs");
        assert_eq!(
            judge("running", &format!("{crash},{crash},Started")),
            "the task `app` keeps restarting: Terminated"
        );
        assert_eq!(judge("pending", crash), "the task `app` failed: Terminated");
        assert_eq!(judge("pending", "Received,A new kind,Restarting"), "the task `app` failed: A new kind");
        assert_eq!(judge("pending", "Received,Template"), "unfinished: the task `app` does not run: Template");
    }
}
