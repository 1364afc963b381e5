//! Decides which child resources a group has, and takes in their results.

use std::collections::BTreeMap;

use pillion_schemas::kinds::workload::{Volume, WorkloadSpec};
use serde_json::{Value, json};

use super::{Planner, Seen, Step};
use crate::children::ChildState;
use crate::drivers::{Instance, State};
use crate::record::ChildRecord;
use crate::registration::Placement;
use crate::task::{TaskSpec, interpolate};

/// This maps keys to specs. A child with no spec cannot be published yet, and stays as it is.
pub(super) type WantedChildren = BTreeMap<String, Option<Value>>;

fn claims_and_images(seen: &Seen, spec: &WorkloadSpec, is_claimed: impl Fn(&Volume) -> bool) -> WantedChildren {
    let mut wanted = WantedChildren::new();
    for volume in spec.volumes.values().filter(|volume| is_claimed(volume)) {
        wanted.insert(seen.group.claim(volume), Some(json!({"volume": volume.volume, "read_only": volume.read_only})));
    }
    for task in TaskSpec::all(spec) {
        let Some(key) = task.image_key(&seen.group) else { continue };
        let is_gateway = task.proxy_of.is_some_and(|service| service.connect.gateway.is_some());
        let role = if is_gateway { "gateway" } else { "sidecar" };
        wanted.insert(key, Some(json!({"role": role, "image": task.settings.config.image})));
    }
    wanted
}

/// Returns the children of `next` that are published while the group still runs as it did.
pub(crate) fn children_ahead(seen: &Seen, next: &WorkloadSpec) -> WantedChildren {
    // A second claim on a volume that the group holds could wait for the first.
    let is_new = |volume: &Volume| {
        let is_same = |held: &Volume| held.plugin == volume.plugin && held.volume == volume.volume;
        seen.record.spec.as_ref().is_some_and(|running| !running.volumes.values().any(is_same))
    };
    claims_and_images(seen, next, is_new)
}

pub(super) fn wanted_children(seen: &Seen, place: &Placement<'_>, tasks: &[TaskSpec<'_>]) -> WantedChildren {
    let (group, spec) = (&seen.group, place.spec);
    let mut wanted = claims_and_images(seen, spec, |_| true);
    // A group that waits for a volume is not advertised.
    let has_volumes = spec.volumes.values().all(|volume| seen.record.result(&group.claim(volume), "path").is_some());
    let grpc = seen.grpc.as_ref().and_then(|grpc| grpc.as_ref().ok());
    for (owner, service) in spec.all_services() {
        let owner = owner.and_then(|owner| tasks.iter().find(|task| task.name == owner.name.as_str()));
        let (driver, variables) = match owner {
            None => (None, place.variables(spec.network.is_isolated())),
            Some(task) => match seen.instances.get(&task.name) {
                Some(Instance { state: State::Running(address), .. }) => (*address, task.variables(place)),
                // The address of a task that has ended may be given to another container.
                _ => continue,
            },
        };
        let filled = service.filled(|text| interpolate(text, &variables));
        let proxy = Placement { driver, ..*place }.proxy(&filled, grpc).filter(|_| has_volumes);
        wanted.insert(group.proxy(&service.name), proxy);
    }
    wanted
}

impl Planner<'_> {
    /// With no spec, the child is to be deleted.
    pub(super) fn want_child(&mut self, key: &str, spec: Option<Value>) {
        let child = self.record.children.entry(key.into()).or_default();
        if child.spec != spec {
            let was_served = child.was_served || child.result.is_some();
            // A proxy's image stays in force until Docker has the next one.
            let result = if spec.is_some() && key.starts_with("image.") { child.result.take() } else { None };
            *child = ChildRecord { spec, result, was_served, ..ChildRecord::default() };
        }
    }

    /// Deletes the children that are not in `wanted`. A claim waits until no task can have it mounted.
    pub(super) fn want_children(&mut self, wanted: &WantedChildren) {
        for key in self.seen.record.children.keys() {
            let is_mounted = self.record.tasks.values().any(|task| task.volumes.contains_key(key));
            if !wanted.contains_key(key) && !is_mounted {
                self.want_child(key, None);
            }
        }
        for (key, spec) in wanted.iter().filter(|(_, spec)| spec.is_some()) {
            self.want_child(key, spec.clone());
        }
    }

    /// Takes in what the children have answered. Call this last, so that NATS's absence holds up no repair.
    pub(super) fn follow_children(&mut self, matters: impl Fn(&ChildRecord) -> bool) {
        let seen = self.seen;
        for (key, state) in &seen.children {
            let Some(child) = self.record.children.get_mut(key) else { continue };
            // A child that has just changed is followed once the change is stored.
            if seen.record.children.get(key) != Some(child) || !matters(child) {
                continue;
            }
            match state.clone() {
                ChildState::Send(expected_generation) => {
                    self.steps.push(Step::Publish { key: key.clone(), expected_generation });
                }
                ChildState::Ready(result, _) if child.result.as_ref() == Some(&result) && child.revision > 0 => {}
                ChildState::Ready(result, revision) => {
                    let image = result.get("image").and_then(Value::as_str);
                    match image.and_then(|image| seen.missing_images.get(image).or(seen.blocker.as_ref())) {
                        Some(fault) => self.faults.push(fault.clone()),
                        None => (child.result, child.revision) = (Some(result), revision),
                    }
                }
                ChildState::Deleted if child.spec.is_none() => drop(self.record.children.remove(key)),
                ChildState::Deleted => {}
                ChildState::Held(fault) => self.faults.push(fault),
            }
        }
    }
}
