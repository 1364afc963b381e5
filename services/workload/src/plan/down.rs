//! Stops a group, in order: deregister, wait, stop, release.

use std::time::Duration;

use pillion_runtime::Plan;
use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::WorkloadSpec;

use super::{Outcome, Planner, Step, WantedChildren};
use crate::faults::pending;
use crate::supervisor::Worker;

/// Tasks run on for this long if their services cannot be deregistered. An outage of Consul must not hold up a drain for ever.
const DEREGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);

impl Planner<'_> {
    /// `cause` says why a group that is still wanted must stop. With none, it is deleted, and its files go too.
    pub(super) fn down(mut self, spec: Option<&WorkloadSpec>, cause: Option<Fault>) -> Outcome {
        let seen = self.seen;
        (self.record.is_admitted, self.record.spec) = (false, None);
        self.record.restarting.clear();
        if seen.has_tasks() {
            self.shut_down(spec);
        } else {
            (self.record.stopping_since, self.record.deregistered_at) = (None, None);
            // The claims go before the network, so that no trouble with that keeps a volume from its next user.
            self.want_children(&WantedChildren::new());
            self.follow_children(|_| true);
            if seen.has_traces_of_a_network() {
                self.steps.push(Step::Disconnect);
            } else {
                self.record.ports.clear();
            }
        }
        self.finish(match cause {
            Some(cause) => Err(cause),
            None if seen.has_directory || !seen.record.is_empty() => Ok(Plan::Do(vec![Step::RemoveGroup])),
            None => Ok(Plan::Gone),
        })
    }

    /// Deregisters the services, and then stops every task. The other children stay.
    pub(super) fn shut_down(&mut self, spec: Option<&WorkloadSpec>) {
        // Proxies keep their way to Consul for as long as they run.
        self.keep_workers(|worker| matches!(worker, Worker::Relay { .. }));
        self.stop_after_delay(spec.map_or(Duration::ZERO, shutdown_delay));
        for key in self.seen.record.children.keys().filter(|key| key.starts_with("proxy.")) {
            self.want_child(key, None);
        }
        // A child that is kept for a moment longer has nothing to say about the stop.
        self.follow_children(|child| child.spec.is_none());
    }

    fn stop_after_delay(&mut self, delay: Duration) {
        let seen = self.seen;
        let began = *self.record.stopping_since.get_or_insert(seen.now);
        let is_registered = seen.record.children.keys().any(|key| key.starts_with("proxy."));
        if !is_registered || began.left_of(DEREGISTRATION_TIMEOUT, seen.now).is_none() {
            self.record.deregistered_at.get_or_insert(seen.now);
        }
        let (since, span) = self.record.deregistered_at.map_or((began, DEREGISTRATION_TIMEOUT), |at| (at, delay));
        if since.left_of(span, seen.now).is_some() && seen.record.tasks.keys().any(|task| seen.is_running(task)) {
            self.workers.insert(Worker::WakeAfter { since, span });
            let message = "the tasks run on until their services are deregistered, and `shutdown_delay` is over";
            self.faults.push(pending(message));
        } else {
            self.stop_tasks(|_| true);
        }
    }
}

fn shutdown_delay(spec: &WorkloadSpec) -> Duration {
    match spec.shutdown_delay {
        Some(span) => span.0,
        None if spec.services.iter().any(|service| service.proxy_name().is_some()) => Duration::from_secs(5),
        None => Duration::ZERO,
    }
}
