//! Stopping a group, in order: deregister, wait, stop, release.

use std::time::Duration;

use pillion_runtime::Plan;
use pillion_schemas::kinds::workload::WorkloadSpec;
use pillion_schemas::{Fault, Reason};

use super::{Draft, Outcome, Step, WantedParts};
use crate::duties::Duty;
use crate::memory::Memory;

/// How long tasks run on while their services cannot be deregistered. An outage of Consul must not hold up a drain for ever.
const DEREGISTRATION: Duration = Duration::from_secs(30);

impl Draft<'_> {
    /// With no `excuse`, the group is deleted, and its files go too.
    pub(super) fn down(mut self, spec: Option<&WorkloadSpec>, excuse: Option<Fault>) -> Outcome {
        let seen = self.seen;
        (self.memory.is_admitted, self.memory.spec) = (false, None);
        if seen.has_tasks() {
            self.wind_down(spec);
        } else {
            (self.memory.stopping_since, self.memory.deregistered_at) = (None, None);
            // Before the network, so that no trouble with that keeps a volume from its next user.
            self.want_parts(&WantedParts::new());
            self.follow_parts(|_| true);
            if seen.has_traces_of_a_network() {
                self.steps.push(Step::Disconnect);
            } else {
                self.memory.ports.clear();
            }
        }
        self.conclude(|| match excuse {
            Some(excuse) => Err(excuse),
            None if seen.has_files || seen.memory != Memory::default() => Ok(Plan::Do(vec![Step::RemoveFiles])),
            None => Ok(Plan::Gone),
        })
    }

    /// Deregisters the services, and then stops every task. The other parts stay.
    pub(super) fn wind_down(&mut self, spec: Option<&WorkloadSpec>) {
        let seen = self.seen;
        // Proxies keep their way to Consul for as long as they run.
        self.duties.extend(seen.duties.iter().filter(|duty| matches!(duty, Duty::Relay { .. })).cloned());
        self.stop_tasks(spec);
        self.want_parts(
            &seen.memory.parts.keys().filter(|key| !key.starts_with("proxy.")).map(|key| (key.clone(), None)).collect(),
        );
        // A part that is kept for a moment longer has nothing to say about the stop.
        self.follow_parts(|part| part.spec.is_none());
    }

    fn stop_tasks(&mut self, spec: Option<&WorkloadSpec>) {
        let seen = self.seen;
        let began = *self.memory.stopping_since.get_or_insert(seen.now);
        let is_registered = seen.memory.parts.keys().any(|key| key.starts_with("proxy."));
        if !is_registered || began.left_of(DEREGISTRATION, seen.now).is_none() {
            self.memory.deregistered_at.get_or_insert(seen.now);
        }
        let usual = |spec: &WorkloadSpec| {
            Duration::from_secs(if spec.services.iter().any(|service| service.proxy_name().is_some()) { 5 } else { 0 })
        };
        let delay = spec.map_or(Duration::ZERO, |spec| spec.shutdown_delay.map_or_else(|| usual(spec), |span| span.0));
        let (since, span) = self.memory.deregistered_at.map_or((began, DEREGISTRATION), |at| (at, delay));
        if since.left_of(span, seen.now).is_some() && seen.memory.tasks.keys().any(|task| seen.is_running(task)) {
            self.duties.insert(Duty::Alarm { since, span });
            self.faults.push(Fault::passing(
                Reason::PartPending,
                "the tasks run on until their services are deregistered, and `shutdown_delay` is over",
            ));
        } else {
            self.retire(|_| true);
        }
    }
}
