//! Having all that a changed spec needs, before anything that runs is stopped for it.

use std::collections::BTreeMap;

use pillion_schemas::kinds::workload::{Driver, Volume, WorkloadSpec};
use pillion_schemas::{Fault, Reason};
use serde_json::{Value, json};

use crate::children::{Progress, progress};
use crate::drivers::Trial;
use crate::duties::Duty;
use crate::environment::interpolate;
use crate::group::Group;
use crate::inputs::Sources;
use crate::launch::{Member, members};
use crate::observe::Seen;
use crate::ports::Ports;
use crate::registration::Place;
use crate::runner::Runner;

pub(crate) fn claim_part(group: &Group, volume: &Volume) -> (String, Value) {
    (group.claim(volume), json!({"volume": volume.volume, "read_only": volume.read_only}))
}

/// Only a proxy in Docker has one.
pub(crate) fn image_part(group: &Group, member: &Member<'_>) -> Option<(String, Value)> {
    let service = member.proxy_of.filter(|_| member.settings.driver == Driver::Docker)?;
    let role = if service.connect.gateway.is_some() { "gateway" } else { "sidecar" };
    Some((group.part("image", &service.name), json!({"role": role, "image": member.settings.config.image})))
}

/// The parts of `next` that are published while the group still runs as it did. No I/O.
pub(crate) fn parts_ahead(seen: &Seen, next: &WorkloadSpec) -> BTreeMap<String, Value> {
    // A second claim on a volume that the group holds could wait for the first.
    let is_new = |volume: &&Volume| {
        let is_same = |held: &Volume| held.plugin == volume.plugin && held.volume == volume.volume;
        seen.memory.spec.as_ref().is_some_and(|running| !running.volumes.values().any(is_same))
    };
    let claims = next.volumes.values().filter(is_new).map(|volume| claim_part(&seen.group, volume));
    claims.chain(members(next).iter().filter_map(|member| image_part(&seen.group, member))).collect()
}

/// A text field in the answer that NATS holds for a part, which may be newer than the one in force. No I/O.
fn answer(seen: &Seen, key: &str, field: &str) -> Result<String, Fault> {
    let pending = || Fault::passing(Reason::PartPending, format!("waiting for {}", key.replacen('.', " ", 2)));
    let (part, reading) = seen.memory.parts.get(key).zip(seen.parts.get(key)).ok_or_else(pending)?;
    match progress(&seen.group.name, key, part, reading.as_ref().map_err(Fault::clone)?, seen.now) {
        Progress::Ready(result, _) => result.get(field).and_then(Value::as_str).map(Into::into).ok_or_else(pending),
        Progress::Held(fault) => Err(fault),
        Progress::Send(_) | Progress::Deleted => Err(pending()),
    }
}

impl Runner {
    /// Notes an image that Docker lacks, so that it is pulled beside the passes.
    async fn look_for(&self, seen: &mut Seen, image: &str) -> Result<(), Fault> {
        let fault = match self.drivers.engine.has(image).await {
            Ok(true) => return Ok(()),
            Ok(false) => self
                .duties
                .trouble(&seen.group, &Duty::Pull(image.into()))
                .unwrap_or_else(|| Fault::passing(Reason::PartPending, format!("pulling {image}"))),
            Err(fault) => fault,
        };
        seen.missing.insert(image.into(), fault.clone());
        Err(fault)
    }

    /// The resolver can name another image with no change of the spec.
    pub(crate) async fn look_for_new_images(&self, seen: &mut Seen) {
        let keys = seen.memory.parts.keys().filter(|key| key.starts_with("image."));
        let offered = Vec::from_iter(keys.filter_map(|key| {
            answer(seen, key, "image").ok().filter(|image| seen.memory.result(key, "image") != Some(image))
        }));
        for image in offered {
            let _ = self.look_for(seen, &image).await;
        }
    }

    /// Why `next` cannot take the place of what runs yet. `ports` are those that it would get.
    pub(crate) async fn prepare(&self, seen: &mut Seen, next: &WorkloadSpec, ports: &Ports) -> Vec<Fault> {
        let (ahead, mut faults) = (parts_ahead(seen, next), Vec::new());
        for (key, spec) in &ahead {
            if seen.memory.parts.get(key).is_none_or(|part| part.spec.as_ref() != Some(spec)) {
                return vec![Fault::passing(Reason::PartPending, format!("{key} is yet to be published"))];
            }
            if key.starts_with("claim.") {
                faults.extend(answer(seen, key, "path").map_or_else(Some, |path| seen.unmounted(path.as_ref())));
            }
        }
        let group = seen.group.clone();
        let place = Place { group: &group, spec: next, ports, host: None, alloc: None, driver: None };
        for member in members(next) {
            faults.extend(self.prepare_task(seen, &place, &member).await.err());
        }
        faults
    }

    async fn prepare_task(&self, seen: &mut Seen, place: &Place<'_>, member: &Member<'_>) -> Result<(), Fault> {
        Sources { group: &seen.group, memory: &seen.memory, secrets: &self.secrets, consul: &seen.consul }
            .credentials(member)
            .await?;
        let (config, env) = (&member.settings.config, member.environment(place, &seen.consul));
        let image = match image_part(place.group, member) {
            Some((key, _)) => Some(answer(seen, &key, "image")?),
            None => config.image.as_ref().map(ToString::to_string),
        };
        if let Some(image) = &image {
            self.look_for(seen, image).await?;
        }
        let is_as_it_runs = |running: &Member<'_>| running.name == member.name && running.settings == member.settings;
        if seen.memory.spec.iter().flat_map(members).any(|running| is_as_it_runs(&running)) {
            return Ok(());
        }
        let first = |words: &[String]| Vec::from_iter(words.first().map(|word| interpolate(word, &env)));
        let command = Vec::from_iter(config.command.iter().chain(config.args.iter().flatten()).cloned());
        let trial = Trial {
            task: &member.name,
            image,
            entrypoint: config.entrypoint.as_deref().map(first),
            // Envoy's usual arguments start with a flag, which is for the image's own entry point.
            command: if command.is_empty() && config.args.is_none() && member.proxy_of.is_some() {
                vec!["-c".into()]
            } else {
                first(&command)
            },
            path: env.get("PATH").cloned(),
            user: member.settings.user.as_deref(),
            volumes: member.mounts.iter().map(|mount| mount.destination.as_str()).collect(),
        };
        self.drivers.try_out(place.group, member.settings.driver, &trial).await
    }
}
