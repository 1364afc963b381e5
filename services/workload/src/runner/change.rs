//! Checks that all that a spec needs is there, before anything that runs is stopped for it. It only reads.

use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::{Driver, WorkloadSpec};
use serde_json::Value;

use super::Runner;
use crate::children::ChildState;
use crate::drivers::Preflight;
use crate::faults::{most_severe, pending};
use crate::network::NetworkRequest;
use crate::plan::{Seen, children_ahead};
use crate::ports::{self, Ports};
use crate::record::NodeFacts;
use crate::registration::Placement;
use crate::supervisor::Worker;
use crate::task::{TaskSpec, check_drivers, interpolate};

impl Runner {
    /// Fails with what blocks `spec`. It also notes the missing images and Docker's preflights in `seen`.
    pub(super) async fn check_spec(&self, seen: &mut Seen, spec: &WorkloadSpec) -> Result<(), Fault> {
        let Some(node) = seen.node.clone().filter(|node| !node.is_draining) else { return Ok(()) };
        check_drivers(spec, &self.settings.driver)?;
        let ports = self.check_network(seen, spec, &node).await?;
        self.check_new_images(seen).await;
        if seen.record.tasks.is_empty() || seen.record.spec.as_ref() == Some(spec) {
            return Ok(());
        }
        let mut faults = Vec::new();
        for (key, wanted) in children_ahead(seen, spec) {
            if seen.record.children.get(&key).is_none_or(|child| child.spec != wanted) {
                return Err(pending(format!("{key} is yet to be published")));
            }
            if key.starts_with("claim.") {
                let path = newest_result(seen, &key, "path");
                faults.extend(path.and_then(|path| seen.check_mounted(path.as_ref())).err());
            }
        }
        let (group, consul) = (&seen.group.clone(), &seen.consul.clone());
        let place = Placement { group, spec, ports: &ports, node: &node, consul, alloc: None, driver: None };
        for task in TaskSpec::all(spec) {
            faults.extend(self.check_task(seen, &place, &task).await.err());
        }
        most_severe(faults).map_or(Ok(()), Err)
    }

    /// Returns the ports that the group would get.
    async fn check_network(&self, seen: &Seen, spec: &WorkloadSpec, node: &NodeFacts) -> Result<Ports, Fault> {
        let requests = ports::requests(spec, node)?;
        let mut ports = seen.record.ports.clone();
        if !ports::are_met(&requests, &ports) {
            // This is a dry run, so that a port in use stops nothing. The step that reserves them chooses anew, under a lock.
            ports = self.choose_ports(seen, &requests)?;
        }
        let made = seen.record.network.as_ref().map(|made| &made.signature);
        if NetworkRequest::of(spec, &ports).is_some_and(|wanted| Some(&wanted.signature) != made) {
            self.cni(&seen.group).configuration(&spec.network.mode).await?;
        }
        Ok(ports)
    }

    /// The resolver can name another image with no change of the spec.
    async fn check_new_images(&self, seen: &mut Seen) {
        for key in Vec::from_iter(seen.record.children.keys().filter(|key| key.starts_with("image.")).cloned()) {
            if let Ok(image) = newest_result(seen, &key, "image")
                && seen.record.result(&key, "image") != Some(&image)
            {
                let _ = self.check_image(seen, &image).await;
            }
        }
    }

    /// Notes an image that Docker lacks, so that the plan has a worker pull it.
    async fn check_image(&self, seen: &mut Seen, image: &str) -> Result<(), Fault> {
        let last_failure = seen.workers.get(&Worker::Pull { image: image.into() }).cloned().flatten();
        let fault = match self.drivers.docker.has(image).await {
            Ok(true) => return Ok(()),
            Ok(false) => last_failure.unwrap_or_else(|| pending(format!("pulling {image}"))),
            Err(fault) => fault,
        };
        seen.missing_images.insert(image.into(), fault.clone());
        Err(fault)
    }

    async fn check_task(&self, seen: &mut Seen, place: &Placement<'_>, task: &TaskSpec<'_>) -> Result<(), Fault> {
        self.file_sources(seen).credentials(task).await?;
        let image = match task.image_key(place.group) {
            Some(key) => Some(newest_result(seen, &key, "image")?),
            None => task.settings.config.image.as_ref().map(ToString::to_string),
        };
        if let Some(image) = &image {
            self.check_image(seen, image).await?;
        }
        let mut running = seen.record.spec.iter().flat_map(TaskSpec::all);
        if running.any(|running| running.name == task.name && running.settings == task.settings) {
            return Ok(());
        }
        let env = task.environment(place);
        let first_word = |words: &[String]| Vec::from_iter(words.first().map(|word| interpolate(word, &env)));
        let preflight = Preflight {
            task: task.name.clone(),
            image,
            entrypoint: task.settings.config.entrypoint.as_deref().map(first_word),
            command: first_word(&task.command(place.node)),
            path: env.get("PATH").cloned(),
            user: task.settings.user.clone(),
            volumes: task.mounts.iter().map(|mount| mount.destination.clone()).collect(),
        };
        if task.settings.driver == Driver::Exec {
            return self.drivers.exec.preflight(&preflight).await;
        }
        // Docker's preflight makes a container, so a step runs it.
        seen.preflights.push(preflight);
        seen.preflight_results.get(&task.name).cloned().unwrap_or_else(|| Err(pending("a preflight is yet to run")))
    }
}

/// Returns a text field of the result that NATS holds for a child, which may be newer than the one on record.
fn newest_result(seen: &Seen, key: &str, field: &str) -> Result<String, Fault> {
    let waiting = || pending(format!("waiting for {}", key.replacen('.', " ", 2)));
    match seen.children.get(key) {
        Some(ChildState::Ready(result, _)) => Ok(result.get(field).and_then(Value::as_str).ok_or_else(waiting)?.into()),
        Some(ChildState::Held(fault)) => Err(fault.clone()),
        _ => Err(waiting()),
    }
}
